"""What is found and what is written, for builds that are named outright so that a new release changes nothing."""

import ast
from textwrap import dedent

import pytest

from cula_core.source.drift import rule
from cula_core.source.drift.api import Api, Entry
from cula_core.source.drift.builds import Builds
from cula_core.source.drift.choice import chosen
from cula_core.source.drift.facts import shipped

HEAD = "import cutlass\nimport cutlass.cute as cute\n"
COMPAT = "from cula_core import compat\n"
OLD, NEW, BOTH = "4.4.2", "4.9.1", "4.4.2,4.9.1"


def found(source, builds=BOTH):
    findings = rule.find(HEAD + dedent(source), chosen((builds,)))
    return [(each.kind, each.name.removeprefix("cutlass.")) for each in findings]


def mended(source, builds=BOTH, borrowed=()):
    """The new source. A second run must change nothing, and find just what the first one left."""
    first = rule.mend(source, chosen((builds,)), borrowed)
    second = rule.mend(first.source, chosen((builds,)), borrowed)
    assert second.source == first.source
    assert [each.name for each in second.findings] == [
        each.name for each, why in first.findings.items() if why
    ]
    ast.parse(first.source)
    return first.source


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("cute.make_fragment(4, T)", [("missing", "cute.make_fragment")]),
        ("cute.AddressSpace.gmem", [("deprecated", "cute.AddressSpace")]),
        ("cutlass.memory.SmemAllocator()", [("missing", "memory.SmemAllocator")]),
        ("import cutlass.memory", [("missing", "memory")]),
        ("from cutlass.cute.core import ThrMma as M\nx: M", [("missing", "cute.core.ThrMma")] * 2),
        ("core = cute.core\ndef f():\n    c = core\n    return c.ThrMma", [("missing", "cute.core.ThrMma")]),
        ("def f(m: 'list[cute.core.ThrMma]'): ...", [("missing", "cute.core.ThrMma")]),
        ("from cutlass.utils import *\nSmemAllocator()", [("deprecated", "utils.SmemAllocator")]),
        ("space = cute.AddressSpace.gmem\nuse(space)", [("deprecated", "cute.AddressSpace")]),
        (
            "cute.nvgpu.tcgen05.Field.DISABLE_OUTPUT_LANE",
            [("missing", "cute.nvgpu.tcgen05.Field.DISABLE_OUTPUT_LANE")],
        ),
        ("cute.math.exp2(a=x)", [("arguments", "cute.math.exp2")]),
        ("cute.math.exp2(x, approx=True)", [("arguments", "cute.math.exp2")]),
        ("cute.make_layout()", [("arguments", "cute.make_layout")]),
        ("cutlass.pipeline.CooperativeGroup(a, 32, 32)", [("deprecated", "pipeline.CooperativeGroup")]),
        (COMPAT + "compat.SmemPartition", [("missing", "cula_core.compat.SmemPartition")]),
        ("cute.make_layout(*shape, **options), cute.Tensor.shape, cutlass.Float32.width, cute.__file__", []),
        ("cutlass.pipeline.CooperativeGroup(a, 32, alignment=None)", []),
        ("for i in cutlass.range_constexpr(4, unroll_full=True): pass", []),
        ("def f(cute):\n    cute.make_fragment()", []),
        ("x: Literal['cute.core.ThrMma'] = 'cute.core.ThrMma'  # cute.core.ThrMma", []),
        ("cute.core.ThrMma = cute.ThrMma\nx: cute.core.ThrMma", []),
        ("from cutlass._mlir.dialects import nvvm\nnvvm.gone(), cutlass.cutlass_dsl.T.gone", []),
    ],
)
def test_what_is_found(source, expected):
    assert found(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    USE\nexcept AttributeError:\n    USE",
        "try:\n    from cutlass.memory import SmemAllocator\nexcept ImportError:\n"
        "    from cutlass.utils import SmemAllocator\nSmemAllocator()",
        "with contextlib.suppress(AttributeError):\n    USE",
        "if hasattr(cute, 'make_rmem_tensor'):\n    pass\nelse:\n    USE",
        "x = USE if hasattr(cute, 'make_fragment') else None",
        "x = getattr(cute, 'make_rmem_tensor', None) or USE",
        "getattr(cute, 'make_fragment')",
        "new = getattr(cute, 'make_rmem_tensor', None)\nif new is None:\n    USE",
        "if Version(cutlass.__version__) < Version('4.6'):\n    def f():\n        USE",
        "OLD = version('nvidia-cutlass-dsl') < '4.6'\ndef f():\n    if cutlass.const_expr(OLD):\n        USE",
        "def is_old():\n    return cutlass.CUDA_VERSION.major < 13\nif is_old():\n    USE",
        "from .versions import CUTLASS_VERSION\nif CUTLASS_VERSION < (4, 6):\n    USE",
        "try:\n    import cutlass.memory\n    NEW = True\nexcept ImportError:\n    NEW = False\nif not NEW:\n    USE",
        "def f():\n    if hasattr(cute, 'make_rmem_tensor'):\n        return 1\n    USE",
        "assert hasattr(cute, 'make_fragment')\nUSE",
        "class A:\n    def f(self):\n        self.old = not cutlass.target_version(min_version='13.1')\n"
        "    def g(self):\n        if self.old:\n            USE",
    ],
)
def test_guarded_code_is_no_finding(source):
    assert found(source.replace("USE", "cute.make_fragment(4, T)")) == []


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    USE\nfinally:\n    pass",
        "try:\n    USE\nexcept KeyError:\n    pass",
        "if hasattr(self, 'make_fragment'):\n    USE",
        "if torch.__version__ > '2':\n    USE",
        "if cutlass.__version__ < '4.4':\n    raise ImportError\nUSE",
        "try:\n    import cutlass.utils\n    HAS = True\nexcept ImportError:\n    HAS = False\nif HAS:\n    USE",
        "if hasattr(cute, 'x'):\n    pass\nUSE",
        "getattr(cute, 'make_rmem_tensor', USE)",
    ],
)
def test_other_tests_guard_nothing(source):
    assert found(source.replace("USE", "cute.make_fragment(4, T)")) == [("missing", "cute.make_fragment")]


MMA = "cutlass.utils.sm100.make_trivial_tiled_mma"


@pytest.mark.parametrize(
    ("builds", "before", "after"),
    [
        (BOTH, "cute.make_fragment(4, T)", "cute.make_rmem_tensor(4, T)"),
        (NEW, "cute.make_fragment(4, T)", "cute.make_rmem_tensor(4, T)"),
        (BOTH, "def f(m: 'tuple[cute.core.ThrMma, int]'): ...", "def f(m: 'tuple[cute.ThrMma, int]'): ..."),
        (BOTH, "cute.arch.warpgroup_reg_alloc(240)", "cute.arch.setmaxregister_increase(240)"),
        (NEW, "é = cute.AddressSpace.gmem", "é = cutlass.AddressSpace.gmem"),
        (BOTH, "cute.AddressSpace.gmem", COMPAT + "compat.AddressSpace.gmem"),
        (NEW, "cutlass.utils.SmemAllocator()", "cutlass.memory.SmemAllocator()"),
        (OLD, "cutlass.memory.SmemAllocator()", "cutlass.utils.SmemAllocator()"),
        (BOTH, "class A(cutlass.utils.SmemAllocator): ...", COMPAT + "class A(compat.SmemAllocator): ..."),
        (NEW, "cute.nvgpu.warpgroup.OperandMajorMode.K", "cute.nvgpu.OperandMajorMode.K"),
        (BOTH, "cute.nvgpu.warpgroup.OperandMajorMode.K", COMPAT + "compat.WarpgroupOperandMajorMode.K"),
        (NEW, "cute.arch.exp2(x)", COMPAT + "compat.exp2(x)"),
        (
            BOTH,
            "cute.arch.fence_proxy(cute.arch.ProxyKind.async_shared, space=cute.arch.SharedSpace.shared_cta)",
            'cute.arch.fence_proxy("async.shared", space="cta")',
        ),
        (BOTH, "cute.math.exp2(a=x, fastmath=True)", "cute.math.exp2(x, fastmath=True)"),
        (NEW, "cute.math.exp2(fastmath=True, a=x)", "cute.math.exp2(fastmath=True, x=x)"),
        (
            BOTH,
            "cutlass.pipeline.CooperativeGroup(a, 32, alignment=32 * len(self.warps))",
            "cutlass.pipeline.CooperativeGroup(a, 32)",
        ),
        (
            BOTH,
            "cutlass.utils.TmemAllocator(p, b, is_two_cta=True)",
            COMPAT + "compat.TmemAllocator(p, barrier_for_retrieve=b, is_two_cta=True)",
        ),
        (NEW, f"{MMA}(self.t, x, y, acc, g, mn)", f"{MMA}(self.t, self.t, x, y, acc, g, mn)"),
        (
            NEW,
            f"{MMA}(\n    t,\n    a_major, b_major, acc, g, mn, source)",
            f"{MMA}(\n    t,\n    t,\n    a_major, b_major, acc, g, mn, source)",
        ),
        (
            NEW,
            f"{MMA}(next(t), x, y, acc, g, mn)",
            COMPAT + "compat.make_trivial_tiled_mma(next(t), x, y, acc, g, mn)",
        ),
        (BOTH, f"{MMA}(t, x, y, acc, g, mn)", COMPAT + "compat.make_trivial_tiled_mma(t, x, y, acc, g, mn)"),
        (
            BOTH,
            f"{MMA}(a, b, x, y, acc, g, mn)",
            COMPAT + "compat.make_trivial_tiled_mma(a, b, x, y, acc, g, mn)",
        ),
    ],
)
def test_what_is_written(builds, before, after):
    assert mended(f"{HEAD}{before}\ncute.jit\n", builds) == f"{HEAD}{after}\ncute.jit\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from cutlass.utils import LayoutEnum\n", "from cula_core.compat import LayoutEnum\n"),
        (
            "from cutlass.cute import make_fragment\n",
            "from cutlass.cute import make_rmem_tensor as make_fragment\n",
        ),
        (
            "from cutlass.cute.nvgpu.tcgen05 import (\r\n    OperandMajorMode as M,  # noqa: F401\r\n"
            "    Field,\r\n)\r\n",
            "from cula_core.compat import Tcgen05OperandMajorMode as M  # noqa: F401\r\n"
            "from cutlass.cute.nvgpu.tcgen05 import (\r\n    Field,\r\n)\r\n",
        ),
        (
            "def f():\n    from cutlass.cute import AddressSpace, make_fragment\n    return AddressSpace.gmem\n",
            "def f():\n    from cula_core.compat import AddressSpace\n"
            "    from cutlass.cute import make_rmem_tensor as make_fragment\n    return AddressSpace.gmem\n",
        ),
        (
            "if x: from cutlass.utils import LayoutEnum, sm90\n",
            "if x: from cula_core.compat import LayoutEnum; from cutlass.utils import sm90\n",
        ),
        ("import cutlass.memory as m\nm.SmemAllocator()\n", COMPAT + "compat.SmemAllocator()\n"),
        (
            "import cutlass.memory\ncutlass.memory.SmemAllocator()\n",
            f"import cutlass\n{COMPAT}compat.SmemAllocator()\n",
        ),
        (
            "from cutlass.cute.arch import ProxyKind, fence_proxy\nfence_proxy(ProxyKind.alias)\n",
            'from cutlass.cute.arch import fence_proxy\nfence_proxy("alias")\n',
        ),
        (
            "from cutlass import cute\nfrom . import compat\ncute.AddressSpace\n",
            "from . import compat\nfrom cula_core import compat as cula_compat\ncula_compat.AddressSpace\n",
        ),
        (
            "try:\n    import cutlass.cute as cute\nexcept ImportError:\n    cute = None\n"
            "def f():\n    cute.AddressSpace\n",
            f"try:\n    import cutlass.cute as cute\n    {COMPAT}except ImportError:\n    cute = None\n"
            "def f():\n    compat.AddressSpace\n",
        ),
    ],
)
def test_imports(before, after):
    assert mended(before) == after


def test_an_import_that_another_file_takes_stays():
    source = "import cutlass.utils as utils\nutils.SmemAllocator()\n"
    assert (
        mended(source, borrowed={"utils"})
        == f"import cutlass.utils as utils\n{COMPAT}compat.SmemAllocator()\n"
    )


@pytest.mark.parametrize(
    ("builds", "source", "reason"),
    [
        (BOTH, "cute.arch.mapa(p)", "nothing replaces it"),
        (NEW, "cute.nvgpu.tcgen05.MmaFP8Op", "nothing replaces it"),  # its successor takes other arguments
        (OLD, "cute.nvgpu.OperandMajorMode.K", "nothing replaces it"),  # 4.4 has one for each kind of MMA
        (NEW, "kind = cute.arch.ProxyKind.alias", "nothing replaces it"),
        (NEW, "own(cute.arch.ProxyKind.alias)", "nothing replaces it"),
        (BOTH, "cute.math.exp2(x, approx=True)", "no way to pass"),
        (BOTH, "cute.math.exp2(fastmath=True, a=x)", "no way to pass"),
        (BOTH, "cutlass.pipeline.CooperativeGroup(a, 32, next(sizes))", "no way to pass"),
        (NEW, "cutlass.pipeline.PipelineOrder.create((a), b, c, d, e)", "brackets"),
        (BOTH, "cute = wrap(cute)\ncute.make_fragment(4, T)", "more than one way"),
        (BOTH, "from cutlass.utils import *\nSmemAllocator()", "import *"),
    ],
)
def test_what_is_left(builds, source, reason):
    result = rule.mend(HEAD + source, chosen((builds,)))
    assert result.source == HEAD + source
    ((_, why),) = result.findings.items()
    assert reason in why


def test_a_name_with_no_replacement_is_listed_with_the_builds_that_have_it():
    (finding,) = rule.find(HEAD + "cute.arch.cp_async_shared_global", chosen((BOTH,)))
    assert [note for _, note in finding.advice.notes] == [
        "not in 4.4.2, 4.9.1",
        "it is in 4.7.0, 4.7.1, 4.7.1[cu13]",
    ]


@pytest.mark.parametrize(
    ("parameters", "new"), [("x,*,loc=", "cutlass.cute.fresh"), ("x,mode=,*,loc=", None)]
)
def test_a_future_warning_is_followed_only_if_the_arguments_agree(parameters, new):
    names = shipped()[NEW].namespaces
    stale = Entry("function", "x,*,loc=", "`stale` is deprecated, use `fresh` instead")
    future = names | {
        "cutlass.cute": names["cutlass.cute"] | {"stale": stale, "fresh": Entry("function", parameters)}
    }
    assert Builds(["4.99"], shipped() | {"4.99": Api(future)}).replacement("cutlass.cute.stale") == new
