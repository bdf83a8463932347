"""The options with which the chunked kernels assemble without spills."""

from cula_core.dsl.build import current_build


def assembler_options(*, crowded: bool) -> str:
    """A `crowded` kernel runs out of registers unless ptxas is kept from moving arithmetic far ahead.

    Before 4.6 every chunked kernel does, and the level reaches ptxas only as CuTeDSL's own option.
    """
    if current_build().before("4.6"):
        return "--opt-level 1"
    return "--ptxas-options=-O1" if crowded else ""
