"""Small libraries as text: the linter reads this repository, so their private uses stay in strings."""

import textwrap

import cutlass
from cutlass import cute

from cula_core import compat
from cula_core.source.migrate.convert import convert
from tests.support import build

HEADER = """\
import cutlass
from cutlass import BFloat16, Boolean, Float16, Float32, Int16, Int32, Int64, Uint32, Uint64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, nvvm, vector
from cutlass.cutlass_dsl import T


"""


def function(body, signature="p, i, x, loc=None, ip=None"):
    """A module with `f`, whose `p` is a pointer to Float32, `i` an Int32 and `x` a Float32."""
    return f"{HEADER}def f({signature}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


def body_of(source):
    return textwrap.dedent(source.partition("\ndef f(")[2].partition("\n")[2]).strip()


def converted(source, **options):
    """The conversion of `source`, which a second run must not change."""
    conversion = convert(source, **options)
    assert convert(conversion.source, **options).source == conversion.source
    return conversion


def compiled(source, **settings):
    module = {}
    exec(source, module)

    def body(pointer, word):
        for place, value in enumerate(module["f"](pointer, word, compat.bitcast(word, cutlass.Float32))):
            cute.make_tensor(cute.recast_ptr(pointer + 16 + 2 * place, dtype=type(value)), 1)[0] = value

    return build(body, arch="sm_100a", **settings)


def code(artifact):
    return [kernel.code for kernel in artifact.kernels]
