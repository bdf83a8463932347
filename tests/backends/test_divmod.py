"""CuTeDSL 4.9 has two meanings for `%` and `//`. What we emit is the same under both, so its values are too."""

from importlib import import_module

import cutlass
import pytest
from cutlass import cute

import cula_core
from cula_core import compat, ops
from cula_core.dispatch import resolver
from cula_core.dispatch.scope import current_regime
from cula_core.dsl.build import current_build
from cula_core.dsl.rehearsal import rehearsing
from cula_core.plugin import Backend, registered, targets
from tests.support import build, kernel_around

pytestmark = pytest.mark.skipif(current_build().before("4.9"), reason="older builds have one meaning")

SETTINGS = ("--divmod-semantics=legacy", "--divmod-semantics=python")


def traced(op, request, arch):
    """The operations that each backend emits for `request`, in the compile in progress."""
    regime, found = current_regime(), {}
    for name, route in regime.registry.routes(op).items():
        with cula_core.use(f"{op.name}={name}"):
            resolution = resolver.resolve(request, arch, current_regime(), emitting=True)
        if resolution.route:
            form = resolution.call.form
            dtypes = [slot.dtype for slot in form.operands.values() for _ in range(slot.count or 1)]
            with rehearsing(dtypes, False) as rehearsal:
                route.emit(resolution.call, form.deal(rehearsal.arguments))
                found[name, str(request)] = rehearsal.operations()
    return found


def routes_under(options, chosen):
    """What each route emits for each sample of the `chosen` ops, on the first target that has the sample."""
    found, pending = {}, [(op, op.request(sample)) for op in chosen for sample in op.samples]
    for arch in targets.TESTED:
        here = [(op, request) for op, request in pending if arch in op.form(request).targets]
        pending = [each for each in pending if each not in here]

        def body(*_, here=here, arch=arch):
            for op, request in here:
                found.update(traced(op, request, arch))

        build(body, arch, options=options)
    return found


def differing(chosen):
    legacy, python = (routes_under(options, chosen) for options in SETTINGS)
    assert legacy.keys() == python.keys()
    return {backend for backend, _ in legacy}, [key for key in legacy if legacy[key] != python[key]]


def test_every_route_emits_the_same(emulator):
    backends, different = differing(ops.CATALOGUE)
    assert backends >= {"cute", "primitives", "asm", "emulate"}
    assert different == []


def test_a_route_with_a_signed_remainder_is_noticed():
    careless = Backend("careless", priority=1, api=1)
    careless.implements("ex2")(lambda x: cutlass.Float32(cutlass.Int32(x) % 3))
    with registered(careless):
        assert {backend for backend, _ in differing([ops.ex2])[1]} == {"careless"}


def code_under(options, *target, arch):
    return [kernel.code for kernel in cula_core.compile(*target, arch=arch, options=options).kernels]


def test_compat_and_the_descriptor_builders_compile_to_the_same():
    def body(pointer, word):
        out = cute.make_tensor(cute.recast_ptr(pointer, dtype=cutlass.Int64), 2)
        out[0] = cutlass.Int64(compat.trunc_div(word, cutlass.Int32(-7)))
        out[1] = ops.wgmma_matrix_descriptor(word, leading_byte_offset=16, stride_byte_offset=128)

    legacy, python = (code_under(options, *kernel_around(body), arch="sm_90a") for options in SETTINGS)
    assert legacy == python


@pytest.mark.parametrize(
    ("target", "arch"),
    [
        ("kda.decode:fused", "sm_90a"),
        ("kda.decode:commit", "sm_90a"),
        ("gdn.decode:recurrent", "sm_90a"),
        ("lightning.decode:verify", "sm_90a"),
        ("lightning.prefill:example", "sm_90a"),
        ("kda.backward.kernel:gradient_example", "sm_90a"),
        ("blackwell.tiles:masked_smem", "sm_100a"),
        ("blackwell.nvfp4:example", "sm_120a"),
    ],
)
def test_the_kernels_compile_to_the_same(target, arch):
    module, _, name = target.partition(":")
    example = getattr(import_module(f"cula_kernels.{module}"), name)
    legacy, python = (code_under(options, *example(), arch=arch) for options in SETTINGS)
    assert legacy == python
