"""Inline asm. It becomes `inline_ptx` if the source shows that this takes it, or else `compat.inline_asm`."""

import ast
import re
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from cula_core.dsl import template
from cula_core.errors import ArgumentError
from cula_core.source.analysis.strings import HOLE
from cula_core.source.editing.code import Code, Piece, fill, join, sequence
from cula_core.source.lint.instructions import CARRIED, DSL_CLASS, recognise
from cula_core.source.migrate.rules.operands import (
    Operand,
    as_class,
    fits,
    in_register,
    in_registers,
    operands_of,
    parts_of,
)
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Member, Number, Stays, Type, Value, rewritten, signed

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
        if given["is_align_stack"] and site.strings.constant(given["is_align_stack"]) is not False:
            raise Stays("it may ask for an aligned stack")
        if given["asm_dialect"] and site.value(given["asm_dialect"]).static not in (
            Number("0"),
            Member("AD_ATT"),
        ):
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
        text = self.site.strings.constant(self.constraints)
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
        if self.type.times and members:
            count = self.type.times.text
            members *= (
                min(int(count), len(letters) + 1) if count.isdecimal() else len(letters) // len(members)
            )
        dtypes = [member.dtype or "" for member in members]
        if len(dtypes) != len(letters) or not all(map(fits, dtypes, letters)):
            raise _Unfit
        return [self.site.preferred(dtypes[0])] if self.type.kind == "scalar" else dtypes

    def _as_inline_ptx(self, constraints: _Constraints, operands: list[Operand], outputs: list[str]) -> Value:
        site, (_, letters, tied) = self.site, constraints
        untied = len(outputs) - len(tied)
        if sorted(tied.values()) != list(range(untied, len(outputs))) or (
            not outputs and not self.is_effectful
        ):
            raise _Unfit
        text, unused = self._template(len(outputs), len(letters), tied)
        if (tied or unused) and (any(each.unpacked for each in operands) or site.has_effects(self.listed)):
            raise _Unfit
        inputs, comments, inout, keep, first = [], [self._comments(self.template)], {}, [], 0
        for operand in operands:
            if first in tied:
                inout[tied[first]] = as_class(site, operand.node, outputs[tied[first]], letters[first])
            elif first in unused:
                keep.append(self._input(operand, letters[first:]))
            else:
                inputs.append(self._input(operand, letters[first:]))
                comments.append(self._comments(operand.node))
            first += operand.size
        is_single = isinstance(self.type, Type) and self.type.kind == "scalar"
        code = site.call(
            "inline_ptx",
            text,
            *inputs,
            comments=comments,
            outputs=self._classes(outputs[:untied], is_single),
            inout=sequence([inout[number] for number in sorted(inout)]) if tied else None,
            keep=sequence(keep) if keep else None,
            pure=self._purity(),
        )
        return self._result(fill("{}[0]", code) if is_single and tied else code, outputs)

    def _input(self, operand: Operand, letters: list[str]) -> Code:
        if not operand.unpacked:
            return in_register(self.site, operand.node, letters[0])
        if code := in_registers(self.site, operand.node, letters[: operand.size]):
            return code
        raise _Unfit

    def _template(self, outputs: int, inputs: int, tied: dict[int, int]) -> tuple[Code, list[int]]:
        """The template with `inline_ptx`'s numbers, and the inputs that it never names."""
        text, code = self.site.strings.constant(self.template), self.site.same(self.template)
        if not isinstance(text, str):
            if tied or not all(
                _is_valid(each, outputs + inputs) for each in self.site.strings.texts(self.template)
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
            code = replace(code, parts=tuple(type(p)(_OPERAND.sub(renumbered, p)) for p in code.parts))
            if not isinstance(self.template, ast.Constant) or ast.literal_eval(f"({code.text})") != wanted:
                raise _Unfit
        if max(named, default=-1) >= outputs + inputs:
            raise Stays("its template names an operand that it does not have")
        if not _is_valid(wanted, outputs + len(read), range(outputs - len(tied), outputs)):
            raise _Unfit
        return code, unused

    def _as_op(self, constraints: _Constraints, operands: list[Operand], outputs: list[str]) -> Value | None:
        site, text = self.site, self.site.strings.constant(self.template)
        if not isinstance(text, str) or self.is_effectful is None or any(each.unpacked for each in operands):
            return None
        op = recognise(text, site.strings.constant(self.constraints), bool(self.is_effectful))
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
            as_class(site, node, op.inputs[i], letter) if i in op.inputs else in_register(site, node, letter)
            for i, ((node, _, _), letter) in enumerate(zip(operands, constraints.inputs, strict=True))
        ]
        if op.order != list(range(len(inputs))) and site.has_effects(self.listed):
            return None

        def spelled(argument: Any) -> Code:
            if isinstance(argument, tuple):
                return sequence(list(map(spelled, argument)))
            if isinstance(argument, int):
                return inputs[argument]
            dtype = DSL_CLASS.match(argument)
            return join(
                "", [site.dsl(dtype[0]), argument[dtype.end() :]] if dtype else [argument.replace("'", '"')]
            )

        listed = (
            fill("{}={}", name, spelled(each)) if name else spelled(each) for name, each in op.arguments
        )
        code = fill("{}[0]" if is_single and op.returns_tuple else "{}", site.call(f"ops.{op.op}", *listed))
        return self._result(code, [op.returns or ""] * len(outputs))

    def _with_constraints(self) -> Value:
        site, of = self.site, self.type
        if not isinstance(of, Type) or of.kind not in ("scalar", "struct"):
            return rewritten(self._generic(site.same(self.result)))
        if of.kind == "scalar":
            dtype = of.dtype and site.preferred(of.dtype)
            code = self._generic(site.dsl(dtype) if dtype else site.element(of))
            return self._result(code if dtype else site.helper("typed", code), [dtype])
        classes = [site.element(member) for member in of.members]
        outputs = fill("{} * {}", sequence(classes), of.times) if of.times else sequence(classes)
        dtypes = [member.dtype for member in of.members]
        code = self._generic(outputs if classes else None)
        return self._result(code, dtypes if not of.times or len(set(dtypes)) == 1 else [None])

    def _generic(self, outputs: Code | None) -> Code:
        """A call of `compat.inline_asm`, which takes all that LLVM does."""
        site, operands = self.site, parts_of(self.listed)
        inputs = [
            fill("*{}", site.same(node).tight) if unpacked else site.operand(node)
            for node, _, unpacked in operands
        ]
        comments = [self._comments(self.template), [], *(self._comments(each.node) for each in operands)]
        arguments = (site.same(self.template), site.same(self.constraints), *inputs)
        return site.call(
            "compat.inline_asm", *arguments, comments=comments, outputs=outputs, pure=self._purity()
        )

    def _result(self, code: Code, dtypes: list[Any]) -> Value:
        if not dtypes:
            return self.site.effect(code)
        if isinstance(self.type, Type) and self.type.kind == "scalar":
            return self.site.scalar(code, dtypes[0])
        struct = self._generic(self.site.same(self.result))
        return Value(code, struct, "results", converted=True, members=tuple(dtypes))

    def _classes(self, dtypes: list[str], is_single: bool) -> Code | None:
        classes = list(map(self.site.dsl, dtypes))
        if len(classes) > 2 and len(set(dtypes)) == 1:
            return fill("({},) * {}", classes[0], str(len(classes)))
        return None if not classes else classes[0] if is_single else sequence(classes)

    def _purity(self) -> Piece | None:
        if self.is_effectful is None:
            return fill("not {}", self.site.same(self.effects).tight)
        return None if self.is_effectful else "True"

    def _comments(self, node: ast.expr) -> list[str]:
        """The comments on the lines just above an argument, and last the one after it."""
        source = self.site.rewriter.text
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
        return self.site.rewriter.text.comments(self.site.node)


def _is_valid(text: str, operands: int, optional: range = range(0)) -> bool:
    """Whether `inline_ptx` takes this outline of a template, whatever fills its holes."""
    try:
        expanded = template.expand(text, ["x"] * operands, optional)
    except ArgumentError:
        return False
    return bool(expanded or not text) and not re.search(rf"\$\d*{re.escape(HOLE)}", text)


def _extracted(site: Site) -> Value:
    result, container, position = site.arguments("res container position").values()
    results, index, stated = site.value(container), site.index(position), site.value(result).static
    dtype = stated.dtype if isinstance(stated, Type) and stated.kind == "scalar" else None
    if results.kind != "results":
        code = site.call("compat.extract", site.same(container), index)
        return site.scalar(code, dtype) if dtype else site.vector(code, None, "elements")
    code, members = fill("{}[{}]", results.code, index), results.members
    known = members[0] if len(set(members)) == 1 else None
    if index.text.isdecimal() and int(index.text) < len(members):
        known = members[int(index.text)]
    return site.scalar(code, known) if known else site.scalar(site.helper("typed", code), dtype)


RULES = {"llvm.inline_asm": lambda site: _Asm(site).convert(), "llvm.extractvalue": _extracted}
