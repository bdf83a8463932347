"""One PTX instruction as its translator sees it, and the table of translators."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

from cula_core.simulator.kernel import SHARED_START, Name, Step, not_modelled

Translator = Callable[["Instruction"], str]

INTEGERS = tuple(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
TYPES = (*INTEGERS, *HALVES, "f32", "f64", "f32x2", "pred")

_SCOPES = {"cta": "CTA", "cluster": "CLUSTER", "gpu": "GPU", "gl": "GPU", "sys": "GPU"}
_ORDERINGS = {
    **dict.fromkeys(("relaxed", "volatile"), "STRONG"),
    **dict.fromkeys(("acq_rel", "sc"), "STRONG | ACQUIRES | RELEASES"),
    "acquire": "STRONG | ACQUIRES",
    "release": "STRONG | RELEASES",
}
_STORAGE = {"f16": "u16", "bf16": "u16", "f16x2": "u32", "bf16x2": "u32", "f32x2": "u64", "pred": "u32"}
_SPACES = ("global", "shared", "shared::cta", "shared::cluster", "local", "param", "param::entry", "const")
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
_SPECIAL = {
    **{
        f"%{name}.{axis}": f"{code}[{index}]"
        for name, code in {
            "tid": "sim_thread->index",
            "ntid": "sim_launch.block",
            "ctaid": "sim_thread->block",
            "nctaid": "sim_launch.grid",
            "cluster_ctaid": "sim_thread->in_cluster",
            "cluster_nctaid": "sim_launch.cluster",
        }.items()
        for index, axis in enumerate("xyz")
    },
    **{
        f"%{name}.{axis}": f"({code}[{index}] / sim_launch.cluster[{index}])"
        for name, code in {"clusterid": "sim_thread->block", "nclusterid": "sim_launch.grid"}.items()
        for index, axis in enumerate("xyz")
    },
    "%cluster_ctarank": "sim_thread->rank",
    "%cluster_nctarank": "sim_blocks",
    "%laneid": "sim_thread->lane",
    "%warpid": "sim_thread->warp",
    "%nwarpid": "64",
    "%smid": "sim_processor()",
    "%nsmid": "sim_launch.processors",
    "%lanemask_eq": "(1u << sim_thread->lane)",
    "%lanemask_lt": "((1u << sim_thread->lane) - 1)",
    "%lanemask_le": "((2u << sim_thread->lane) - 1)",
    "%lanemask_gt": "(-(2u << sim_thread->lane))",
    "%lanemask_ge": "(-(1u << sim_thread->lane))",
    "%dynamic_smem_size": "sim_launch.dynamic_shared",
    "%total_smem_size": f"(sim_launch.shared_end - {SHARED_START})",
    "%globaltimer_hi": "(sim_clock >> 32)",
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), "(sim_clock += 32)"),
    "WARP_SZ": "32",
}

_translators: dict[str, Translator] = {}


def translates(*stems: str) -> Callable[[Translator], Translator]:
    """Register a function that gives the C for the instructions that start with one of `stems`.

    The longest stem wins. The function must take every modifier, or the instruction is refused.
    """

    def register(translator: Translator) -> Translator:
        _translators.update(dict.fromkeys(stems, translator))
        return translator

    return register


def storage(kind: str) -> str:
    """The C type that holds a value of a PTX type. Floats narrower than 32 bits stay bits."""
    return _STORAGE.get(kind) or kind.replace("b", "u")


def width(kind: str) -> int:
    return int(storage(kind)[1:])


def struct(name: str, fields: Mapping[str, object]) -> str:
    """A pointer to a C struct with these fields. A list is an array."""
    values = (f"{{{', '.join(each)}}}" if isinstance(each, list) else each for each in fields.values())
    return f"&({name}){{{', '.join(f'.{key} = {value}' for key, value in zip(fields, values, strict=True))}}}"


class Instruction:
    """An operand is given by its position, or by its text, as `vector` returns it."""

    def __init__(self, step: Step, unread: Collection[str] = ()) -> None:
        self.statement, self.names = step
        self._unread = unread
        self.operands = [each.strip() for each in _OPERAND.findall(self.statement.rest)]
        self.stem, self.modifiers = self.statement.opcode, list[str]()
        self.read, self.written = list[Name](), list[Name]()

    def translate(self) -> str:
        """The C for the instruction, without its guard."""
        while self.stem not in _translators:
            self.stem, dot, modifier = self.stem.rpartition(".")
            if not dot:
                self.refuse("this instruction")
            self.modifiers.insert(0, modifier)
        code = _translators[self.stem](self)
        if self.modifiers:
            self.refuse(f"the modifier .{self.modifiers[0]}")
        return code

    def refuse(self, what: str) -> NoReturn:
        raise not_modelled(what, self.statement)

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is among `choices`; empty if there is none."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        return self.take(*choices) or self.refuse("this form")

    def ignore(self, *choices: str) -> None:
        self.modifiers = [each for each in self.modifiers if each not in choices]

    def ignore_cache_hints(self) -> None:
        self.modifiers = [each for each in self.modifiers if not each.startswith(("L1::", "L2::"))]

    def order(self, ordering: str = "weak", scope: str = "gpu") -> str:
        """Take the ordering and the scope, whose defaults these are. Returns them as C, or nothing if it is weak."""
        self.ignore("mmio")
        ordering, scope = self.take("weak", *_ORDERINGS) or ordering, self.take(*_SCOPES) or scope
        return f"{_ORDERINGS[ordering]} | SCOPE_{_SCOPES[scope]}" if ordering != "weak" else ""

    def is_result_read(self) -> bool:
        return any(each != "_" and each not in self._unread for each in self.vector(0))

    def space(self) -> str:
        """Take a state space: global, shared, cluster, local, param, const or generic."""
        space = self.take(*_SPACES)
        return "cluster" if space == "shared::cluster" else space.partition("::")[0] or "generic"

    def vector(self, operand: int | str) -> list[str]:
        """The registers of `{a, b}` or `a|b`, or the one operand."""
        if (name := self.names.get(self._text(operand))) and name.members:
            return list(name.members)
        return [each.strip() for each in re.split(r"[,|]", self._text(operand).strip("{}"))]

    def get(self, operand: int | str, kind: str) -> str:
        """A C expression for the operand's value as the PTX type `kind`."""
        text, ctype = self._text(operand).strip("{ }"), storage(kind)
        if text.startswith("!"):
            return f"!{self.get(text[1:], kind)}"
        if name := self.names.get(text):
            if name.bits:
                self.read.append(name)
                return f"{name.code}.{ctype if width(kind) <= name.bits else 'u32'}"
            return f"(({ctype}){name.code})"
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
            return f"(R32){{0x{text[2:]}}}.{ctype if width(kind) <= 32 else 'f32'}"
        if re.fullmatch(r"0[dD][0-9a-fA-F]{16}", text):
            return f"(R64){{0x{text[2:]}}}.{'f64' if ctype == 'f32' else ctype}"
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", text):
            return f"({text} != 0)" if kind == "pred" else f"(({ctype})(s64){text.rstrip('U')}ull)"
        if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
            return f"(({ctype}){text})"
        return f"(({ctype}){_SPECIAL.get(text) or self.refuse(f'the operand {text}')})"

    def sources(self, kind: str) -> list[str]:
        """Every operand after the first."""
        return [self.get(each, kind) for each in self.operands[1:]]

    def set(self, operand: int | str, kind: str, value: str) -> str:
        """A C statement that assigns to the operand, extending an integer to the register's width."""
        if (text := self._text(operand).strip("{ }")) == "_":
            return f"(void)({value});"
        name, ctype = self.name(text), storage(kind)
        self.written.append(name)
        field = ctype if ctype[0] == "f" else f"u{name.bits}"
        return f"{name.code}.{field} = ({ctype})({value});"

    def name(self, operand: int | str) -> Name:
        text = self._text(operand)
        return self.names.get(text) or self.refuse(f"the operand {text}")

    def indices(self, operand: int) -> str:
        """C that declares `at`, the places of a group of 32-bit registers in `r32`. The runtime writes them."""
        places = ", ".join(str(self.name(each).index) for each in self.vector(operand))
        return f"static const u32 at[] = {{{places}}};"

    def terms(self, operand: int | str) -> list[str]:
        """The base and the offsets of `[base+offset]`."""
        return self._text(operand).strip("[]").replace(" ", "").split("+")

    def address(self, operand: int | str, space: str = "generic") -> str:
        """The value of `[base+offset]`."""
        base, *offsets = self.terms(operand)
        total = " + ".join([self.get(base, "u64"), *(self.get(each, "s64") for each in offsets)])
        return f"(u32)({total})" if space in ("shared", "cluster") else total

    def shared_address(self, operand: int | str) -> str:
        """The same as an offset, for an instruction that reaches only shared memory. This takes the state space.

        CuTeDSL 4.4 leaves `.shared` off `stmatrix`, which by the ISA makes its 32-bit offset a generic address.
        ptxas hands the register to the card unchanged, so there it is an offset still.
        """
        base = self.names.get(self.terms(operand)[0])
        if self.space() != "generic" or (base and base.bits == 32):
            return self.address(operand, "shared")
        return f"{self.address(operand)} - (u64)sim_shared_window"

    def pointer(self, operand: int | str, space: str, size: int | str, alignment: int | None = None) -> str:
        """A host pointer to the `size` bytes at `[base+offset]`, checked for bounds and alignment."""
        function = "global" if space == "const" else space
        return f"sim_{function}({self.address(operand, space)}, {size}, {alignment or size})"

    def _text(self, operand: int | str) -> str:
        return self.operands[operand] if isinstance(operand, int) else operand
