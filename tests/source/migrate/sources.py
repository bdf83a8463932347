"""Small libraries as text: the linter reads this repository, so their private uses stay in strings."""

import textwrap

from cula_core.source.migrate.convert import convert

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
