"""The facts and compat's moved names against the CuTeDSL at hand. CI runs this on older builds too."""

import pkgutil
import re
import warnings

import cutlass
import pytest
from cutlass import Float16, Float32, Int32, cute
from cutlass.cute.nvgpu import cpasync, tcgen05
from cutlass.utils import blackwell_helpers, distributed

import cula_core
from cula_core import compat
from cula_core.compat import SmemAllocator
from cula_core.compat.moved import MOVED
from cula_core.errors import BuildError
from cula_core.source.drift.choice import chosen
from cula_core.source.drift.facts import shipped
from tests.support import build

BUILD = str(cula_core.current_build())
needs_facts = pytest.mark.skipif(BUILD not in shipped(), reason="this build's facts do not ship")


@needs_facts
def test_the_shipped_facts_are_what_the_build_has():
    """What is an alias of what may depend on the version of Python."""
    (read,), ours = chosen(("installed",)).named.values(), shipped()[BUILD]
    assert {*read.paths()} == {*ours.paths()}
    assert {*read.deprecated()} == {*ours.deprecated()}


@needs_facts
@pytest.mark.filterwarnings("ignore")
def test_a_name_of_any_build_is_missing_just_where_the_facts_say():
    modules = (
        "cutlass",
        "cutlass.cute",
        "cutlass.cute.arch",
        "cutlass.cute.core",
        "cutlass.utils",
        "cutlass.pipeline",
    )
    paths = {path for api in shipped().values() for path in api.paths() if path.rpartition(".")[0] in modules}
    paths -= {path for path in paths if any(path in api.namespaces for api in shipped().values())}
    assert len(paths) > 1000

    def exists(path):
        module, _, name = path.rpartition(".")
        return hasattr(pkgutil.resolve_name(module), name)

    assert {path for path in paths if exists(path) != bool(shipped()[BUILD].find(path))} == set()


@needs_facts
@pytest.mark.parametrize("name", MOVED)
def test_a_moved_name_is_cutedsls_own_object_and_gives_no_warning(name):
    path = next(filter(shipped()[BUILD].find, MOVED[name]), None)
    if path is None:
        assert not hasattr(compat, name)
        with pytest.raises(BuildError, match=f"CuTeDSL {re.escape(BUILD)} has neither"):
            getattr(compat, name)
    else:
        module, _, attribute = path.rpartition(".")
        assert getattr(compat, name) is getattr(pkgutil.resolve_name(f"{module}:"), attribute)


def test_moved_names_work_in_a_kernel_in_annotations_and_as_a_base():
    class Allocator(SmemAllocator):
        pass

    @cute.jit
    def body(pointer, word, space: cutlass.Constexpr[compat.AddressSpace] = compat.AddressSpace.smem):
        allocator: compat.SmemAllocator = Allocator()
        shared = allocator.allocate_tensor(Float32, cute.make_layout(128))
        if word > 0:
            same = cute.make_ptr(Float32, shared.iterator.toint(), compat.AddressSpace.smem, assumed_align=4)
            cute.make_tensor(same, cute.make_layout(128))[word] = compat.exp2(Float32(word))
        assert shared.iterator.memspace == space

    assert "st.shared" in build(body).ptx


def _tensor(pointer, shape=4):
    return cute.make_tensor(pointer, cute.make_layout(shape))


def _store(pointer, *values):
    for index, value in enumerate(values):
        _tensor(pointer)[index] = Float32(value)


def _grouped(group, pointer, word):
    source, target = group(_tensor(pointer, (2, 3)), _tensor(pointer + 8, (3, 2)))
    _store(pointer, source[word], target[word], cute.rank(source))


@pytest.mark.parametrize(
    ("module", "name", "use"),
    [
        (cute.arch, "exp2", lambda f, p, x: _store(p, f(x), f(0.3))),
        (cute.arch, "exp", lambda f, p, x: _store(p, f(Float32(x)), f(0.3))),
        (cute.arch, "exp_packed_f32x2", lambda f, p, x: _store(p, *f((Float32(x), Float32(x + 1))))),
        (cute.arch, "atomic_max_float32", lambda f, p, x: _store(p, f((p + 1).llvm_ptr, Float32(x)))),
        (cute.arch, "atomic_max_float32", lambda f, p, x: f(p.llvm_ptr, Float32(x), positive_only=False)),
        (distributed, "atomicAdd", lambda f, p, x: _store(p, f(cute.recast_ptr(p + 1, dtype=Int32), x))),
        (cpasync, "group_bulk_copy_modes", _grouped),
    ],
)
def test_a_stand_in_gives_the_instructions_of_the_deprecated_function(module, name, use):
    def instructions(function):
        listing = build(lambda pointer, word: use(function, pointer, word), "sm_100a").ptx
        lines = re.findall(r"^\s+([a-z][\w.:]+\s.*);", listing, re.MULTILINE)
        return sorted(" ".join(re.sub(r"%\w+|\[.*\]", "", line).split()) for line in lines)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old = instructions(getattr(module, name))
    assert old
    assert instructions(getattr(compat, name)) == old


def test_a_tiled_mma_takes_one_type_or_two():
    modes = (compat.Tcgen05OperandMajorMode.K, compat.Tcgen05OperandMajorMode.MN)
    rest, made = (*modes, Float32, tcgen05.CtaGroup.ONE, (128, 64)), []

    def body(pointer, word):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            made.append(blackwell_helpers.make_trivial_tiled_mma(Float16, *rest, tcgen05.OperandSource.TMEM))
        made.append(compat.make_trivial_tiled_mma(Float16, *rest, tcgen05.OperandSource.TMEM))
        made.append(
            compat.make_trivial_tiled_mma(Float16, Float16, *rest, a_source=tcgen05.OperandSource.TMEM)
        )
        names = ("a_leading_mode", "b_leading_mode", "acc_dtype", "cta_group", "mma_tiler_mn", "a_source")
        keywords = dict(zip(names, (*rest, tcgen05.OperandSource.TMEM), strict=True))
        made.append(compat.make_trivial_tiled_mma(ab_dtype=Float16, **keywords))
        made[:] = [str(each.op) for each in made]

    build(body, "sm_100a")
    assert len(made) == 4
    assert len(set(made)) == 1
