import pickle

import pytest

import cula_core
from cula_core import errors, ops
from tests.support import python


def test_importing_the_package_loads_neither_cutlass_nor_torch():
    done = python(
        "import sys, cula_core; cula_core.CulaError; print({'cutlass', 'torch'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "set()", done.stderr


def test_every_public_name_loads():
    assert all(getattr(cula_core, name) is not None for name in cula_core.__all__)


def test_an_unknown_op_suggests_the_nearest():
    assert not hasattr(ops, "tcgen05_load")
    with pytest.raises(cula_core.CulaError, match="Did you mean 'tcgen05_ld'"):
        ops.tcgen05_load  # noqa: B018


def test_errors_cross_process_boundaries():
    error = errors.UnknownNameError("backend", "asn", ["asm"])
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
