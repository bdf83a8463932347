"""Makes up for the places where CuTeDSL's line information would have a report name the wrong line."""

import re
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any

from cula_core.dsl import mlir, trace
from cula_core.dsl.build import current_build
from cula_core.dsl.interception import remembering_source_lines
from cula_core.posing.patches import Patches
from cula_core.simulator.places import for_ptx

_FIRST_FILE = 10_000
_WRAPPERS = ("cula_core.posing.", "cula_core.simulator.")
_files: dict[str, int] = {}
"""Older builds put every line in the kernel's own file. There a location's column carries its file's number."""


def keep_source_lines(patches: Patches) -> None:
    patches.enter_context(remembering_source_lines())
    patches.replace(trace, "marks_lines", True)
    patches.wrap(mlir.llvm, "inline_asm", _located)
    for name in ("load_ext", "store_ext", "atomicrmw"):
        patches.wrap(mlir.nvvm, name, _marked)
    if hasattr(mlir.op_helpers(), "_is_framework_stack_frame"):
        patches.wrap(mlir.op_helpers(), "_is_framework_stack_frame", _with_our_wrappers)
        patches.wrap(mlir.llvm, "store", _at_users_line)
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


def _with_our_wrappers(is_framework: Callable[[FrameType], bool]) -> Callable[[FrameType], bool]:
    """They lie between a jit function of CuTeDSL's own and the user's call of it."""
    return lambda frame: frame.f_globals.get("__name__", "").startswith(_WRAPPERS) or is_framework(frame)


def _at_users_line(original: Callable[..., Any]) -> Callable[..., Any]:
    """A store to a `cutlass.Array` has no location, and would be reported at the start of some function."""

    @wraps(original)
    def store(*args: Any, loc: Any = None, **kwargs: Any) -> Any:
        if loc is None:
            frame = mlir.op_helpers()._find_user_frame(sys._getframe(1))
            loc = mlir.ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)
        return original(*args, loc=loc, **kwargs)

    return store


def _marked(original: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler gives these accesses the location of whatever follows them, so a comment follows at their own."""

    @wraps(original)
    def access(*args: Any, loc: Any = None, ip: Any = None, **kwargs: Any) -> Any:
        result = original(*args, loc=loc, ip=ip, **kwargs)
        mlir.llvm.inline_asm(None, [], "// accessed", "", has_side_effects=True, loc=loc, ip=ip)
        return result

    return access
