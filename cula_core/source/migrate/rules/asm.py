"""Inline asm. It becomes `inline_ptx` if the source shows that this takes it, or else `compat.inline_asm`."""

import ast
import re
from functools import cached_property
from typing import Any, NamedTuple

from cula_core.dsl import template
from cula_core.errors import ArgumentError
from cula_core.source.lint.instructions import CARRIED, recognise
from cula_core.source.migrate.code import sequence, tight, visible
from cula_core.source.migrate.literals import HOLE, constant, outlines
from cula_core.source.migrate.rules.operands import Operand, fits, in_register, operands_of, parts_of
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Type, Value, signed

_OPERAND = re.compile(r"\$\$|\$(\d+)|\$\{(\d+)\}")


class _Constraints(NamedTuple):
    """The letter of each output and input. `tied` maps an input to the output whose register it fills."""

    outputs: list[str]
    inputs: list[str]
    tied: dict[int, int]


class _Unfit(Exception):
    """The source does not show that `inline_ptx` would emit the same."""


class _Asm:
    def __init__(self, site: Site) -> None:
        self.site = site
        given = site.arguments(
            "res operands_ asm_string constraints", "has_side_effects is_align_stack asm_dialect"
        )
        if given["is_align_stack"] and constant(site.flow, given["is_align_stack"]) is not False:
            raise Stays("it may ask for an aligned stack")
        if given["asm_dialect"] and site.value(given["asm_dialect"]).static not in ("0", "ad_att"):
            raise Stays("the source does not show that its dialect is AT&T")
        self.result, self.listed, self.effects = given["res"], given["operands_"], given["has_side_effects"]
        self.template, self.constraints = given["asm_string"], given["constraints"]
        if None in (self.listed, self.template, self.constraints):
            raise Stays("its operands, template or constraints are None")
        site.keep_order(self.template, self.constraints, self.listed, self.result)
        # None if it is computed.
        self.is_effectful = False if self.effects is None else None
        if isinstance(self.effects, ast.Constant):
            self.is_effectful = bool(self.effects.value)
        self.type = site.value(self.result).static if self.result else Type("struct")

    def convert(self) -> Value:
        if self.type == Type("struct") and self.is_effectful is False:
            raise Stays("it has neither a result nor side effects, so the compiler deletes it")
        try:
            constraints = self._constraints()
            operands = operands_of(self.listed, len(constraints.inputs))
            if operands is None:
                raise _Unfit
            outputs = self._outputs(constraints.outputs)
            as_op = self.site.rewriter.use_ops and self._as_op(constraints, operands, outputs)
            return as_op or self._as_inline_ptx(constraints, operands, outputs)
        except _Unfit:
            return self._with_constraints()

    def _constraints(self) -> _Constraints:
        text = constant(self.site.flow, self.constraints)
        if not isinstance(text, str):
            raise _Unfit
        parts = [part.strip() for part in text.split(",") if part.strip()]
        if "~{memory}" in parts and self.is_effectful is not True:
            raise _Unfit
        parts = [part for part in parts if part != "~{memory}"]
        outputs = [part.lstrip("=&") for part in parts if part.startswith("=")]
        inputs = parts[len(outputs) :]
        tied = {
            i: int(part) for i, part in enumerate(inputs) if part.isdecimal() and int(part) < len(outputs)
        }
        inputs = [outputs[tied[i]] if i in tied else part for i, part in enumerate(inputs)]
        if not {*outputs, *inputs} <= CARRIED.keys():
            raise _Unfit
        return _Constraints(outputs, inputs, tied)

    def _outputs(self, letters: list[str]) -> list[str]:
        """The class of each output."""
        if not isinstance(self.type, Type) or self.type.kind not in ("scalar", "struct"):
            raise _Unfit
        members = [self.type] if self.type.kind == "scalar" else list(self.type.members)
        if self.type.count and members:
            count = visible(self.type.count)
            members *= (
                min(int(count), len(letters) + 1) if count.isdecimal() else len(letters) // len(members)
            )
        dtypes = [member.dtype or "" for member in members]
        if len(dtypes) != len(letters) or not all(map(fits, dtypes, letters)):
            raise _Unfit
        return [self.site.preferred(dtypes[0])] if self.type.kind == "scalar" else dtypes

    def _as_inline_ptx(self, constraints: _Constraints, operands: list[Operand], outputs: list[str]) -> Value:
        site, (_, letters, tied) = self.site, constraints
        plain = len(outputs) - len(tied)
        if sorted(tied.values()) != list(range(plain, len(outputs))) or (
            not outputs and not self.is_effectful
        ):
            raise _Unfit
        text, unused = self._template(len(outputs), len(letters), tied)
        if (tied or unused) and (any(each.unpacked for each in operands) or site.has_effects(self.listed)):
            raise _Unfit
        inputs, comments, inout, keep, first = [], [self._comments(self.template)], {}, [], 0
        for operand in operands:
            if first in tied:
                inout[tied[first]] = _as_class(site, operand.node, outputs[tied[first]], letters[first])
            elif (code := in_register(site, operand, letters[first : first + operand.size])) is None:
                raise _Unfit
            elif first in unused:
                keep.append(code)
            else:
                inputs.append(code)
                comments.append(self._comments(operand.node))
            first += operand.size
        is_single = isinstance(self.type, Type) and self.type.kind == "scalar"
        code = site.call(
            "inline_ptx",
            text,
            *inputs,
            comments=comments,
            outputs=self._classes(outputs[:plain], is_single),
            inout=sequence([inout[number] for number in sorted(inout)]) if tied else None,
            keep=sequence(keep) if keep else None,
            pure=self._purity(),
        )
        return self._result(f"{code}[0]" if is_single and tied else code, outputs)

    def _template(self, outputs: int, inputs: int, tied: dict[int, int]) -> tuple[str, list[int]]:
        """The template with `inline_ptx`'s numbers, and the inputs that it never names."""
        text, code = constant(self.site.flow, self.template), self.site.same(self.template)
        if not isinstance(text, str):
            if tied or not all(
                _is_valid(each, outputs + inputs) for each in outlines(self.site.flow, self.template)
            ):
                raise _Unfit
            return code, []
        named = {int(bare or braced) for bare, braced in _OPERAND.findall(text) if bare or braced}
        unused = [i for i in range(inputs) if i not in tied and outputs + i not in named]
        read = [i for i in range(inputs) if i not in tied and i not in unused]
        numbers = {outputs + i: outputs + place for place, i in enumerate(read)}
        numbers |= {outputs + i: output for i, output in tied.items()}

        def renumbered(match: re.Match[str]) -> str:
            digits = match[1] or match[2]
            return match[0].replace(digits, str(numbers.get(int(digits), digits))) if digits else match[0]

        wanted = _OPERAND.sub(renumbered, text)
        if wanted != text:
            code = _OPERAND.sub(renumbered, code)
            if (
                not isinstance(self.template, ast.Constant)
                or ast.literal_eval(f"({visible(code)})") != wanted
            ):
                raise _Unfit
        if max(named, default=-1) >= outputs + inputs:
            raise Stays("its template names an operand that it does not have")
        if not _is_valid(wanted, outputs + len(read), range(outputs - len(tied), outputs)):
            raise _Unfit
        return code, unused

    def _as_op(self, constraints: _Constraints, operands: list[Operand], outputs: list[str]) -> Value | None:
        site, text = self.site, constant(self.site.flow, self.template)
        if not isinstance(text, str) or self.is_effectful is None or any(each.unpacked for each in operands):
            return None
        op = recognise(text, constant(site.flow, self.constraints), bool(self.is_effectful))
        is_single = isinstance(self.type, Type) and self.type.kind == "scalar"
        if (
            op is None
            or op.outputs != tuple(range(len(outputs)))
            or not (is_single or op.returns_tuple or not outputs)
        ):
            return None
        if any(signed(dtype) != signed(op.returns or "") for dtype in outputs):
            return None
        inputs = [
            _as_class(site, operand.node, op.inputs[i], letter)
            if i in op.inputs
            else in_register(site, operand, [letter])
            for i, (operand, letter) in enumerate(zip(operands, constraints.inputs, strict=True))
        ]
        stand_ins = [f"_{i}_" for i in range(len(inputs))]
        call: Any = ast.parse(op.source(stand_ins, "_dsl_"), mode="eval").body
        order = [int(i) for i in re.findall(r"\b_(\d+)_\b", ast.unparse(call))]
        if None in inputs or (order != list(range(len(inputs))) and site.has_effects(self.listed)):
            return None

        def filled(match: re.Match[str]) -> str:
            return site.dsl(match[2]) if match[2] else str(inputs[int(match[1])])

        listed = (ast.unparse(each).replace("'", '"') for each in [*call.args, *call.keywords])
        code = site.call(
            f"ops.{op.op}", *(re.sub(r"\b_(\d+)_\b|_dsl_(\w+)", filled, each) for each in listed)
        )
        return self._result(
            code + "[0]" * (is_single and op.returns_tuple), [op.returns or ""] * len(outputs)
        )

    def _with_constraints(self) -> Value:
        site, of = self.site, self.type
        operands = parts_of(self.listed)
        inputs = [
            f"*{tight(site.same(node))}" if unpacked else site.operand(node) for node, _, unpacked in operands
        ]
        comments = [self._comments(self.template), [], *(self._comments(each.node) for each in operands)]
        dtypes: list[Any] = []
        outputs: str | None
        if not isinstance(of, Type):
            outputs = site.same(self.result)
        elif of.kind == "scalar":
            dtypes = [of.dtype and site.preferred(of.dtype)]
            outputs = of.computed or site.dsl(dtypes[0])
        elif of.kind == "struct":
            classes = [site.element(member) for member in of.members]
            outputs = (
                f"{sequence(classes)} * {of.count}" if of.count else sequence(classes) if classes else None
            )
            dtypes = [member.dtype for member in of.members]
        else:
            raise Stays(f"its result is a {of.kind}, and PTX has only scalar registers")
        arguments = (site.same(self.template), site.same(self.constraints), *inputs)
        code = site.call(
            "compat.inline_asm", *arguments, comments=comments, outputs=outputs, pure=self._purity()
        )
        if not isinstance(of, Type):
            return Value(code, code, converted=True)
        return self._result(code, dtypes if not of.count or len(set(dtypes)) == 1 else [None])

    def _result(self, code: str, dtypes: list[Any]) -> Value:
        if not dtypes:
            return self.site.effect(code)
        if isinstance(self.type, Type) and self.type.kind == "scalar":
            return self.site.scalar(code, dtypes[0])
        members = tuple(Value("", "", "scalar", dtype) for dtype in dtypes)
        return Value(code, None, "results", converted=True, members=members)

    def _classes(self, dtypes: list[str], is_single: bool) -> str | None:
        classes = list(map(self.site.dsl, dtypes))
        if len(classes) > 2 and len(set(dtypes)) == 1:
            return f"({classes[0]},) * {len(classes)}"
        return None if not classes else classes[0] if is_single else sequence(classes)

    def _purity(self) -> str | None:
        if self.is_effectful is None:
            return f"not {tight(self.site.same(self.effects))}"
        return None if self.is_effectful else "True"

    def _comments(self, node: ast.expr) -> list[str]:
        """The comments on the lines just above an argument, and last the one after it."""
        source = self.site.rewriter.source
        if node.lineno == self.site.node.lineno or not (found := dict(self.all_comments)):
            return []
        above: list[str] = []
        is_first = node.col_offset == len(source.indent(node.lineno))
        while is_first and (line := node.lineno - len(above) - 1) in found:
            if not source.lines[line - 1].lstrip().startswith(b"#"):
                break
            above.insert(0, found[line])
        rest = source.between(source.end(node), source.line_start((node.end_lineno or 0) + 1))
        after = found.get(node.end_lineno or 0, "") if re.match(r"[\s,\]]*#", rest) else ""
        return [*above, after] if above or after else []

    @cached_property
    def all_comments(self) -> list[tuple[int, str]]:
        return self.site.rewriter.source.comments(self.site.node)


def _is_valid(text: str, operands: int, optional: range = range(0)) -> bool:
    """Whether `inline_ptx` takes this outline of a template, whatever fills its holes."""
    try:
        expanded = template.expand(text, ["x"] * operands, optional)
    except ArgumentError:
        return False
    return bool(expanded or not text) and not re.search(rf"\$\d*{re.escape(HOLE)}", text)


def _as_class(site: Site, node: ast.expr, dtype: str, letter: str) -> str:
    """An operand as exactly a `dtype`, with the bits that it has in its register."""
    value = site.value(node, dtype)
    if value.kind == "scalar" and value.dtype and signed(value.dtype) == signed(dtype):
        return site.cast(node, dtype)
    code = str(in_register(site, Operand(node, 1), [letter]))
    # An operand that goes in as it is has only its annotation to vouch for its class.
    is_bare = code == value.code
    held = (value.dtype or value.declared or "") if is_bare else CARRIED[letter]
    if held == dtype and not is_bare:
        return code
    if signed(held) == signed(dtype):
        return f"{site.dsl(dtype)}({code})"
    return f"{site.public('cula_core.compat')}.bitcast({code}, {site.dsl(dtype)})"


def _extracted(site: Site) -> Value:
    given = site.arguments("res container position")
    results, index = site.value(given["container"]), site.index(given["position"])
    if results.kind != "results":
        raise Stays("the struct that it reads stays raw")
    dtypes = [member.dtype for member in results.members]
    dtype = dtypes[0] if len(set(dtypes)) == 1 else None
    if visible(index).isdecimal() and int(visible(index)) < len(dtypes):
        dtype = dtypes[int(visible(index))]
    if dtype is None and isinstance(stated := site.value(given["res"]).static, Type):
        return site.scalar(f"{results.code}[{index}]", stated.dtype, exact=False)
    return site.scalar(f"{results.code}[{index}]", dtype)


RULES = {"llvm.inline_asm": lambda site: _Asm(site).convert(), "llvm.extractvalue": _extracted}
