"""Disassemble a cubin with nvdisasm."""

import re
from collections import Counter
from functools import lru_cache
from tempfile import NamedTemporaryFile

from cuda.pathfinder import find_nvidia_binary_utility

from cula_core.binary import child
from cula_core.dsl import installer
from cula_core.errors import BuildError

_INSTRUCTION = re.compile(r"^\s+/\*[\da-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_SECTION = re.compile(r"^\s*\.section\s+\.text\.([^,\s]+)", re.MULTILINE)
_STATEMENT = re.compile(r"^\s+/\*[\da-f]+\*/\s+(.*?)\s*;|^(\.L_\w+:)", re.MULTILINE)
_REGISTER = re.compile(r"(?<![\w.])(U?[RP]|S?B)\d+\b")
_LABEL = re.compile(r"\.L_\w+")
_SYMBOL = re.compile(r"`\((?!\.L\)).*\)")
_RETURN_ADDRESS = re.compile(r"(?<=MOV R, )0x[\da-f]+(?=\n(?:.*\n){0,3}?(?:@\S+ )?CALL\.REL)")
# ptxas marks the accesses that its register allocator added.
_SPILL = re.compile(r'\*/\s+(?:@\S+\s+)?(ST|LD)[LS](\S*) .*"SpillRefill"')
_WIDTH = re.compile(r"\.[US]?(8|16|64|128|256)\b")


def nvdisasm() -> str | None:
    """The path of the disassembler, if there is one."""
    path: str | None = find_nvidia_binary_utility("nvdisasm")
    return path


def repair() -> str:
    """The shell command that gives a working disassembler."""
    return installer.install("--upgrade", "--force-reinstall", "nvidia-cuda-nvdisasm")


@lru_cache(maxsize=16)
def disassemble(cubin: bytes) -> str:
    """The SASS of every kernel in `cubin`."""
    if (program := nvdisasm()) is None:
        raise BuildError(f"Cannot read SASS: nvdisasm is not installed. Run `{repair()}`.")
    with NamedTemporaryFile(prefix="cula-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            done = child.run([program, "-c", file.name])
        except OSError as error:
            reason = str(error)
        else:
            if done.returncode == 0:
                return done.stdout
            reason = done.stderr.strip() or f"exit status {done.returncode}"
    raise BuildError(f"Cannot read SASS: {program} failed ({reason}). Run `{repair()}`.")


def opcodes(sass: str) -> Counter[str]:
    """How often each instruction occurs in `sass`. NOP, which pads every kernel, does not count."""
    return Counter(opcode for opcode in _INSTRUCTION.findall(sass) if opcode != "NOP")


def by_kernel(sass: str) -> dict[str, str]:
    """The part of `sass` that belongs to each kernel."""
    parts = _SECTION.split(sass)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def statements(sass: str) -> list[str]:
    """The labels and instructions of `sass`, without addresses, register numbers, names and padding."""
    lines = (" ".join((instruction or label).split()) for instruction, label in _STATEMENT.findall(sass))
    text = "\n".join(line for line in lines if line != "NOP").replace(".reuse", "")
    text = _SYMBOL.sub("`(function)", _LABEL.sub(".L", _REGISTER.sub(r"\1", text)))
    return _RETURN_ADDRESS.sub("`(return)", text).splitlines()


def spills(sass: str) -> tuple[int, int]:
    """The bytes of spill stores and of spill loads, as `ptxas -v` counts them: once for each instruction."""
    moved: Counter[str] = Counter()
    for direction, modifiers in _SPILL.findall(sass):
        moved[direction] += int(width[1]) // 8 if (width := _WIDTH.search(modifiers)) else 4
    return moved["ST"], moved["LD"]
