# ruff: noqa: E501
"""The forms of instructions that an H100 has run.

A form is PTX. `a_f32` to `j_f32` are operands, of a kind of operands.py, and `w_f32` to `z_f32` are results.
Each thread has 16 bytes at `slot` in global memory, and 16 at `cell` in shared memory. `<a|b>` gives a form for each
choice, and a second `<...>` with the same text makes the same choice.
"""

import re
from itertools import product

_ROUND = "<rn|rz|rm|rp>"
_WHOLE = "<rni|rzi|rmi|rpi>"
_SIZE, _WIDE, _ANY = "<16|32|64>", "<32|64>", "<8|16|32|64>"
_HALF, _F16, _BF16 = "<f16|f16x2|bf16|bf16x2>", "<f16|f16x2>", "<bf16|bf16x2>"
_ORDER = "<eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan>"
_ROWS = "st.shared.v4.b32 [cell], {a_i32, b_i32, c_i32, d_i32}; bar.warp.sync -1;"
_READ = "bar.warp.sync -1; ld.shared.v4.b32 {w_i32, x_i32, y_i32, z_i32}, [cell]; bar.warp.sync -1"
_HALF_WARP = "{ .reg .b32 m; vote.sync.ballot.b32 m, c_pred, -1; @!c_pred not.b32 m, m;"

_INTEGER = f"""
<add|sub|min|max|div|rem|mul.lo|mul.hi>.<s|u>{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_i{_SIZE}
mad.<lo|hi>.<s|u>{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_i{_SIZE}, c_i{_SIZE}
<neg|abs>.s{_SIZE} x_i{_SIZE}, a_i{_SIZE}
mul.wide.<s|u>16 x_i32, a_i16, b_i16
mul.wide.<s|u>32 x_i64, a_i32, b_i32
mad.wide.<s|u>16 x_i32, a_i16, b_i16, c_i32
mad.wide.<s|u>32 x_i64, a_i32, b_i32, c_i64
<add.sat|sub.sat|min.relu|max.relu>.s32 x_i32, a_i32, b_i32
mad.hi.sat.s32 x_i32, a_i32, b_i32, c_i32
<add|min|max>.<s|u>16x2 x_i32, a_i32, b_i32
<min|max>.relu.s16x2 x_i32, a_i32, b_i32
mul24.<lo|hi>.<s|u>32 x_i32, a_i32, b_i32
mad24.<lo|hi>.<s|u>32 x_i32, a_i32, b_i32, c_i32
sad.<s|u>{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_i{_SIZE}, c_i{_SIZE}
<dp4a|dp2a.lo|dp2a.hi>.<s|u>32.<u|s>32 x_i32, a_i32, b_i32, c_i32
<add|sub>.cc.<s|u>{_WIDE} x_i{_WIDE}, a_i{_WIDE}, b_i{_WIDE}; <add|sub>c.cc.<s|u>{_WIDE} y_i{_WIDE}, c_i{_WIDE}, d_i{_WIDE}; <add|sub>c.u32 z_i32, 0, 0
mad.<lo|hi>.cc.<s|u>{_WIDE} x_i{_WIDE}, a_i{_WIDE}, b_i{_WIDE}, c_i{_WIDE}; madc.<hi|lo>.cc.<s|u>{_WIDE} y_i{_WIDE}, a_i{_WIDE}, b_i{_WIDE}, d_i{_WIDE}; addc.u32 z_i32, 0, 0
"""

_FLOAT = f"""
<add|sub|mul><|.rn|.rz|.rm|.rp><|.ftz><|.sat>.f32 x_f32, a_f32, b_f32
<fma|mad>.{_ROUND}<|.ftz><|.sat>.f32 x_f32, a_f32, b_f32, c_f32
div.{_ROUND}<|.ftz>.f32 x_f32, a_f32, b_f32
<rcp|sqrt>.{_ROUND}<|.ftz>.f32 x_f32, a_f32
<neg|abs><|.ftz>.f32 x_f32, a_f32
<min|max><|.ftz><|.NaN><|.xorsign.abs>.f32 x_f32, a_f32, b_f32
copysign.f{_WIDE} x_f{_WIDE}, a_f{_WIDE}, b_f{_WIDE}
<add|sub|mul|div>.{_ROUND}.f64 x_f64, a_f64, b_f64
fma.{_ROUND}.f64 x_f64, a_f64, b_f64, c_f64
<rcp|sqrt>.{_ROUND}.f64 x_f64, a_f64
<neg|abs>.f64 x_f64, a_f64
<min|max>.f64 x_f64, a_f64, b_f64
<add|sub|mul><|.ftz><|.sat>.{_F16} x_{_F16}, a_{_F16}, b_{_F16}
<add|sub|mul>.{_BF16} x_{_BF16}, a_{_BF16}, b_{_BF16}
fma.rn<|.ftz><|.sat|.relu>.{_F16} x_{_F16}, a_{_F16}, b_{_F16}, c_{_F16}
fma.rn<|.relu>.{_BF16} x_{_BF16}, a_{_BF16}, b_{_BF16}, c_{_BF16}
<neg|abs>.{_HALF} x_{_HALF}, a_{_HALF}
<neg|abs>.ftz.{_F16} x_{_F16}, a_{_F16}
<min|max><|.NaN><|.xorsign.abs>.{_HALF} x_{_HALF}, a_{_HALF}, b_{_HALF}
<min|max>.ftz<|.NaN>.{_F16} x_{_F16}, a_{_F16}, b_{_F16}
div.<approx|full><|.ftz>.f32 x_f32, a_f32, b_f32
<rcp|sqrt|rsqrt|ex2|lg2|sin|cos>.approx<|.ftz>.f32 x_f32, a_f32
tanh.approx.f32 x_f32, a_f32
<rcp.approx.ftz|rsqrt.approx|rsqrt.approx.ftz>.f64 x_f64, a_f64
tanh.approx.{_HALF} x_{_HALF}, a_{_HALF}
ex2.approx.{_F16} x_{_F16}, a_{_F16}
ex2.approx.ftz.{_BF16} x_{_BF16}, a_{_BF16}
"""

_LOGIC = f"""
<and|or|xor>.b{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_i{_SIZE}
<not|cnot>.b{_SIZE} x_i{_SIZE}, a_i{_SIZE}
<and|or|xor>.pred x_pred, a_pred, b_pred
not.pred x_pred, a_pred
lop3.b32 x_i32, a_i32, b_i32, c_i32, <0|0x1a|0x80|0x96|0xe8|0xff>
lop3.<and|or>.b32 x_i32|y_pred, a_i32, b_i32, c_i32, 0x80, d_pred
<shl.b|shr.b|shr.u|shr.s>{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_count
shf.<l|r>.<wrap|clamp>.b32 x_i32, a_i32, c_i32, b_count
<popc.b|clz.b|bfind.u|bfind.s|bfind.shiftamt.u|bfind.shiftamt.s>{_WIDE} x_i32, a_i{_WIDE}
brev.b{_WIDE} x_i{_WIDE}, a_i{_WIDE}
fns.b32 x_i32, a_i32, b_lane, c_offset
bmsk.<wrap|clamp>.b32 x_i32, a_count, b_count
szext.<wrap|clamp>.<s|u>32 x_i32, a_i32, b_count
bfe.<s|u>{_WIDE} x_i{_WIDE}, c_i{_WIDE}, a_count, b_count
bfi.b{_WIDE} x_i{_WIDE}, c_i{_WIDE}, d_i{_WIDE}, a_count, b_count
prmt.b32<|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16> x_i32, a_i32, b_i32, c_i32
setp.<eq|ne|lt|le|gt|ge>.<s|u>{_SIZE} x_pred, a_i{_SIZE}, b_i{_SIZE}
setp.<lo|ls|hi|hs>.u32 x_pred, a_i32, b_i32
setp.{_ORDER}.<f16|bf16|f32|f64> x_pred, a_<f16|bf16|f32|f64>, b_<f16|bf16|f32|f64>
setp.<eq|lt|geu>.ftz.<f16|f32> x_pred, a_<f16|f32>, b_<f16|f32>
setp.<lt|neu>.<and|or|xor>.f32 x_pred|y_pred, a_f32, b_f32, <|!>c_pred
setp.<eq|lt|geu>.<f16|bf16>x2 x_pred|y_pred, a_<f16|bf16>x2, b_<f16|bf16>x2
setp.lt.and.f16x2 x_pred|y_pred, a_f16x2, b_f16x2, c_pred
set.<eq|lt>.<u32|s32|f32>.<s|u>32 x_i32, a_i32, b_i32
set.<ne|geu>.<u32|f32>.<f32|f64> x_i32, a_<f32|f64>, b_<f32|f64>
set.lt.or.u32.f32 x_i32, a_f32, b_f32, c_pred
set.<eq|gtu>.{_HALF}.{_HALF} x_{_HALF}, a_{_HALF}, b_{_HALF}
set.<eq|gtu>.u32.{_HALF} x_i32, a_{_HALF}, b_{_HALF}
testp.<finite|infinite|number|notanumber|normal|subnormal>.f{_WIDE} x_pred, a_f{_WIDE}
selp.b{_SIZE} x_i{_SIZE}, a_i{_SIZE}, b_i{_SIZE}, c_pred
selp.f{_WIDE} x_f{_WIDE}, a_f{_WIDE}, b_f{_WIDE}, c_pred
slct.b32.s32 x_i32, b_i32, c_i32, a_i32
slct<|.ftz>.b32.f32 x_i32, b_i32, c_i32, a_f32
"""

_TO = "<64|32|16|8>"
_CONVERSION = f"""
cvt.<s|u>{_TO}.<u|s>{_ANY} x_i{_TO}, a_i{_ANY}
cvt.sat.<s|u><16|8>.<u|s>{_WIDE} x_i16, a_i{_WIDE}
cvt.sat.<s|u>32.<u|s>64 x_i32, a_i64
cvt.sat.s{_ANY}.u{_ANY} x_i{_ANY}, a_i{_ANY}
cvt.sat.u{_TO}.s{_ANY} x_i{_TO}, a_i{_ANY}
cvt.{_WHOLE}.<s|u>{_TO}.<f16|f32|f64> x_i{_TO}, a_<f16|f32|f64>
cvt.{_WHOLE}.<s|u>{_SIZE}.bf16 x_i{_SIZE}, a_bf16
cvt.<rmi|rpi>.ftz<|.sat>.s{_WIDE}.f32 x_i{_WIDE}, a_f32
cvt.{_ROUND}.<f16|bf16|f32|f64>.<s|u>{_SIZE} x_<f16|bf16|f32|f64>, a_i{_SIZE}
cvt.rn<|.sat>.<f16|f32>.<s|u>8 x_<f16|f32>, a_i8
cvt.{_WHOLE}.<f16|bf16|f32|f64>.<f16|bf16|f32|f64> x_<f16|bf16|f32|f64>, a_<f16|bf16|f32|f64>
cvt<|.rni|.rpi><|.ftz><|.sat>.f32.f32 x_f32, a_f32
cvt.sat.<f16|f64>.<f16|f64> x_<f16|f64>, a_<f16|f64>
cvt.<f32|f64>.<f16|bf16> x_<f32|f64>, a_<f16|bf16>
cvt.ftz.f32.<f16|bf16> x_f32, a_<f16|bf16>
cvt.sat.f32.f16 x_f32, a_f16
cvt<|.ftz><|.sat>.f64.f32 x_f64, a_f32
cvt.{_ROUND}<|.ftz><|.sat>.f32.f64 x_f32, a_f64
cvt.{_ROUND}.<f16|bf16>.<f32|f64> x_<f16|bf16>, a_<f32|f64>
cvt.{_ROUND}<.ftz|.sat>.f16.f32 x_f16, a_f32
cvt.{_ROUND}.ftz.bf16.f32 x_bf16, a_f32
cvt.{_ROUND}.f16.bf16 x_f16, a_bf16
cvt.{_ROUND}.bf16.f16 x_bf16, a_f16
cvt.<rn|rz><|.relu><|.satfinite>.<f16|bf16>.f32 x_<f16|bf16>, a_f32
cvt.<rn|rz><|.relu><|.satfinite>.<f16|bf16>x2.f32 x_<f16|bf16>x2, a_f32, b_f32
cvt.<rna|rna.satfinite|rn|rz|rn.relu|rz.relu>.tf32.f32 x_f32, a_f32
cvt.rn.satfinite<|.relu>.<e4m3|e5m2>x2.f32 x_i16, a_f32, b_f32
cvt.rn.satfinite<|.relu>.<e4m3|e5m2>x2.f16x2 x_i16, a_f16x2
cvt.rn<|.relu>.f16x2.<e4m3|e5m2>x2 x_f16x2, a_i16
cvt.pack.sat.<s|u>16.s32 x_i32, a_i32, b_i32
cvt.pack.sat.<s|u><8|4|2>.s32.b32 x_i32, a_i32, b_i32, c_i32
mov.b32 x_i32, {{a_i16, b_i16}}
mov.b64 x_i64, {{a_i32, b_i32}}
mov.b64 x_i64, {{a_i16, b_i16, c_i16, d_i16}}
mov.b32 {{x_i16, y_i16}}, a_i32
mov.b64 {{x_i32, y_i32}}, a_i64
mov.b64 {{w_i16, x_i16, y_i16, z_i16}}, a_i64
"""

_WARP = f"""
shfl.sync.<up|down|bfly|idx>.b32 x_i32|y_pred, c_i32, <b_lane|b_count|1>, <0|31|0x1800|0x181f|0x100f|d_i32>, -1
vote.sync.<all|any|uni>.pred x_pred, <|!>a_pred, -1
{{ .reg .pred p; setp.lt.u32 p, a_i32, 257; vote.sync.<all|any|uni>.pred x_pred, p, -1; }}
vote.sync.ballot.b32 x_i32, <|!>a_pred, -1
{_HALF_WARP} @c_pred vote.sync.ballot.b32 x_i32, a_pred, m; }}
{_HALF_WARP} @c_pred redux.sync.add.s32 x_i32, a_i32, m; }}
{_HALF_WARP} @c_pred match.any.sync.b32 x_i32, a_few, m; }}
{_HALF_WARP} @c_pred elect.sync x_i32|y_pred, m; }}
match.any.sync.b32 x_i32, a_<few|i32>, -1
match.any.sync.b64 x_i32, a_i64, -1
match.all.sync.b{_WIDE} x_i32|y_pred, a_i{_WIDE}, -1
match.all.sync.b{_WIDE} x_i32|y_pred, 7, -1
redux.sync.<add.s|add.u|min.s|min.u|max.s|max.u|and.b|or.b|xor.b>32 x_i32, <a|c>_i32, -1
elect.sync x_i32|y_pred, -1
bar.warp.sync -1; activemask.b32 x_i32
{{ bar.warp.sync -1; @a_pred bra over; activemask.b32 x_i32; over: bar.warp.sync -1; }}
{{ bar.warp.sync -1; @a_pred bra over; st.global.b32 [slot], 1; over: activemask.b32 x_i32; }}
movmatrix.sync.aligned.m8n8.trans.b16 x_i32, c_i32
{_ROWS} ldmatrix.sync.aligned.m8n8.x1<|.trans>.shared.b16 {{x_i32}}, [cell]; bar.warp.sync -1
{_ROWS} ldmatrix.sync.aligned.m8n8.x2<|.trans>.shared.b16 {{x_i32, y_i32}}, [cell]; bar.warp.sync -1
{_ROWS} ldmatrix.sync.aligned.m8n8.x4<|.trans>.shared.b16 {{w_i32, x_i32, y_i32, z_i32}}, [cell]; bar.warp.sync -1
{_ROWS} stmatrix.sync.aligned.m8n8.x1<|.trans>.shared.b16 [cell], {{e_i32}}; {_READ}
{_ROWS} stmatrix.sync.aligned.m8n8.x2<|.trans>.shared.b16 [cell], {{e_i32, f_i32}}; {_READ}
{_ROWS} stmatrix.sync.aligned.m8n8.x4<|.trans>.shared.b16 [cell], {{e_i32, f_i32, g_i32, h_i32}}; {_READ}
"""

_UNQUALIFIED = (
    f"{_ROWS} stmatrix.sync.aligned.m8n8.x4<|.trans>.b16 [cell], {{e_i32, f_i32, g_i32, h_i32}}; {_READ}"
)
"""As CuTeDSL 4.4 writes it: a 32-bit shared address, with no state space."""


def _products():
    """Each row has the shape, the types, and the kind and number of the registers of A, B and the sums."""
    rows = [
        ("m16n8k8", "f32.<f16|bf16>.<f16|bf16>.f32", "whole_<f16|bf16>", 2, 1, "whole_f32", 4),
        ("m16n8k16", "f32.<f16|bf16>.<f16|bf16>.f32", "whole_<f16|bf16>", 4, 2, "whole_f32", 4),
        ("m16n8k8", "f16.f16.f16.f16", "whole_f16", 2, 1, "whole_f16", 2),
        ("m16n8k16", "f16.f16.f16.f16", "whole_f16", 4, 2, "whole_f16", 2),
        ("m16n8k4", "f32.tf32.tf32.f32", "whole_f32", 2, 1, "whole_f32", 4),
        ("m16n8k8", "f32.tf32.tf32.f32", "whole_f32", 4, 2, "whole_f32", 4),
        ("m16n8k32", "f32.<e4m3|e5m2>.<e4m3|e5m2>.f32", "whole_<e4m3|e5m2>", 4, 2, "whole_f32", 4),
        ("m16n8k16", "f32.<e4m3|e5m2>.<e4m3|e5m2>.f32", "whole_<e4m3|e5m2>", 2, 1, "whole_f32", 4),
        ("m16n8k16", "<|satfinite.>s32.<s|u>8.<u|s>8.s32", "i32", 2, 1, "i32", 4),
        ("m16n8k32", "<|satfinite.>s32.<s|u>8.<u|s>8.s32", "i32", 4, 2, "i32", 4),
        ("m8n8k4", "f64.f64.f64.f64", "whole_f64", 1, 1, "whole_f64", 2),
        ("m16n8k4", "f64.f64.f64.f64", "whole_f64", 2, 1, "whole_f64", 4),
        ("m16n8k8", "f64.f64.f64.f64", "whole_f64", 4, 2, "whole_f64", 4),
    ]
    for shape, types, kind, a, b, sum_kind, sums in rows:
        groups = (("wxyz"[:sums], sum_kind), ("cdab"[:a], kind), ("ef"[:b], kind), ("ghij"[:sums], sum_kind))
        vectors = ("{" + ", ".join(f"{name}_{of}" for name in names) + "}" for names, of in groups)
        yield f"mma.sync.aligned.{shape}.row.col.{types} {', '.join(vectors)}"


def _reductions():
    """Atomics in both spaces, and the bulk copy that reduces."""
    rows = [
        ("<add.u|min.u|min.s|max.u|max.s|and.b|or.b|xor.b>" + _WIDE, "i" + _WIDE, _WIDE),
        ("<inc|dec>.u32", "i32", "32"),
        (f"add.f{_WIDE}", "f" + _WIDE, _WIDE),
        ("add.noftz.<f16|bf16>", "<f16|bf16>", "16"),
    ]
    for operation, kind, size in rows:
        for space, at in (("global", "[slot]"), ("shared", "[cell]"), ("", "[slot]")):
            where = f".{space}" if space else ""
            yield (
                f"st{where}.b{size} {at}, a_{kind}; atom{where}.{operation} x_{kind}, {at}, b_{kind}; "
                f"ld.volatile{where}.b{size} y_{kind}, {at}"
            )
    for operation, kind, size in [*rows, ("<min|max>.<f16|bf16>", "<f16|bf16>", "16")]:
        yield (
            f"st.global.b{size} [slot], a_{kind}; st.shared.b{size} [cell], b_{kind}; fence.proxy.async; "
            f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation} [slot], [cell], 16; "
            f"cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; ld.volatile.global.b{size} y_{kind}, [slot]"
        )


def _expanded(*patterns):
    forms = []
    for pattern in filter(None, "\n".join(patterns).splitlines()):
        choices = list(dict.fromkeys(re.findall(r"<[^<>]*>", pattern)))
        for chosen in product(*(each[1:-1].split("|") for each in choices)):
            form = pattern
            for choice, text in zip(choices, chosen, strict=True):
                form = form.replace(choice, text)
            forms.append(form)
    return list(dict.fromkeys(forms))


FAMILIES = {
    "integer": _expanded(_INTEGER),
    "float": _expanded(_FLOAT),
    "logic": _expanded(_LOGIC),
    "conversion": _expanded(_CONVERSION),
    "warp": _expanded(_WARP, *_products()),
    "reduction": _expanded(*_reductions()),
    "unqualified": _expanded(_UNQUALIFIED),
}
