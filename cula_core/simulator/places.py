"""Where in the user's source an instruction comes from."""

import linecache

from cula_core.binary.ptx import Statement


def place(statement: Statement) -> str:
    """The source line with its text, and the instruction with its line in the PTX."""
    instruction = f"{statement.opcode}, PTX line {statement.line}"
    source = next((each for each in statement.sources if each.line), None)
    if source is None:
        return f"an unknown source line ({instruction})"
    text = linecache.getline(source.file, source.line).strip()
    return f"{source.file}:{source.line} ({instruction})" + (f"\n      {text}" if text else "")
