"""What a backend must satisfy by itself, checked when it loads."""

import inspect
import re
from traceback import format_exception_only
from typing import Any, get_args

from cula_core.dispatch.backend import API, Backend
from cula_core.errors import CulaError, PluginError
from cula_core.spec import Effect, Form, Op, targets

_NAME = re.compile(r"[a-z][a-z0-9_]*")

# The ops that cula-core had when plugin API 1 was fixed. A plugin may declare any other name, even one that a later
# cula-core has: the plugin's op then takes its place, so that programs written for the plugin keep working.
RESERVED = frozenset(
    """
    atom barrier_arrive barrier_cluster_arrive barrier_cluster_wait barrier_sync bitcast cp_async
    cp_async_bulk cp_async_bulk_commit_group cp_async_bulk_wait_group cp_async_commit_group
    cp_async_mbarrier_arrive cp_async_wait_group cp_reduce_async_bulk createpolicy cvt_tf32 elect_sync ex2
    fence fence_mbarrier_init fence_proxy fence_tensormap fmax fmin griddepcontrol ld_global ld_shared
    ldmatrix lg2 lop3 mapa mbarrier_arrive mbarrier_expect_tx mbarrier_init mbarrier_try_wait mma_sync
    mma_sync_block_scale movmatrix nanosleep pack packed_add packed_fma packed_max packed_min packed_mul
    packed_sub prefetch prmt rcp red redux reg_fence rsqrt setmaxnreg shfl special_register st_async st_global
    st_shared stmatrix tanh tcgen05_alloc tcgen05_commit tcgen05_cp tcgen05_dealloc tcgen05_fence tcgen05_ld
    tcgen05_mma tcgen05_mma_block_scale tcgen05_mma_ws tcgen05_relinquish tcgen05_st tcgen05_wait
    tensormap_replace tma_load tma_store unpack vote
    """.split()  # noqa: SIM905
)


def check(backend: Backend, entry_point: str) -> None:
    """Raise `PluginError` for the first way in which `backend` breaks the contract."""
    if backend.api != API:
        raise PluginError(f"it is written for plugin API {backend.api!r}, and cula-core has API {API}")
    if not (isinstance(backend.name, str) and _NAME.fullmatch(backend.name)):
        raise PluginError(f"its name {backend.name!r} is not lower-case letters, digits and underscores")
    if backend.name != entry_point:
        raise PluginError(f"it calls itself {backend.name!r}; give the entry point the same name")
    if type(backend.priority) is not int:
        raise PluginError(f"its priority {backend.priority!r} is not an integer")
    _check_callable(backend.refuse, "its predicate", "call")
    for each in backend.implementations:
        _check_callable(each.refuse, f"the predicate of its {each.op}", "call")
        _check_callable(each.because, f"the `because` of its {each.op}", "call")
        if each.priority is not None and type(each.priority) is not int:
            raise PluginError(f"the priority {each.priority!r} of its {each.op} is not an integer")
    if backend.general is not None:
        _check_callable(backend.general.refuse, "the predicate of its general function", "call")
        _check_callable(backend.general.function, "its general function", "call", "operands")
    for op in backend.declared:
        _check_op(op)


def describe(error: BaseException) -> str:
    """A plugin's exception in one line, even if its `__str__` raises."""
    return " ".join("".join(format_exception_only(type(error), error)).split())


def _check_callable(function: Any, what: str, *parameters: str) -> None:
    if function is None:
        return
    if not callable(function):
        raise PluginError(f"{what} is a {type(function).__name__}, not a function")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise PluginError(f"{what} must take ({', '.join(parameters)})") from None
    except ValueError:
        pass  # a built-in, which does not tell its signature


def _check_op(op: Op[...]) -> None:
    if not _NAME.fullmatch(op.name) or not op.samples:
        raise PluginError(f"its op {op.name} needs a lower-case name and at least one sample")
    for sample in op.samples:
        try:
            _check_form(op, op.form(op.request(sample)))
        except Exception as error:
            cause = str(error).rstrip(".") if isinstance(error, CulaError) else describe(error)
            raise PluginError(f"a sample of its op {op.name} fails: {cause}") from error


def _check_form(op: Op[...], form: Form) -> None:
    """Commands that list every op read each sample's form, so a malformed one would stop them."""
    if not isinstance(form, Form):
        raise PluginError(f"the spec returns a {type(form).__name__}, not a Form")
    if not (isinstance(form.targets, (set, frozenset)) and form.targets and form.targets <= targets.ALL):
        raise PluginError(f"its targets {form.targets!r} are not a set of names from targets.ALL")
    if form.effect not in get_args(Effect):
        raise PluginError(f"its effect {form.effect!r} is not one of {', '.join(get_args(Effect))}")
    if unmarked := [name for name in form.operands if name not in op.operands]:
        raise PluginError(f"`{unmarked[0]}` is not a parameter annotated with Operand or Registers")
    slots = {**form.operands, **({"result": form.result} if form.result else {})}
    try:
        form.render({name: [name] * (slot.count or 1) for name, slot in slots.items()})
    except KeyError as error:
        raise PluginError(f"its PTX names ${error.args[0]}, which the form does not have") from None
