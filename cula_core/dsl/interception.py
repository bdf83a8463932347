"""Take over every compile that other people's code starts: by `cute.compile`, or by calling a jit function.

All of them pass through one method of CuTeDSL, after their options have been read.
"""

import copy
import inspect
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from cutlass.base_dsl import compiler as options_module
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cutlass_dsl import CuTeDSL

from cula_core.dsl import compiler, mlir, trace
from cula_core.dsl.signature import Signature
from cula_core.dsl.target import canonical

Binary = tuple[Any, str, bytes]
"""CuTeDSL's compiled object, its PTX and its cubin. A function that launches no kernel has empty ones."""

Attempt = Callable[[str], Binary]
"""Does an intercepted compile, with these options over its own."""

Handler = Callable[[Attempt, Signature], Callable[..., Any]]
"""Gives what stands for the compiled function."""

_JOINED = {"ExtraCompilerOpts"}


@contextmanager
def intercepted(arch: str, handle: Handler, on_unseen: Callable[[str], None]) -> Iterator[None]:
    """In this block a compile is for `arch`, and gives its caller what `handle` returns. A direct call calls that.

    `on_unseen` hears the name of a function that is compiled to something other than a function that launches.
    """
    original = BaseDSL._func

    def intercept(dsl: Any, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        if trace.tracing():
            return original(dsl, body, *args, **kwargs)
        if kwargs.get("compile_to_precompiled_mlir"):
            return _announcing(original, on_unseen)(dsl, body, *args, **kwargs)
        theirs = dsl.compile_options
        settings = kwargs | {"compile_only": True, "no_cache": True, "no_jit_engine": True}

        def attempt(options: str) -> Binary:
            tvm_ffi = theirs.options[options_module.EnableTVMFFI].value or "--enable-tvm-ffi" in options
            with compiler.compiling(arch, tvm_ffi=tvm_ffi) as directory:
                dsl.compile_options = _merged(theirs, options, arch, directory)
                function = original(dsl, body, *args, **settings)
                if wanted := theirs.options[options_module.DumpDir].value:
                    shutil.copytree(directory, wanted, dirs_exist_ok=True)
                return function, *(compiler.dumped(directory) or ("", b""))

        signature = Signature(body, args, kwargs)
        try:
            result = handle(attempt, signature)
        finally:
            dsl.compile_options = options_module.CompileOptions()
        return result if kwargs.get("compile_only") else result(**signature.examples)

    with ExitStack() as stack:
        stack.enter_context(patch.object(BaseDSL, "_func", intercept))
        if hasattr(CuTeDSL, "_device_func"):
            stack.enter_context(
                patch.object(CuTeDSL, "_device_func", _announcing(CuTeDSL._device_func, on_unseen))
            )
        stack.enter_context(remembering_source_lines())
        yield


def _announcing(compile: Callable[..., Any], on_unseen: Callable[[str], None]) -> Callable[..., Any]:
    def announce(dsl: Any, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_unseen(body.__name__)
        return compile(dsl, body, *args, **kwargs)

    return announce


def _merged(theirs: Any, text: str, arch: str, directory: str) -> Any:
    """A caller's `CompileOptions`, with the options in `text` over them, and what we need to read the result."""
    merged, plain = copy.deepcopy(theirs), options_module.CompileOptions()
    ours = options_module._parse_compile_options_from_str(text) if text.strip() else plain
    for kind, option in ours.options.items():
        if option.value != plain.options[kind].value:
            if kind.__name__ in _JOINED and (before := merged.options[kind].value) not in option.value:
                option.value = f"{before} {option.value}"
            merged.options[kind] = option
    for name, value in vars(ours).items():
        if name != "options" and value != vars(plain).get(name):
            setattr(merged, name, value)
    named = merged.gpu_arch and canonical(merged.gpu_arch)
    if not (
        named and named.rstrip("af") == arch.rstrip("af")
    ):  # sm_100f is the caller's choice for an sm_100a card
        merged.options[options_module.GPUArch].value = arch
    merged.options[options_module.DumpDir].value = directory
    merged.options[options_module.KeepPTX].value = merged.options[options_module.KeepCUBIN].value = True
    return merged


@contextmanager
def remembering_source_lines() -> Iterator[None]:
    """With remarks on, CuTeDSL looks up the source of every operation anew, which takes longer than the compile."""
    owners = [(inspect, "getframeinfo"), (mlir.op_helpers(), "_fast_frameinfo")]
    with ExitStack() as stack:
        for owner, name in owners:
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, _once_a_place(getattr(owner, name))))
        yield


def _once_a_place(look_up: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[tuple[int, int], tuple[Any, Any]] = {}

    def remembering(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not inspect.isframe(frame):
            return look_up(frame, *args, **kwargs)
        # Hashing a code object is slow. Holding it keeps its id its own.
        if (place := (id(frame.f_code), frame.f_lasti)) not in known:
            known[place] = look_up(frame), frame.f_code
        return known[place][0]

    return remembering
