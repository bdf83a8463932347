"""Read quoted annotations as the expressions that they stand for."""

import ast

from cula_core.source.analysis.module import Module, parse
from cula_core.source.analysis.scopes import FUNCTIONS, parameters
from cula_core.source.editing.text import Text


def unquote_annotations(module: Module, text: Text) -> None:
    """Change the tree, none of whose statements may have been entered yet. Each new node has its place in `text`."""
    unquoter = _Unquoter(text)
    for statement in module.places:
        if isinstance(statement, ast.AnnAssign):
            statement.annotation = unquoter.visit(statement.annotation)
        elif isinstance(statement, FUNCTIONS):
            statement.returns = statement.returns and unquoter.visit(statement.returns)
            for each in parameters(statement.args):
                each.annotation = each.annotation and unquoter.visit(each.annotation)


class _Unquoter(ast.NodeTransformer):
    def __init__(self, text: Text) -> None:
        self._text = text

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """The strings of `Literal`, and all but the first of `Annotated`, are no types."""
        kind = ast.unparse(node.value).rpartition(".")[2]
        if kind == "Annotated" and isinstance(node.slice, ast.Tuple):
            node.slice.elts[:1] = map(self.visit, node.slice.elts[:1])
        elif kind != "Literal":
            node.slice = self.visit(node.slice)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        try:
            body = parse(node.value).body if isinstance(node.value, str) else []
        except (SyntaxError, ValueError):
            return node
        if len(body) != 1 or not isinstance(body[0], ast.Expr):
            return node
        written = self._text.between(self._text.start(node), self._text.end(node))
        is_verbatim = written[1:-1] == node.value
        for each in ast.walk(body[0].value):
            if isinstance(each, (ast.expr, ast.keyword)):
                start, end = (
                    node.col_offset + 1 + (at or 0) for at in (each.col_offset, each.end_col_offset)
                )
                ast.copy_location(each, node)
                if is_verbatim:
                    each.col_offset, each.end_col_offset = start, end
        return body[0].value
