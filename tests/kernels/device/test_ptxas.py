"""Some builds accept an assembler option and drop it, and the chunked kernels then spill."""

import cula_core
from cula_kernels.device.ptxas import assembler_options
from cula_kernels.kda.decode import example


def test_the_lower_level_that_a_jit_function_carries_reaches_the_assembler():
    function, *arguments = example()
    default = cula_core.compile(function, *arguments, arch="sm_90a").kernels
    function.compile_options = assembler_options(crowded=True)
    assert cula_core.compile(function, *arguments, arch="sm_90a").kernels != default
