import pytest

from cula_core.source.lint.search import find

DIALECTS = "from cutlass._mlir.dialects import arith, cute_nvgpu, llvm, nvvm\n"
INLINE = "cula_core.inline_ptx"


def advice(code):
    last = find(DIALECTS + code)[-1]
    assert last.line == code.count("\n") + 2
    return last.advice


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
        ("arith.SelectOp(c, a, b)", ["cutlass.select_(c, a, b)"]),
        ("cute_nvgpu.get_default_tma_format(a)", []),
        ("nvvm.inline_ptx([t], [x], 'nanosleep.u32 {$r0};')", ["ops.nanosleep"]),
        ("llvm.inline_asm(t, [], asm_string='membar.gl;', has_side_effects=True)", ["ops.fence"]),
        ("llvm.inline_asm(t, [], 'membar.gl;', '')", [INLINE]),
        ("llvm.inline_asm(t, [], 'membar.gl;', '', **options)", [INLINE]),
        (
            "S = 'bar.sync 0;'\ndef f(): llvm.inline_asm(t, [], S, '', has_side_effects=1)",
            ["ops.barrier_sync"],
        ),
        ("s = 'membar.gl;'\ns += 'brkpt;'\nllvm.inline_asm(t, [], s, '', has_side_effects=True)", [INLINE]),
    ],
)
def test_calls_name_their_replacement(code, expected):
    assert list(advice(code).replacements) == expected


@pytest.mark.parametrize(
    ("template", "effect", "expected", "caveats"),
    [
        ("'st.global.L1::no_allocate.v2.f32 [$0 + 8], {$1, $2};'", True, "st_global", ""),
        ("'{ .reg .pred p; setp.ne.b32 p, $2, 0; @p red.global.add.f32 [$0], $1; }'", True, "red", "guarded"),
        (r"'// ex2.approx.f32;\nL_${:uid}: /* ; */ lg2.approx.f32 $0, $1;'", False, "lg2", ""),
        (
            "'cvt.rz.ue8m0x2.f32 a, $1, $2; cvt.rz.ue8m0x2.f32 b, $3, $4; mov.b32 $0, {a, b};'",
            False,
            "pack",
            "",
        ),
        ("'cvt.rn.bf16x2.f32 t, $2, $1; st.shared.b32 [$0], t;'", True, "pack st_shared", ""),
        ("'min.f32 $0, $1, $2;'", True, "fmin", "pure"),
        (
            "f'tcgen05.ld.sync.aligned.{shape}.x{n}.b32 {{{registers}}}, [$0];'",
            True,
            "tcgen05_ld",
            "computed",
        ),
        ("'redux.sync.%s.s32 $0, $1, -1;' % op", True, "redux", "computed"),
        ("'{{ vote.sync.{m}.pred $0, $1, -1; }}'.format(m='all')", True, "vote", ""),
        ("'ex2.approx' + ('.ftz' if ftz else '') + '.f32 $0, $1;'", False, "ex2", ""),
        ("{1: 'ex2.approx.f32', 2: 'lg2.approx.f32'}[k] + ' $0, $1;'", False, "ex2 lg2", ""),
        ("' '.join(f'ex2.approx.f32 ${i}, ${i + n};' for i in range(n))", False, "ex2", "computed"),
        ("f'cp.async.wait_group {n + 1};'", True, "cp_async_wait_group", "computed"),
        ("'W: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra W;'", True, "", "lacking"),
        ("f'{more}membar.gl;'", True, "", "lacking"),
        (r"f'membar.gl;\n{more}\nmembar.gl;'", True, "", "lacking"),
        ("make_text()", True, "", "lacking"),
        ("'mov.u32 $0, %envreg3;'", False, "", "lacking"),
        ("'st.global.v4.b32 [$0], {$1, $2};'", True, "", "lacking"),
        ("'cvt.rn.scaled::n7::ue8m0.bf16x2.e2m1x2 $0, $1, $2;'", False, "", "lacking"),
        ("'ld.global.b32 $0, [$1];'", True, "", "effect"),
        ("'ld.global.acquire.gpu.b32 $0, [$1];'", False, "", "effect"),
        ("'ld.shared.b32 t, [$1]; st.shared.b32 [$0], t;'", True, "", "effect"),
        ("'mov.b32 $0, {$1, $1};'", True, "", "moves"),
        ("''", False, "", ""),
    ],
)
def test_a_template_gets_ops_only_if_each_instruction_has_one(template, effect, expected, caveats):
    given = advice(f"llvm.inline_asm(t, [x], {template}, letters, has_side_effects={effect})")
    assert list(given.replacements) == ([f"ops.{op}" for op in expected.split()] or [INLINE])
    assert ([caveat for caveat, _ in given.notes], given.call) == (caveats.split(), None)


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ("'ld.global.f32 $0, [$1];', '=f,l'", "($0,) = ops.ld_global($1, dtype=Float32)"),
        ("'red.global.max.u32 [$1], $0;', 'r,l', has_side_effects=True", "ops.red($1, Uint32($0), op='max')"),
        ("'red.global.add.noftz.f16 [$0], $1;', 'l,h', has_side_effects=True", "ops.red($0, ops.bitcast($1, Float16))"),
        ("''.join('membar.gl;' for _ in range(n)), '', has_side_effects=True", None),
        ("f'nanosleep.u32 {16:x};', '', has_side_effects=True", None),
    ],
)  # fmt: skip
def test_one_call_for_the_whole_site_is_spelt_out(arguments, call):
    assert advice(f"llvm.inline_asm(t, [x], {arguments})").call == call


def test_a_template_that_doubles_on_each_line_stays_small():
    doubling = "".join(f"s{i + 1} = s{i} + s{i}\n" for i in range(80))
    assert advice(f"s0 = 'membar.gl;'\n{doubling}llvm.inline_asm(t, [], s80, '')").replacements == (INLINE,)
