"""Find the instructions that the PTX asks for and the machine code lacks. ptxas drops some without an error."""

import re
from collections.abc import Iterable, Mapping

# Instructions that act on the machine, and so stay however their results are used, with the SASS that each becomes.
BECOMES = {
    "setmaxnreg": "USETMAXREG",
    "griddepcontrol.wait": "ACQBULK",
    "griddepcontrol.launch_dependents": "PREEXIT",
    "nanosleep": "NANOSLEEP",
    "cp.async.bulk.tensor": "UTMA(LDG|STG)",
    "cp.reduce.async.bulk.tensor": "UTMAREDG",
    "tcgen05.mma": r"UTC\w*MMA",
    "tcgen05.cp": "UTCCP",
    "tcgen05.st": "STTM",
}

_ADVICE = {
    "setmaxnreg": "ptxas keeps it only if it knows the kernel's register count: pass `min_blocks_per_mp` to `launch`."
}


def find(ptx_opcodes: Mapping[str, int], sass_opcodes: Iterable[str]) -> dict[str, int]:
    """For one kernel: how many its PTX holds of each instruction of which its SASS has none."""
    sass = "\n".join(sass_opcodes)
    asked = {
        name: sum(count for opcode, count in ptx_opcodes.items() if f"{opcode}.".startswith(f"{name}."))
        for name in BECOMES
    }
    return {
        name: count
        for name, count in asked.items()
        if count and not re.search(f"^{BECOMES[name]}", sass, re.M)
    }


def explain(name: str, count: int) -> str:
    advice = _ADVICE.get(name, "It may be in code that ptxas found to be unreachable.")
    return f"The PTX has {count} {name}, which the assembler dropped. {advice}"
