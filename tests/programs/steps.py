"""What a random program is made of: each step is a call of an op or of `inline_ptx`, and its meaning in Python."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from cutlass import (
    BFloat16,
    Boolean,
    Float16,
    Float32,
    Float64,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
)

from cula_core import inline_ptx, ops
from tests.programs.numbers import BF16, E5M2, F16, F32, F64, FORMATS, halves, joined, number, signed, single

WORD = "any 32-bit value"
TYPES = (
    Boolean,
    Int8,
    Uint8,
    Int16,
    Uint16,
    Float16,
    BFloat16,
    Int32,
    Uint32,
    Float32,
    Int64,
    Uint64,
    Float64,
)
LANES = range(32)


@dataclass(frozen=True)
class Step:
    """`emit` traces the step, and `model` maps bits to bits.

    A `warp` step's model takes and gives a list of 32 for each register. A step with `memory` first gets the address
    of its lane's four words in that space, and its model the list of them. `plain` constants need no DSL class.
    """

    name: str
    takes: tuple
    gives: tuple
    emit: Callable
    model: Callable
    warp: bool = False
    memory: str | None = None
    plain: bool = True


def conversions():
    for source in TYPES[3:]:
        for target in (each for each in TYPES if each.width == source.width and each is not source):
            emit = partial(ops.bitcast, dtype=target)
            yield Step("bitcast", (source,), (target,), emit, lambda x: x, plain=False)
    for narrow, wide in ((Float32, Uint64), (BFloat16, Int32), (Uint16, Float32), (Int32, Float64)):
        bits = narrow.width
        yield Step(
            "bitcast",
            (narrow,) * 2,
            (wide,),
            lambda *x, to=wide: ops.bitcast(x, to),
            partial(joined, width=bits),
            plain=False,
        )
        yield Step(
            "bitcast",
            (wide,),
            (narrow,) * 2,
            lambda x, to=narrow: ops.bitcast((x,), to),
            lambda x, n=bits: (x, x >> n),
            plain=False,
        )
    for fmt, half in (("f16x2", F16), ("bf16x2", BF16)):
        yield Step(
            f"pack {fmt}",
            (Float32,) * 2,
            (Int32,),
            partial(ops.pack, fmt=fmt),
            lambda *x, to=half: joined(*(to.bits(F32.value(each)) for each in x)),
        )
        yield Step(
            f"unpack {fmt}",
            (WORD,),
            (Float32,) * 2,
            partial(ops.unpack, fmt=fmt),
            lambda x, of=half: tuple(F32.bits(of.value(each)) for each in halves(x)),
        )

    def saturated(x):
        bits = E5M2.bits(F32.value(x))
        return bits and bits - (bits % E5M2.sign == E5M2.infinity)

    yield Step(
        "pack e5m2x2",
        (Float32,) * 2,
        (Int32,),
        partial(ops.pack, fmt="e5m2x2"),
        lambda a, b: joined(saturated(a), saturated(b), 8),
    )
    yield Step(
        "unpack e5m2x2",
        (WORD,),
        (Float32,) * 2,
        partial(ops.unpack, fmt="e5m2x2"),
        lambda x: tuple(F32.bits(E5M2.value(x >> n & 255)) for n in (0, 8)),
    )
    yield Step(
        "cvt_tf32",
        (Float32,),
        (Int32,),
        ops.cvt_tf32,
        lambda x: x + 0x1000 & ~0x1FFF if x % F32.sign <= F32.infinity else None,
    )
    for source, target in (
        (Float32, Float16),
        (Float32, BFloat16),
        (Float64, Float32),
        (Uint32, Float32),
        (Int64, Float64),
    ):
        yield Step(
            "cvt",
            (source,),
            (target,),
            partial(ops.cvt, dtype=target, rnd="rn"),
            lambda x, of=source, to=FORMATS[target]: to.bits(number(x, of)),
            plain=False,
        )
    for source, target in ((Int8, Int32), (Uint8, Int64), (Int32, Uint8), (Int16, Uint64), (Uint32, Int64)):
        yield Step(
            "cvt",
            (source,),
            (target,),
            partial(ops.cvt, dtype=target),
            partial(number, dtype=source),
            plain=False,
        )


def float_models(fmt):
    one, zero = fmt.bits(1.0), fmt.bits(-0.0)
    return {
        "add": (2, lambda a, b: fmt.fma(a, one, b)),
        "sub": (2, lambda a, b: fmt.fma(a, one, b ^ fmt.sign)),
        "mul": (2, lambda a, b: fmt.fma(a, b, zero)),
        "fma": (3, fmt.fma),
        "min": (2, partial(fmt.extremum, min)),
        "max": (2, partial(fmt.extremum, max)),
    }


def arithmetic():
    for fmt, half in (("f16x2", F16), ("bf16x2", BF16)):
        for name, (count, model) in float_models(half).items():
            emit = partial(getattr(ops, f"packed_{name}"), fmt=fmt)
            yield Step(
                f"packed_{name} {fmt}",
                (WORD,) * count,
                (Int32,),
                emit,
                lambda *x, f=model: joined(*map(f, *map(halves, x))),
            )
    for name, (count, model) in float_models(F32).items():
        op = getattr(ops, f"f{name}" if name in ("min", "max") else name)
        yield Step(op.name, (Float32,) * count, (Float32,), op, model)
    yield Step("fma f64", (Float64,) * 3, (Float64,), ops.fma, F64.fma, plain=False)

    def permuted(a, b, selector):
        picks = [(selector >> 4 * i & 15) for i in range(4)]
        found = [(b << 32 | a) >> 8 * (pick & 7) & 255 for pick in picks]
        return sum(
            (255 * (byte >> 7) if pick & 8 else byte) << 8 * i
            for i, (pick, byte) in enumerate(zip(picks, found, strict=True))
        )

    yield Step(
        "prmt", (WORD, WORD, Int32), (Int32,), lambda a, b, pick: ops.prmt(a, b, pick & 0xFFFF), permuted
    )
    yield Step("lop3", (WORD,) * 3, (Int32,), partial(ops.lop3, lut=0x96), lambda a, b, c: a ^ b ^ c)
    yield Step("lop3", (WORD,) * 3, (Int32,), partial(ops.lop3, lut=0xCA), lambda a, b, c: a & b | ~a & c)
    yield Step(
        "shf",
        (WORD, WORD, Int32),
        (Int32,),
        partial(ops.shf, direction="r"),
        lambda lo, hi, n: (hi << 32 | lo) >> n % 32,
    )
    for dtype in (Int16, Int32, Uint32, Int64, Uint64):
        of, one, two = partial(number, dtype=dtype), (dtype,), (dtype, dtype)
        yield Step("imax", two, one, ops.imax, lambda a, b, of=of: max(of(a), of(b)), plain=False)
        yield Step("sub", two, one, ops.sub, operator.sub, plain=False)
        yield Step(
            "mul",
            two,
            one,
            partial(ops.mul, mode="hi"),
            lambda a, b, of=of, n=dtype.width: of(a) * of(b) >> n,
            plain=False,
        )
        yield Step("shr", (dtype, Uint32), one, ops.shr, lambda x, n, of=of: of(x) >> min(n, 64), plain=False)
        yield Step(
            "setp",
            two,
            (Boolean,),
            partial(ops.setp, cmp="lt"),
            lambda a, b, of=of: of(a) < of(b),
            plain=False,
        )
        yield Step("selp", (*two, Boolean), one, ops.selp, lambda a, b, p: a if p else b, plain=False)
        if dtype.width > 16:
            yield Step(
                "clz", one, (Int32,), ops.clz, lambda x, n=dtype.width: n - x.bit_length(), plain=False
            )


def warp():
    sources = {
        "idx": lambda lane, n: n,
        "bfly": operator.xor,
        "up": lambda lane, n: lane - n if lane >= n else lane,
        "down": lambda lane, n: lane + n if lane + n < 32 else lane,
    }
    for dtype, (mode, source) in zip((Int32, Float32, Uint32, Float32), sources.items(), strict=True):
        yield Step(
            f"shfl {mode}",
            (dtype, Int32),
            (dtype,),
            partial(ops.shfl, mode=mode),
            lambda x, n, f=source: [x[f(lane, n[lane] % 32)] for lane in LANES],
            warp=True,
            plain=False,
        )
    for dtype in (Int32, Uint32):
        for op, join in (("add", operator.add), ("min", min), ("max", max), ("xor", operator.xor)):
            yield Step(
                f"redux {op}",
                (dtype,),
                (dtype,),
                partial(ops.redux, op=op),
                lambda x, f=join, of=dtype: [reduce(f, (number(each, of) for each in x))] * 32,
                warp=True,
                plain=False,
            )
    for mode, dtype, model in (
        ("all", Boolean, all),
        ("any", Boolean, any),
        ("ballot", Int32, lambda votes: sum(vote << lane for lane, vote in enumerate(votes))),
    ):
        yield Step(
            f"vote {mode}",
            (Boolean,),
            (dtype,),
            partial(ops.vote, mode=mode),
            lambda p, f=model: [f(p)] * 32,
            warp=True,
        )

    def element(words, row, column):
        return halves(words[4 * row + column // 2])[column % 2]

    def transposed(a):
        return [joined(*(element(a, 2 * (lane % 4) + i, lane // 4) for i in (0, 1))) for lane in LANES]

    yield Step("movmatrix", (WORD,), (Int32,), ops.movmatrix, transposed, warp=True)

    # Masks leave numbers from 1 to 2 with few digits, so that every sum is exact.
    def product(a0, a1, b, *c):
        a0, a1, b = (ops.lop3(x, 0x80608060, 0x3F803F80, lut=0xEA) for x in (a0, a1, b))
        c = [ops.bitcast(ops.lop3(x, 0x80600000, 0x3F800000, lut=0xEA), Float32) for x in c]
        return ops.mma_sync((a0, a1), (b,), c, shape="m16n8k8", atype="bf16")

    def product_model(a0, a1, b, *c):
        *a, b = ([x & 0x80608060 | 0x3F803F80 for x in each] for each in (a0, a1, b))

        def entry(i, lane):
            row, column = partial(element, a[i // 2], lane // 4), partial(element, b, 2 * (lane % 4) + i % 2)
            total = sum(BF16.value(row(k)) * BF16.value(column(k)) for k in range(8))
            total += F32.value(c[i][lane] & 0x80600000 | 0x3F800000)
            return single(total) if total else None

        return tuple([entry(i, lane) for lane in LANES] for i in range(4))

    yield Step("mma_sync", (WORD,) * 7, (Float32,) * 4, product, product_model, warp=True)


def memory():
    def write(cells, *words):
        cells[: len(words)] = words

    def update(join):
        def model(cells, *operands):
            old = cells[0]
            cells[0] = None if None in (old, *operands) else join(old, *operands) % (1 << 32)
            return old

        return model

    joins = [
        ("add", Int32, operator.add),
        ("xor", Uint32, operator.xor),
        ("max", Uint32, max),
        ("min", Int32, partial(min, key=signed)),
    ]
    for space in ("global", "shared"):
        step, load, store = (
            partial(Step, memory=space),
            getattr(ops, f"ld_{space}"),
            getattr(ops, f"st_{space}"),
        )
        for count, dtype in ((1, Uint32), (2, Int32), (4, Float32)):
            yield step(
                load.name,
                (),
                (dtype,) * count,
                partial(load, num=count, dtype=dtype),
                lambda cells, n=count: tuple(cells[:n]),
            )
            yield step(store.name, (WORD,) * count, (), lambda at, *x, f=store: f(at, x), write)
        for op, dtype, join in joins:
            yield step(f"atom {op}", (dtype,), (dtype,), partial(ops.atom, op=op), update(join), plain=False)
            yield step(f"red {op}", (dtype,), (), partial(ops.red, op=op), update(join), plain=False)
        yield step(
            "atom cas",
            (Int32,) * 2,
            (Int32,),
            lambda at, x, y: ops.atom(at, x, op="cas", compare=y),
            update(lambda old, x, y: x if old == y else old),
        )


def templates():
    def ptx(code, takes, gives, model, tied=0, guarded=False):
        """The first `tied` operands are `inout`, and with `guarded` the last is the predicate."""

        def emit(*operands, pure):
            inputs, predicate = (operands[tied:-1], operands[-1]) if guarded else (operands[tied:], None)
            outputs = gives[: len(gives) - tied]
            return inline_ptx(
                code, *inputs, outputs=outputs, inout=operands[:tied], predicate=predicate, pure=pure
            )

        plain = set(takes) <= {Int32, Float32, Boolean}
        return [
            Step(code, takes, gives, partial(emit, pure=pure), model, plain=plain) for pure in (True, False)
        ]

    word, pair = (Int32,), (Int32, Int32)
    yield from ptx(
        "mul.lo.u32 $0, $2, $3; mul.hi.u32 $1, $2, $3;", pair, pair, lambda a, b: (a * b, a * b >> 32)
    )
    yield from ptx("not.b32 $0, $1; sub.s32 $0, $0, $2;", pair, word, lambda a, b: ~a - b)
    yield from ptx("mad.lo.s32 $0, $0, $1, $1;", pair, word, lambda a, b: a * b + b, tied=1)
    yield from ptx("add.s32 $0, $0, 1; add.s32 $0, $0, $1;", pair, word, lambda a, b: a + 1 + b, tied=1)
    yield from ptx("not.b32 $0, $0; sub.s32 $1, $1, $0;", pair, pair, lambda a, b: (~a, b - ~a), tied=2)
    yield from ptx("not.b32 $0, $2; add.s32 $1, $1, $2;", pair, pair, lambda a, b: (~b, a + b), tied=1)
    yield from ptx(
        "not.b32 $0, $0; xor.b32 $0, $0, $1;",
        (*pair, Boolean),
        word,
        lambda a, b, p: ~a ^ b if p else a,
        tied=1,
        guarded=True,
    )
    yield from ptx("not.pred $0, $0;", (Boolean,) * 2, (Boolean,), operator.xor, tied=1, guarded=True)
    yield from ptx(
        "{ .reg .pred p; mov.b32 $0, 0; L${:uid}: add.s32 $0, $0, 1; shr.u32 $1, $2, $0; "
        "setp.ne.u32 p, $1, 0; @p bra L${:uid}; }",
        word,
        pair,
        lambda x: (max(x.bit_length(), 1), 0),
    )
    for dtype in TYPES:
        move = "mov.pred" if dtype is Boolean else f"mov.b{max(dtype.width, 16)}"
        yield from ptx(f"{move} $0, $3; {move} $1, $2;", (dtype,) * 2, (dtype,) * 2, lambda a, b: (b, a))[:1]
    yield Step("reg_fence", pair, pair, lambda *x: ops.reg_fence(x), lambda *x: x)


FAMILIES = [list(family()) for family in (conversions, arithmetic, warp, memory, templates)]
