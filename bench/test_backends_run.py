"""GPU time under each backend, by op and by kernel."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

import cula_core
from bench.device_clock import CLOCK
from bench.serving import GATE, SIZE, pools, shuffled, tokens
from bench.test_decode import VARIANT
from cula_core import ops
from cula_core.dispatch.scope import current_registry
from cula_core.dsl.target import arch_of
from cula_core.errors import UnsupportedError
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.runtime.launch import compiled

pytestmark = pytest.mark.gpu

BACKENDS = list(current_registry().backends)
ARCH = arch_of(*torch.cuda.get_device_capability())
STEPS = 10_000
LANES = torch.arange(32)
BF16_ONES = 0x3F803F80

# For each op: the types of the loop's registers, which start at the lane's index; one step; and where the
# first register ends. `ring[i]` is `(i + 1) % 32`.
CHAINS = {
    "ex2": ((Float32,), lambda x, ring: (ops.ex2(-x[0], ftz=True),), 0.6411857),
    "shfl": ((Int32,), lambda x, ring: (ops.shfl(x[0], 1, mode="bfly") + 1,), LANES + STEPS),
    "redux": ((Int32,), lambda x, ring: (ops.redux(x[0], op="max") + 1,), 31 + STEPS),
    "ld_global": ((Int32,), lambda x, ring: ops.ld_global(ring + x[0]), (LANES + STEPS) % 32),
    "mma_sync": (
        (Float32,) * 4,
        lambda x, ring: ops.mma_sync((BF16_ONES,) * 4, (BF16_ONES,) * 2, x, shape="m16n8k16", atype="bf16"),
        LANES + 16 * STEPS,
    ),
}


def compile_chain(op, backend):
    """One warp in a loop whose every step waits for the last, so the time is the op's latency."""
    dtypes, step, _ = CHAINS[op]

    @cute.kernel
    def chain(ring: cute.Tensor, out: cute.Tensor):
        lane = cute.arch.thread_idx()[0]
        x = tuple(dtype(lane) for dtype in dtypes)
        for _ in cutlass.range(STEPS, unroll=16):
            x = step(x, ring.iterator)
        out[lane] = Float32(x[0])

    @cute.jit
    def launch(ring: cute.Tensor, out: cute.Tensor, stream: CUstream):
        chain(ring, out).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)

    tensors = (make_fake_tensor(dtype, (32,), (1,), assumed_align=4) for dtype in (Int32, Float32))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return cula_core.compile(
        launch, *tensors, stream, arch=ARCH, backend=f"{op}={backend}", options="--enable-tvm-ffi"
    )


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", CHAINS)
def test_op(benchmark, op, backend):
    benchmark.group = f"GPU time: {STEPS} dependent calls of {op}"
    try:
        artifact = compile_chain(op, backend)
    except UnsupportedError as error:
        pytest.skip(str(error))
    assert {(each.op, each.backend) for each in artifact.decisions} == {(op, backend)}
    ring, out = ((LANES + 1) % 32).int().cuda(), torch.zeros(32).cuda()

    benchmark.pedantic(CLOCK.replayer([partial(artifact.function, ring, out)]), rounds=20, warmup_rounds=3)

    torch.testing.assert_close(out.cpu(), torch.zeros(32) + CHAINS[op][2])


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch", [1, 256])
def test_decode(benchmark, batch, backend):
    """No backend but `asm` has every op of the kernel, so each is preferred and the rest fall back."""
    benchmark.group = f"GPU time: kda_decode, batch {batch}"
    x, states, indices = tokens(batch), pools(batch), shuffled(batch)
    with cula_core.use(backend), cula_core.record() as decisions:
        description = compiled.__wrapped__(DecodeKernel, VARIANT)
        launch = cula_core.compile(*description, arch=ARCH, options="--enable-tvm-ffi").function
    accepted = [d for d in decisions if any(c.backend == backend and c.accepted for c in d.candidates)]
    if not accepted:
        pytest.skip(f"{backend} accepts none of the kernel's calls")
    assert [each for each in decisions if each.backend == backend] == accepted
    benchmark.extra_info.update(served=len(accepted), calls=len(decisions))
    token = [x[name] for name in ("q", "k", "v", "g", "beta")]
    rest = (x["A_log"], x["dt_bias"], torch.empty_like(x["v"]), SIZE**-0.5, GATE["lower_bound"], None)
    calls = [partial(launch, *token, pool, indices, *rest) for pool in states]

    benchmark.pedantic(CLOCK.replayer(calls), rounds=20, warmup_rounds=3)
