"""What the converted text looks like, and what stays."""

import pytest

from cula_core.source.lint.search import find
from cula_core.source.migrate import convert
from tests.source.migrate.sources import HEADER, body_of, converted, function

ASM = 'llvm.inline_asm(None, [], "trap;", "", has_side_effects=True)'
IMPORT = "from cutlass._mlir.dialects import llvm\n"


def test_comments_and_the_inside_of_strings_keep_their_places():
    source = function(
        '''
        return Int32(
            llvm.inline_asm(
                T.i32(),
                [
                    # the word
                    Int32(i).ir_value(loc=loc, ip=ip),
                    Float32(x).ir_value(),  # the scale
                ],
                """{
          add.s32 $0, $1, $2; // not a # comment
                }""",
                "=r,r,f",
                has_side_effects=False,  # may merge
                loc=loc,
            )
        )
        '''
    )
    assert (
        body_of(converted(source).source)
        == '''\
# may merge
return inline_ptx(
    """{
  add.s32 $0, $1, $2; // not a # comment
        }""",
    # the word
    Int32(i),
    Float32(x),  # the scale
    outputs=Int32,
    pure=True,
    loc=loc,
)'''
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("i32 = T.i32()\n\nreturn Int32(arith.bitcast(i32, x))", "return compat.bitcast(x, Int32)"),
        ("i32 = T.i32()\nreturn g(i32)", "i32 = Int32.mlir_type\nreturn g(i32)"),
        ("if i:\n    unused = T.i32()\nreturn 1", "if i:\n    pass\nreturn 1"),
        (
            "r = arith.bitcast(T.i32(), x)\nreturn g(r)",
            "r = compat.bitcast(x, Int32).ir_value()\nreturn g(r)",
        ),
        (
            "r = arith.bitcast(T.i32(), x)\nreturn lambda: r.type",
            "r = compat.bitcast(x, Int32).ir_value()\nreturn lambda: r.type",
        ),
        (
            "return 2 * Int32(arith.addi(Int32(i).ir_value(), i))",
            "return 2 * (Int32(Int32(i).ir_value()) + Int32(i))",
        ),
        ("return arith.andi(p, i)", 'return compat.raw(compat.elementwise("andi", p, i))'),
        ("return Int64(arith.extui(T.i64(), i))", 'return compat.elementwise("extui", i, to=Int64)'),
        (
            "return Int32(arith.addi(Int32(i).ir_value(), i, ip=p.start))",
            'return compat.elementwise("addi", Int32(i), i, ip=p.start)',
        ),
        ("nvvm.tcgen05_dealloc(p, i)", "ops.tcgen05_dealloc(compat.pointer(p), i)"),
        ("return [nvvm.ReduxKind.MAX]", "return [compat.enums.ReduxKind.MAX]"),
        (
            'if i:\n    r = llvm.inline_asm(ir.Type.parse("!llvm.struct<(i32, i32)>"), [], "a $0 $1;", "=r,=r")\n'
            "    return Int32(llvm.extractvalue(T.i32(), r, [1]))\nr = [x]\nreturn r",
            'if i:\n    r = inline_ptx("a $0 $1;", outputs=(Int32, Int32), pure=True)\n'
            "    return r[1]\nr = [x]\nreturn r",
        ),
        ("return nvvm.Tcgen05MMACollectorOp", "return compat.CollectorOp"),
        ("g(nvvm.Tcgen05MMACollectorBBuffer.B1)", "g(compat.CollectorBBuffer.B1)"),
        ("return isinstance(x, ir.Value)", "return compat.is_raw(x)"),
        (
            'return llvm.inline_asm(T.i32(), [], "mov.u32 $0, 1;", "=r", has_side_effects=x)',
            'return inline_ptx("mov.u32 $0, 1;", outputs=Int32, pure=not x).ir_value()',
        ),
        (
            'llvm.inline_asm(None, [], "{ .reg .b32 t;", "", has_side_effects=True)',
            'compat.inline_asm("{ .reg .b32 t;", "")',
        ),
        (
            'llvm.inline_asm(None, [i], f"nanosleep.u32 {x};", "r", has_side_effects=True)',
            'compat.inline_asm(f"nanosleep.u32 {x};", "r", i)',
        ),
        (
            'llvm.inline_asm(None, [i], "nanosleep.u32 $0;", "n", has_side_effects=True)',
            'compat.inline_asm("nanosleep.u32 $0;", "n", i)',
        ),
    ],
)
def test_the_converted_text(body, expected):
    conversion = converted(function(body))
    assert (body_of(conversion.source), conversion.left) == (expected, [])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('llvm.inline_asm(None, [], "trap;", "")', "neither a result nor side effects"),
        ('llvm.inline_asm(T.i32(), [], "mov.u32 $0, $1;", "=r")', "names an operand that it does not have"),
        ('llvm.inline_asm(T.i32(), [next(p)], next(p), "=r,r")', "their order would change"),
        ('llvm.inline_asm(T.i32(), [(k := i)], f"{k}", "=r,r")', "order of evaluation"),
        ('llvm.inline_asm(T.i32(), [], "a;", "=r", **p)', "unpacked"),
        ('llvm.inline_asm(T.i32(), [], "a;", "=r", operand_attrs=p)', "`operand_attrs` has no public"),
        ('llvm.inline_asm(T.i32(), [], "a;", "=r", asm_dialect=1)', "dialect"),
        ("return arith.constant(T.i32(), 1, ip=p.start)", "insertion point"),
        ("return arith.addf(Float32(x).ir_value(), x, fastmath=p)", "which member"),
        ("return nvvm.redux_sync(x, p, i)", "which member"),
        ("nvvm.atomicrmw(nvvm.AtomicOpKind.CAS, p, i, b=x)", "swapped its two values"),
        ("return nvvm.mbarrier_arrive(p)", "raw MLIR value"),
        ("nvvm.barrier_cta_sync(i)", "`aligned`"),
        ('return f"{arith.bitcast(T.i32(), x)}"', "inside an f-string"),
        ("return llvm.alloca(p, i, x)", "no public counterpart"),
    ],
)
def test_what_is_not_safe_stays_as_it_is_with_a_reason(body, reason):
    conversion = converted(function(body))
    assert body_of(conversion.source) == body
    (left,) = [each for each in conversion.left if each.before.kind in ("asm", "call")]
    assert reason in left.reason
    assert conversion.source.splitlines()[left.line - 1].strip() == body


@pytest.mark.parametrize(
    "body",
    [
        "t = T.i32()\nif i:\n    t = T.f32()\nreturn arith.bitcast(t, x)",
        "t = T.i32()\nfor _ in p:\n    g(arith.bitcast(t, x))\n    t = T.f32()",
        "t = T.i32()\ng = lambda: arith.bitcast(t, x)\nt = T.f32()",
        "t = T.i32()\nwith p as t:\n    arith.bitcast(t, x)",
        "t = T.i32()\ndef g():\n    nonlocal t\n    t = p\ng()\nreturn arith.bitcast(t, x)",
        "t = ir.VectorType.get([i], T.i32())\ni += 1\nreturn arith.bitcast(t, x)",
        "t = ir.VectorType.get([i], T.i32())\nreturn [arith.bitcast(t, x) for i in p]",
    ],
)
def test_a_type_that_may_have_changed_is_not_guessed(body):
    assert "arith.bitcast(t, x)" in converted(function(body)).source


def test_a_local_name_that_hides_a_private_module_is_not_touched():
    source = f"{IMPORT}def f(llvm):\n    {ASM}\n"
    assert converted(source).source == source.removeprefix(IMPORT)


@pytest.mark.parametrize("clash", ["def inline_ptx(): ...", "def g(inline_ptx): ...", "print(inline_ptx)"])
def test_a_name_that_is_taken_is_imported_under_another(clash):
    source = converted(f"{IMPORT}{clash}\ndef f():\n    {ASM}\n").source
    assert source == (
        f'from cula_core import inline_ptx as cula_inline_ptx\n{clash}\ndef f():\n    cula_inline_ptx("trap;")\n'
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            f"def f():\n    {IMPORT}    {ASM}\n",
            'def f():\n    from cula_core import inline_ptx\n    inline_ptx("trap;")\n',
        ),
        (
            f"if GPU:\n    {IMPORT}    from a import \\\n        b  # why\n{ASM}\n",
            "if GPU:\n    from a import \\\n        b  # why\n"
            '    from cula_core import inline_ptx\ninline_ptx("trap;")\n',
        ),
        (
            f"import cula_core\n{IMPORT}{ASM}",
            'import cula_core\ncula_core.inline_ptx("trap;")',
        ),
        (
            "from cutlass.cutlass_dsl import (\n    dsl_user_op,  # why\n    T,\n    Int32,\n)\n",
            "from cutlass.cutlass_dsl import (\n    dsl_user_op,  # why\n    Int32,\n)\n",
        ),
        ("from cutlass.cutlass_dsl import Int32, T\n", "from cutlass.cutlass_dsl import Int32\n"),
        (f"if TYPE_CHECKING:\n    {IMPORT}", "if TYPE_CHECKING:\n    pass\n"),
        (
            f"import cutlass._mlir.dialects.llvm\ncutlass._mlir.dialects.{ASM}\n",
            'import cutlass\nfrom cula_core import inline_ptx\ninline_ptx("trap;")\n',
        ),
        (
            f"import cutlass\nimport cutlass._mlir.dialects.llvm\ncutlass._mlir.dialects.{ASM}\n",
            'import cutlass\nfrom cula_core import inline_ptx\ninline_ptx("trap;")\n',
        ),
        (
            f"from cutlass import AddressSpace, Int8\n{IMPORT}"
            "p = llvm.inttoptr(llvm.PointerType.get(AddressSpace.smem), i)\n",
            'from cutlass import Int8\nfrom cula_core import compat\np = compat.llvm_pointer(i, "shared")\n',
        ),
        (
            f"from cutlass import AddressSpace\n{IMPORT}"
            "p = llvm.inttoptr(llvm.PointerType.get(AddressSpace.smem), i), AddressSpace\n",
            "from cutlass import AddressSpace\nfrom cula_core import compat\n"
            'p = compat.llvm_pointer(i, "shared"), AddressSpace\n',
        ),
        (
            "from cutlass._mlir import ir\ndef f(a: list[ir.Value]): ...\n@cute.jit\ndef g(a: ir.Value): ...\n",
            "from typing import Any\ndef f(a: list[Any]): ...\n@cute.jit\ndef g(a: object): ...\n",
        ),
    ],
)
def test_imports(before, after):
    assert converted(before).source == after


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (f'{IMPORT}__all__ = ["llvm"]\n', "a string names"),
        ('from cutlass._mlir import ir\ndef f(a: "ir.Value"): ...\n', "a string names"),
        (f"{IMPORT[:-1]}  # noqa: F401\n", "other code may take"),
        (f"try:\n    {IMPORT}except ImportError:\n    OLD = True\n", "tests whether"),
        (f"try:\n    {IMPORT}except ImportError:\n    llvm = None\n{ASM}\n", "more than one way"),
        (f'{IMPORT}NEW = hasattr(llvm, "fence")\n', "still needs it"),
    ],
)
def test_an_import_that_may_be_needed_stays(source, reason):
    conversion = converted(source)
    assert conversion.source == source
    assert reason in conversion.left[0].reason


def test_the_linter_is_told_just_the_uses_that_go():
    source = function(f"{ASM}\nllvm.alloca(p, arith.constant(T.i32(), 1))")
    gone = [each for each in find(source) if (each.line, each.column) in convert.converted(source)]
    assert gone == converted(source).converted
    assert [each.name.rpartition(".")[2] for each in gone] == ["ir", "nvvm", "vector", "inline_asm"]


def test_many_assignments_to_one_name_are_converted():
    source = HEADER + "def f(x):\n" + "    r = arith.bitcast(T.i32(), x)\n    g(Int32(r))\n" * 1000
    assert converted(source).left == []
