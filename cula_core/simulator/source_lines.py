"""Makes up for the places where CuTeDSL's line information would have a report name the wrong line."""

import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from cula_core.dsl import mlir, trace
from cula_core.dsl.build import current_build
from cula_core.dsl.interception import remembering_source_lines
from cula_core.posing.patches import Patches
from cula_core.simulator.places import for_ptx

_FIRST_FILE = 10_000
_files: dict[str, int] = {}
"""Older builds put every line in the kernel's own file. There a location's column carries its file's number."""


def keep_source_lines(patches: Patches) -> None:
    patches.enter_context(remembering_source_lines())
    patches.replace(trace, "marks_lines", True)
    patches.wrap(mlir.llvm, "inline_asm", _located)
    for name in ("load_ext", "store_ext", "atomicrmw"):
        patches.wrap(mlir.nvvm, name, _marked)
    if current_build().before("4.7"):
        patches.wrap(mlir.ir.Location, "file", _with_file_in_column)
    patches.wrap(mlir.ir.Location, "file", _with_plain_name)


def with_true_files(ptx: str) -> str:
    """`ptx`, with each file that a column stands for in its proper place."""
    ptx, count = re.subn(r"\.loc\s+\d+ (\d+) (\d{5})\b", r".loc \2 \1 0", ptx)
    return ptx + "".join(f'\n.file {number} "{name}"' for name, number in _files.items() if count)


def _with_plain_name(original: Callable[..., Any]) -> Any:
    return staticmethod(lambda filename, *args, **kwargs: original(for_ptx(filename), *args, **kwargs))


def _with_file_in_column(original: Callable[..., Any]) -> Any:
    def file(filename: str, line: int, *_columns: Any, context: Any = None, **_named: Any) -> Any:
        return original(
            filename, line, _files.setdefault(filename, _FIRST_FILE + len(_files)), context=context
        )

    return staticmethod(file)


def _located(original: Callable[..., Any]) -> Callable[..., Any]:
    """A library's inline assembly often has no location, and would be reported at some earlier line."""

    @wraps(original)
    def inline_asm(*args: Any, loc: Any = None, **kwargs: Any) -> Any:
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith(("cula_core.", "cutlass."))
        return original(*args, loc=loc or (None if ours else trace.caller_location()), **kwargs)

    return inline_asm


def _marked(original: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler gives these accesses the location of whatever follows them, so a comment follows at their own."""

    @wraps(original)
    def access(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        result = original(*args, loc=loc, ip=ip, **kwargs)
        mlir.llvm.inline_asm(None, [], "// accessed", "", has_side_effects=True, loc=loc, ip=ip)
        return result

    return access
