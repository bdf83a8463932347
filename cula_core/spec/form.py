"""One instruction form: what a spec returns for one choice of modifiers and operand kinds."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from cula_core.spec.slots import Slot

# pure: a function of its operands. memory: a plain access, which keeps memory order but may merge with an
# identical one. effectful: happens exactly as often as it is called, in order.
Effect = Literal["pure", "memory", "effectful"]

_REFERENCE = re.compile(r"\$(\w+)(?:\[(\d+)\])?")


@dataclass(frozen=True)
class Form:
    """An instruction in PTX, with what it takes, gives and does, and where it exists.

    In `ptx`, `$name` is an operand and `$result` the result. A group is written `{a, b, ...}`, and `$name[i]`
    is one of its members. Where PTX needs moves around the instruction, they go in `before` and `after`,
    along with the declarations of their registers. `tied` names an operand that the result overwrites.
    A `composite` form has no one instruction: any PTX that gives the same bits will do. `inferred` holds the
    modifiers that the spec worked out from the operands; backends get those values. `also` lists other
    spellings of `ptx` that PTX defines to mean the same, which a backend may emit instead. `isa` is
    the first PTX version that has the form.
    """

    ptx: str
    operands: Mapping[str, Slot] = field(default_factory=dict)
    result: Slot | None = None
    targets: frozenset[str] = field(kw_only=True)
    effect: Effect = field(kw_only=True)
    before: str = field(default="", kw_only=True)
    after: str = field(default="", kw_only=True)
    tied: str | None = field(default=None, kw_only=True)
    composite: bool = field(default=False, kw_only=True)
    inferred: Mapping[str, object] = field(default_factory=dict, kw_only=True)
    also: tuple[str, ...] = field(default=(), kw_only=True)
    isa: tuple[int, int] = field(default=(8, 8), kw_only=True)

    @property
    def instruction(self) -> str:
        """The mnemonic with its modifiers, such as `ex2.approx.ftz.f32`."""
        return re.split(r"[\s;]", self.ptx, maxsplit=1)[0] or "(no instruction)"

    def deal(self, scalars: Iterable[Any]) -> dict[str, Any]:
        """The operands by name, given one scalar for each of their registers."""
        remaining = iter(scalars)
        return {
            name: next(remaining) if slot.count is None else tuple(next(remaining) for _ in range(slot.count))
            for name, slot in self.operands.items()
        }

    def render(self, registers: Mapping[str, Sequence[str]]) -> str:
        """The whole form as PTX, given the registers of each operand and of `result`."""

        def replace(match: re.Match[str]) -> str:
            name, index = match.groups()
            slot = self.result if name == "result" else self.operands[name]
            if index is None and slot is not None and slot.count is not None:
                return "{" + ", ".join(registers[name]) + "}"
            return registers[name][int(index or 0)]

        scoped = f"{{ {self.before} {self.ptx} {self.after} }}" if self.before or self.after else self.ptx
        return _REFERENCE.sub(replace, scoped)


def mnemonic(*parts: str | Literal[False] | None) -> str:
    """Join an instruction's name and modifiers with dots, leaving out those that are absent."""
    return ".".join(part for part in parts if part)
