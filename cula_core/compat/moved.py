"""CuTeDSL's public names that no one spelling gives on every build. Importing this imports no CuTeDSL."""

from importlib import import_module
from typing import Any

from cula_core.dsl.build import identify
from cula_core.errors import BuildError


def _moved(old: str, new: str, names: str) -> dict[str, tuple[str, ...]]:
    return {name: (f"{new}.{name}", f"{old}.{name}") for name in names.split()}


# Each name's spellings, newest first. A build that deprecates one has the one before it, so none of ours warns.
MOVED = {
    **_moved("cutlass.cute", "cutlass", "AddressSpace"),
    **_moved("cutlass.base_dsl.arch", "cutlass", "Arch"),
    **_moved("cutlass.cute.nvgpu.cpasync", "cutlass.cute.nvgpu", "LoadCacheMode"),
    **_moved("cutlass.utils.smem_allocator", "cutlass.cutlass_dsl", "SMEM_CAPACITY_MAP"),
    **_moved("cutlass.utils", "cutlass.block", "block_copy"),
    **_moved("cutlass.utils", "cutlass.tensor_utils", "LayoutEnum TensorMapManager TensorMapUpdateMode"),
    **_moved("cutlass.utils", "cutlass.cute.viz", "print_latex print_latex_tv"),
    **_moved(
        "cutlass.utils",
        "cutlass.memory",
        "SmemAllocator SmemPartition TmemAllocator TmemBufferPool compute_tmem_cols_from_layout "
        "get_kernel_smem_size get_num_tmem_alloc_cols get_smem_capacity_in_bytes",
    ),
    **_moved(
        "cutlass.utils.print_latex",
        "cutlass.cute.viz",
        "Band tikz_color_bwx8 tikz_color_rainbow tikz_color_tv tikz_color_white tikz_escape",
    ),
    **_moved(
        "cutlass.cute.testing",
        "cutlass.testing",
        "CantImplementError CuptiProfiler JitArguments TensorInitConfig add_tensor_init_args benchmark "
        "get_workspace_count sample_pytest should_use_normal_init tensor_init_config_from_args tune "
        "validate_tensor_init_args",
    ),
    # 4.4 has two enums, and each kind of MMA takes only its own.
    "Tcgen05OperandMajorMode": (
        "cutlass.cute.nvgpu.OperandMajorMode",
        "cutlass.cute.nvgpu.tcgen05.OperandMajorMode",
    ),
    "WarpgroupOperandMajorMode": (
        "cutlass.cute.nvgpu.OperandMajorMode",
        "cutlass.cute.nvgpu.warpgroup.OperandMajorMode",
    ),
}

# The functions of `retired.py`, and the deprecated one that each stands in for.
RETIRED = {
    path.rpartition(".")[2]: path
    for path in (
        "cutlass.cute.arch.atomic_max_float32",
        "cutlass.cute.arch.exp",
        "cutlass.cute.arch.exp2",
        "cutlass.cute.arch.exp_packed_f32x2",
        "cutlass.cute.nvgpu.cpasync.group_bulk_copy_modes",
        "cutlass.utils.blackwell_helpers.make_blockscaled_trivial_tiled_mma",
        "cutlass.utils.blackwell_helpers.make_trivial_tiled_mma",
        "cutlass.utils.distributed.atomicAdd",
    )
}


class MissingNameError(BuildError, AttributeError):
    """The build has no spelling of a name. It is an AttributeError, so that `hasattr` can ask."""


def resolve(name: str) -> Any:
    """CuTeDSL's own object, under the newest spelling that the build has."""
    build = identify()
    for path in MOVED[name]:
        module, _, attribute = path.rpartition(".")
        try:
            return getattr(import_module(module), attribute)
        except AttributeError:
            continue
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    raise MissingNameError(
        f"compat.{name}: CuTeDSL {build} has neither {' nor '.join(MOVED[name])}. "
        "`cula lint --build installed` says which builds have it."
    )
