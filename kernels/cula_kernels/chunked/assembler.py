"""The options that keep the chunked kernels in their registers."""

from cula_core.dsl.build import current_build


def assembler_options(*, crowded: bool) -> str:
    """A `crowded` kernel runs out of registers unless ptxas is kept from moving arithmetic far ahead.

    Before 4.6 every chunked kernel does. Before 4.6.2 the level reaches ptxas only as CuTeDSL's own option.
    """
    build = current_build()
    if not crowded and not build.before("4.6"):
        return ""
    return "--opt-level 1" if build.before("4.6.2") else "--ptxas-options=-O1"
