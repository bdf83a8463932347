"""Read the kernels of a cubin. ptxas runs inside CuTeDSL and prints nothing, so this is the only source."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection

_REGISTER_COUNT, _FRAME_SIZE = 0x2F, 0x11
_SIZED_RECORD = 4
_OPCODE_MASK, _NOP = 0xFFF, 0x918
_RESERVED_SHARED = 1024
_DATA = re.compile(r"\.nv\.(constant[1-9]|global\.init)")


@dataclass(frozen=True)
class Kernel:
    """One kernel of a cubin. Spills live in its `stack` bytes; `code` is its machine code.

    `shared` counts its static shared memory. The launch, not the cubin, sets the dynamic part.
    """

    name: str
    registers: int
    stack: int
    code: bytes = field(repr=False)
    shared: int = 0

    @property
    def instructions(self) -> int:
        """The number of machine instructions, without the NOPs that pad the code."""
        return sum(word & _OPCODE_MASK != _NOP for (word,) in struct.iter_unpack("<H14x", self.code))


def kernels(cubin: bytes) -> tuple[Kernel, ...]:
    """The kernels of `cubin`, by name."""
    elf = ELFFile(io.BytesIO(cubin))
    symbols = elf.get_section_by_name(".symtab")
    values = {
        (symbols.get_symbol(symbol).name, attribute): value
        for attribute, symbol, value in _attributes(elf.get_section_by_name(".nv.info").data())
    }
    return tuple(
        Kernel(name, count, values.get((name, _FRAME_SIZE), 0), section.data(), _shared(elf, name))
        for (name, attribute), count in sorted(values.items())
        if attribute == _REGISTER_COUNT and (section := elf.get_section_by_name(f".text.{name}")) is not None
    )


def data(cubin: bytes) -> bytes:
    """The constants and initialised variables that the kernels' code refers to. Bank 0 holds only parameters."""
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    return b"".join(section.data() for section in sections if _DATA.match(section.name))


def links(cubin: bytes) -> bytes:
    """What the driver fills in when it loads the code: the address of which variable or function goes where."""
    elf = ELFFile(io.BytesIO(cubin))
    symbols, found = elf.get_section_by_name(".symtab"), []
    for section in elf.iter_sections():
        if isinstance(section, RelocationSection) and "debug" not in section.name:
            for each in section.iter_relocations():
                symbol = symbols.get_symbol(each["r_info_sym"])
                outside = symbol["st_shndx"] == "SHN_UNDEF"
                target = symbol.name if outside else (symbol["st_value"], symbol["st_size"])
                found.append((each["r_offset"], each["r_info_type"], each.entry.get("r_addend"), target))
    return repr(found).encode()


def _shared(elf: ELFFile, kernel: str) -> int:
    """From sm_90 on, the kernel's section starts with a block that belongs to the driver."""
    if (section := elf.get_section_by_name(f".nv.shared.{kernel}")) is None:
        return 0
    reserved = elf.get_section_by_name(".symtab").get_symbol_by_name(".nv.reservedSmem.offset0")
    return max(0, int(section["sh_size"]) - (_RESERVED_SHARED if reserved else 0))


def _attributes(info: bytes) -> Iterator[tuple[int, int, int]]:
    """(attribute, symbol, value) for the records of `.nv.info` that we read."""
    offset = 0
    while offset < len(info):
        layout, attribute, size = struct.unpack_from("<BBH", info, offset)
        offset += 4
        if layout == _SIZED_RECORD:
            if attribute in (_REGISTER_COUNT, _FRAME_SIZE):
                yield attribute, *struct.unpack_from("<II", info, offset)
            offset += size
