"""One use of a private module, and what replaces it."""

from dataclasses import dataclass
from typing import Literal

from cula_core.lint import bindings, instructions
from cula_core.lint.private import DIALECTS

Kind = Literal["import", "attribute", "dynamic", "re-export", "call", "asm"]

INLINE_PTX = "cula_core.inline_ptx"


@dataclass(frozen=True, order=True)
class Finding:
    """`name` is the private thing's own dotted name, and `scope` the class or function around the use."""

    line: int
    column: int
    kind: Kind
    name: str
    scope: str = ""
    instructions: tuple[str, ...] = ()

    @property
    def essential(self) -> list[str]:
        """The instructions without those that only prepare operands."""
        return [each for each in self.instructions if not instructions.is_glue(each)] or [*self.instructions]

    @property
    def replacements(self) -> list[str]:
        """The ops that serve this use, and `inline_ptx` if a part of it has none."""
        binding = self.name.removeprefix(DIALECTS)
        if self.kind != "asm":
            ops = [f"ops.{op}" for op in bindings.ops_of(binding)]
            return ops or ([INLINE_PTX] if self.kind == "call" and binding.startswith("nvvm.") else [])
        if not self.instructions:
            return ["ops.reg_fence"]
        served = dict.fromkeys(map(instructions.op_of, self.essential))
        return [f"ops.{op}" for op in served if op] + [INLINE_PTX] * (None in served)
