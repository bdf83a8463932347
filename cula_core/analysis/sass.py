"""Disassemble a cubin with nvdisasm."""

import re
import subprocess
from collections import Counter
from functools import lru_cache
from tempfile import NamedTemporaryFile

from cuda.pathfinder import find_nvidia_binary_utility

from cula_core.errors import BuildError

INSTALL = "pip install --upgrade --force-reinstall nvidia-cuda-nvdisasm"

_INSTRUCTION = re.compile(r"^\s+/\*[\da-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.MULTILINE)


def nvdisasm() -> str | None:
    """The path of the disassembler, if there is one."""
    path: str | None = find_nvidia_binary_utility("nvdisasm")
    return path


@lru_cache(maxsize=16)
def disassemble(cubin: bytes) -> str:
    """The SASS of every kernel in `cubin`."""
    if (program := nvdisasm()) is None:
        raise BuildError(f"Cannot read SASS: nvdisasm is not installed. Run `{INSTALL}`.")
    with NamedTemporaryFile(prefix="cula-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            return subprocess.run(
                [program, "-c", file.name], capture_output=True, text=True, check=True
            ).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            reason = str(getattr(error, "stderr", "") or error).strip()
            raise BuildError(f"Cannot read SASS: {program} failed ({reason}). Run `{INSTALL}`.") from None


def opcodes(sass: str) -> Counter[str]:
    """How often each instruction occurs in `sass`. NOP, which pads every kernel, does not count."""
    return Counter(opcode for opcode in _INSTRUCTION.findall(sass) if opcode != "NOP")
