import pytest

from cula_core.source.lint import screen
from cula_core.source.lint.search import ALWAYS_PARSED, find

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
    "line", ["from cutlass import (a,", "# from cutlass import (", "from cutlass import (a, # ("]
)
def test_unclosed_imports_are_scanned_once(line):
    text = f"{line}\n" * 20_000
    assert len(screen._FROM_IMPORT.findall(text)) == 1
    assert find(f'"""{text}"""\nfrom cutlass.cutlass_dsl import T\n')[0].line == 20_002
