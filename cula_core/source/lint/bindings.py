"""Which op replaces a function of MLIR's generated bindings. tests/source/lint holds this table to the real builds."""

_SPECIAL_REGISTERS = """
    laneid warpid nwarpid smid nsmid cluster_ctarank cluster_nctarank lanemask_eq lanemask_lt lanemask_le lanemask_gt
    lanemask_ge clock clock64 globaltimer globaltimer_lo dynamic_smem_size total_smem_size
"""
# These have the same name in the NVVM dialect and in `ops`.
_SAME_NAME = """
    barrier_arrive cp_async_bulk_commit_group cp_async_bulk_wait_group cp_async_commit_group
    cp_async_mbarrier_arrive cp_async_wait_group elect_sync ex2 fence_mbarrier_init fence_proxy fmax fmin
    griddepcontrol ldmatrix mapa mbarrier_arrive mbarrier_expect_tx mbarrier_init mma_sync movmatrix nanosleep
    prefetch prmt red rsqrt stmatrix tcgen05_alloc tcgen05_commit tcgen05_cp tcgen05_dealloc tcgen05_fence
    tcgen05_ld tcgen05_mma tcgen05_mma_block_scale tcgen05_mma_ws tcgen05_st tcgen05_wait tensormap_replace
    bar_warp_sync clusterlaunchcontrol_try_cancel cos cp_async_bulk_prefetch fabs fma match_sync mbarrier_test_wait
    multimem_ld_reduce multimem_red multimem_st sin
"""
# A binding that is listed twice stands for either op, according to its arguments.
_OTHER_NAMES = {
    "add": "addf",
    "atom": "atomicrmw",
    "barrier_arrive": "barrier_cta_arrive",
    "barrier_cluster_arrive": "cluster_arrive cluster_arrive_relaxed",
    "barrier_cluster_wait": "cluster_wait",
    "barrier_sync": "barrier barrier0 barrier_cta_sync",
    "cp_async": "cp_async_shared_global",
    "cp_async_bulk": """cp_async_bulk_global_shared_cta cp_async_bulk_shared_cluster_global
        cp_async_bulk_shared_cluster_shared_cta""",
    "cp_async_mbarrier_arrive": "cp_async_mbarrier_arrive_shared",
    "cvt_tf32": "convert_float_to_tf32 cvt_float_to_tf32",
    "dp4a": "dot_accumulate_4way",
    "exit_thread": "exit",
    "fence": """fence_acq_rel_cluster fence_acq_rel_cta fence_acq_rel_gpu fence_acq_rel_sys fence_sc_cluster
        fence_sc_cta fence_sc_gpu fence_sc_sys fence_sync_restrict memory_barrier""",
    "fence_tensormap": "fence_proxy_acquire fence_proxy_release",
    "griddepcontrol": "griddepcontrol_launch_dependents griddepcontrol_wait",
    "ld_global": "load_ext",
    "ld_shared": "load_ext",
    "lg2": "log2",
    "mapa": "mapa_shared_cluster",
    "mbarrier_arrive": """mbarrier_arrive_expect_tx mbarrier_arrive_expect_tx_shared mbarrier_arrive_shared
        mbarrier_txn""",
    "mbarrier_expect_tx": "mbarrier_txn",
    "mbarrier_init": "mbarrier_init_shared",
    "mbarrier_try_wait": """mbarrier_try_wait_parity mbarrier_try_wait_parity_shared
        mbarrier_try_wait_parity_timelimit mbarrier_wait_parity""",
    "mma_sync_block_scale": "mma_block_scale",
    "pack": """convert_f32x2_to_bf16x2 convert_f32x2_to_f16x2 convert_f32x2_to_f4x2 convert_f32x2_to_f8x2
        cvt_packfloat_f32""",
    "packed_add": "add_packed_f32x2",
    "packed_cvt": """convert_bf16x2_to_f4x2 convert_bf16x2_to_f6x2 convert_bf16x2_to_f8x2 convert_f16x2_to_f4x2
        convert_f16x2_to_f6x2 convert_f16x2_to_f8x2 convert_f32x2_to_f6x2 convert_f6x2_to_f16x2
        convert_f8x2_to_bf16x2""",
    "packed_fma": "fma_packed_f32x2",
    "packed_mul": "mul_packed_f32x2",
    "packed_sub": "sub_packed_f32x2",
    "prefetch": "prefetch_tensormap",
    "rcp": "rcp_approx_ftz_f",
    "redux": "redux_sync",
    "setmaxnreg": "setmaxregister",
    "shfl": "shfl_sync",
    "special_register": " ".join(f"read_ptx_sreg_{name}" for name in _SPECIAL_REGISTERS.split()),
    "st_async": "store_async",
    "st_global": "store_ext",
    "st_shared": "store_ext",
    "sub": "subf",
    "tcgen05_commit": "tcgen05_commit_arrive",
    "tcgen05_matrix_descriptor": "tcgen05_mma_smem_desc",
    "tcgen05_relinquish": "tcgen05_relinquish_alloc_permit",
    "tma_load": "cp_async_bulk_tensor_shared_cluster_global cp_async_bulk_tensor_shared_cta_global",
    "tma_prefetch": "cp_async_bulk_tensor_prefetch",
    "tma_store": "cp_async_bulk_tensor_global_shared_cta cp_async_bulk_tensor_reduce",
    "unpack": "convert_f4x2_to_f16x2 convert_f8x2_to_bf16x2 convert_f8x2_to_f16x2",
    "vote": "vote_ballot_sync vote_sync",
}


def _table() -> dict[str, tuple[str, ...]]:
    table: dict[str, tuple[str, ...]] = {f"nvvm.{name}": (name,) for name in _SAME_NAME.split()}
    for op, names in _OTHER_NAMES.items():
        for name in names.split():
            table[f"nvvm.{name}"] = (*table.get(f"nvvm.{name}", ()), op)
    return table | {f"{dialect}.bitcast": ("bitcast",) for dialect in ("arith", "llvm", "vector")}


BINDINGS = _table()

# The bindings that take PTX as text, with the position and the keyword of that argument.
INLINE_ASM = {
    "llvm.inline_asm": (2, "asm_string"),
    "llvm.InlineAsmOp": (2, "asm_string"),
    "nvvm.inline_ptx": (None, "ptx_code"),
    "nvvm.InlinePtxOp": (None, "ptx_code"),
}

_BY_LETTERS = {name.replace("_", ""): ops for name, ops in BINDINGS.items()}


def ops_of(binding: str) -> tuple[str, ...]:
    """The ops for a function such as `nvvm.tcgen05_ld`, or for the class named like it, `nvvm.Tcgen05LdOp`."""
    if binding.endswith("Op"):
        return _BY_LETTERS.get(binding.removesuffix("Op").replace("_", "").lower(), ())
    return BINDINGS.get(binding, ())
