"""Some builds accept an assembler option and drop it, and the chunked kernels then spill."""

import cula_core
from cula_kernels.device.ptxas import assembler_options
from cula_kernels.kda.decode import example


def test_the_lower_level_reaches_the_assembler():
    default, lower = (
        cula_core.compile(*example(), arch="sm_90a", options=options).kernels
        for options in ("", assembler_options(crowded=True))
    )
    assert lower != default
