import pytest

from cula_core.lint.source import ALWAYS_PARSED, find

NVVM = "from cutlass._mlir.dialects import llvm, nvvm\n"
INLINE = "cula_core.inline_ptx"

# The source, then the kind and the name of the finding on its last line.
WAYS = [
    ("import cutlass._mlir", "import", "_mlir"),
    ("import os, cutlass._mlir.ir as x", "import", "_mlir.ir"),
    ("from cutlass import _mlir", "import", "_mlir"),
    ("from cutlass import (\n    Int32,\n    _mlir_helpers as h)", "import", "_mlir_helpers"),
    ("from cutlass._mlir.dialects.nvvm import *", "import", "_mlir.dialects.nvvm.*"),
    ("from cutlass.base_dsl._mlir_helpers import arith", "import", "base_dsl._mlir_helpers.arith"),
    ("def f():\n    try: pass\n    except E:\n        import cutlass._mlir", "import", "_mlir"),
    ("import cutlass\nx = cutlass._mlir.ir.Type.parse('i32')", "attribute", "_mlir.ir.Type.parse"),
    ("import cutlass as c\ndef f(x: c._mlir.ir.Value): pass", "attribute", "_mlir.ir.Value"),
    ("import cutlass.cute\nc, d = cutlass, 1\nd = [c._mlir for _ in 'ab']", "attribute", "_mlir"),
    ("def f():\n    global c\n    import cutlass as c\ndef g(): return c._mlir", "attribute", "_mlir"),
    ("import importlib\nimportlib.import_module('cutlass._mlir.ir')", "dynamic", "_mlir.ir"),
    ("from importlib import import_module as load\nload(name='cutlass._mlir')", "dynamic", "_mlir"),
    ("import importlib\nimportlib.import_module('._mlir', package='cutlass')", "dynamic", "_mlir"),
    ("import importlib\nimportlib.import_module('.._mlir', 'cutlass.cute')", "dynamic", "_mlir"),
    ("import importlib as i\nP = 'cutlass._mlir'\ni.import_module(f'{P}.{x}')", "dynamic", "_mlir.?"),
    ("import importlib\nimportlib.import_module('cutlass')._mlir", "attribute", "_mlir"),
    ("import importlib.util\nimportlib.util.find_spec('cutlass._mlir')", "dynamic", "_mlir"),
    ("__import__('cutlass._mlir.ir')", "dynamic", "_mlir.ir"),
    ("__import__('cutlass', fromlist=['_mlir'])", "dynamic", "_mlir"),
    ("import sys\nsys.modules['cutlass._mlir']", "dynamic", "_mlir"),
    ("import cutlass\ngetattr(cutlass, '_mlir', None)", "dynamic", "_mlir"),
    ("import cutlass\nvars(cutlass)['_mlir']", "dynamic", "_mlir"),
    ("from cutlass.cutlass_dsl import (dsl_user_op,  # (a)\n    T)", "re-export", "_mlir.extras.types"),
    ("from cutlass.cute.arch \\\n    import llvm", "re-export", "_mlir.dialects.llvm"),
    ("from cutlass.cutlass_dsl import cute", "re-export", "_mlir.dialects.cute"),
    ("import cutlass.cutlass_dsl as d\nd.cute", "re-export", "_mlir.dialects.cute"),
    ("from cutlass import cute\nx = cute.arch.math", "re-export", "_mlir.dialects.math"),
    ("from cutlass.cutlass_dsl import *\nT.i32()", "re-export", "_mlir.extras.types.i32"),
    ("from cutlass import cute\ncute.arch.nvvm.barrier()", "call", "_mlir.dialects.nvvm.barrier"),
    (
        "from cutlass.experimental import primitives as p\np.dialect.exit()",
        "call",
        "_mlir.dialects.nvvm.exit",
    ),
    ("from cutlass._mlir.dialects import vector as v\nv.splat(a, b)", "call", "_mlir.dialects.vector.splat"),
]


@pytest.mark.parametrize("padding", [0, ALWAYS_PARSED])
@pytest.mark.parametrize(("source", "kind", "name"), WAYS)
def test_each_way_in_is_found_once(source, kind, name, padding):
    found = [(each.line, each.kind, each.name) for each in find(f"{source}\n#{'-' * padding}\n")]
    last = source.count("\n") + 1
    assert [each for each in found if each[0] == last] == [(last, kind, f"cutlass.{name}")]


@pytest.mark.parametrize(
    "source",
    [
        "import cutlass\n# import cutlass._mlir\n'''from cutlass._mlir import ir'''\nprint('cutlass._mlir')",
        "import cutlass, jax._mlir, cutlass_mlir\nfrom . import _mlir\nfrom .cutlass import _mlir_helpers",
        "import cutlass\nself._mlir = x.nvvm.barrier()\ncutlass.Int32.mlir_type\ncutlass._mlir_like",
        "import cutlass\ndef f(cutlass): return cutlass._mlir\nlambda cutlass: cutlass._mlir",
        "import cutlass\n[cutlass._mlir for cutlass in x]\ndef f():\n    for cutlass in x: cutlass._mlir",
        "def f(): import cutlass as c\ndef g(): c._mlir\nclass A:\n    import cutlass as d\n    def m(s): d._mlir",
        "import cutlass.cute as cute, math\ncute.math.exp2(x.T)\ncute.arch.inline_ptx('exit;')",
        "from cutlass.base_dsl import vector\nfrom cutlass.base_dsl.runtime import cuda",
        "import cutlass\na = b.ir\nb = a.ir\npattern = '\\d'",
    ],
)
def test_lookalikes_are_left_alone(source):
    assert find(source) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("nvvm.tcgen05_ld(a)", ["ops.tcgen05_ld"]),
        ("nvvm.Tcgen05LdOp(a)", ["ops.tcgen05_ld"]),
        ("wait = nvvm.tcgen05_wait\nwait(a)", ["ops.tcgen05_wait"]),
        ("getattr(nvvm, 'shfl_sync')(a)", ["ops.shfl"]),
        ("partial(nvvm.store_ext, a)", ["ops.st_global", "ops.st_shared"]),
        ("try: from cutlass._mlir.dialects import nvvm as n\nexcept E: n = None\nn.fmax(a)", ["ops.fmax"]),
        ("from cutlass._mlir.dialects.nvvm import *\nelect_sync()", ["ops.elect_sync"]),
        ("nvvm.wgmma_fence_aligned()", [INLINE]),
        ("llvm.extractvalue(a)", []),
        ("nvvm.inline_ptx([t], [x], 'tanh.approx.f32 {$w0}, {$r0};')", ["ops.tanh"]),
        ("llvm.inline_asm(t, [], asm_string='membar.gl;')", ["ops.fence"]),
        ("S = 'bar.sync 0;'\ndef f(): llvm.inline_asm(t, [], S, '')", ["ops.barrier_sync"]),
        ("s = 'fence.sc.gpu;'\ns += 'trap;'\nllvm.inline_asm(t, [], s, '')", ["ops.fence", INLINE]),
    ],
)
def test_calls_name_their_replacement(code, expected):
    last = find(NVVM + code)[-1]
    assert (last.line, last.replacements) == (code.count("\n") + 2, expected)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("'st.global.L1::no_allocate.v8.f32 [$0], {$1, $2};'", ["ops.st_global"]),
        (
            r"'{\n.reg .pred p;\nsetp.ne.b32 p, $4, 0;\n@!p tcgen05.mma.ws.kind::f16 [$0];}'",
            ["ops.tcgen05_mma_ws"],
        ),
        (r"'// ex2.approx.f32;\nL_${:uid}: /* ; */ lg2.approx.f32 $0, $1;'", ["ops.lg2"]),
        ("'W: mbarrier.try_wait.parity.b64 p, [$0], $1; @!p bra W;'", ["ops.mbarrier_try_wait", INLINE]),
        ("f'tcgen05.ld.sync.aligned.{shape}.x{n}.b32 {{{registers}}}, [$0];'", ["ops.tcgen05_ld"]),
        ("f'{guard}ld.global{hint}.v4.b32 $0, [$1];'", ["ops.ld_global"]),
        ("'redux.sync.%s.s32 $0, $1;' % op", ["ops.redux"]),
        ("'shfl.sync.{}.b32 $0;'.format(mode)", ["ops.shfl"]),
        ("'ex2.approx' + ('.ftz' if ftz else '') + '.f32 $0, $1;'", ["ops.ex2"]),
        ("' '.join(['prmt.b32 $0;', 'lop3.b32 $0;'])", ["ops.prmt", "ops.lop3"]),
        ("'mov.u32 $0, %smid;'", ["ops.special_register"]),
        ("''", ["ops.reg_fence"]),
        ("make_text()", [INLINE]),
        ("'mov.u32 $0, %tid.x;'", [INLINE]),
        ("'ld.global.u8 $0, [$1];'", [INLINE]),
        ("'st.local.b32 [$0], $1;'", [INLINE]),
        ("'ex2.approx.f16x2 $0, $1;'", [INLINE]),
        ("'tcgen05.mma.sp.cta_group::1.kind::f16 [$0];'", [INLINE]),
        ("'cp.async.bulk.prefetch.L2.global [$0], $1;'", [INLINE]),
        ("'mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 $0;'", [INLINE]),
    ],
)
def test_inline_asm_names_its_replacement(template, expected):
    last = find(f"{NVVM}llvm.inline_asm(t, [x], {template}, 'r', asm_dialect=llvm.AsmDialect.AD_ATT)")[-1]
    assert (last.kind, last.replacements) == ("asm", expected)


def test_a_template_that_doubles_on_each_line_stays_small():
    doubling = "".join(f"s{i + 1} = s{i} + s{i}\n" for i in range(80))
    found = find(f"{NVVM}s0 = 'membar.gl;' + ' ' * 1 + ';'\n{doubling}llvm.inline_asm(t, [], s80, '')")
    assert "ops.fence" in found[-1].replacements
