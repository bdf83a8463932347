"""A process of its own for an engine, since one changes torch and Triton as it is imported.

With no card, the engine's own kernels run on Triton's interpreter, and ours on the simulator.
"""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context

import pytest

from tests.source.drift import libraries

DISTANCE = 0.01
"""Each of the two layers may be 0.005 from the exact one."""
PLACES = ["simulated", pytest.param("card", marks=[pytest.mark.gpu, pytest.mark.hardware])]


def assert_alike(report, limit=DISTANCE):
    too_far = {step: error for step, (error, _) in report.items() if not error < limit}
    assert not too_far, too_far


def _start(folder, variables):
    os.environ.update(variables)
    sys.path.insert(0, str(folder))
    warnings.simplefilter("ignore")


def _call(module, function, *arguments):
    return getattr(import_module(module), function)(*arguments)


@contextmanager
def engine(requirement, module, place, **variables):
    """Gives `call(function, *arguments)`, which runs a function of `module` there."""
    if not all(map(find_spec, ("torch", "triton", "transformers", "msgspec"))):
        pytest.skip("needs torch, triton, transformers and tests/engines/requirements.txt")
    variables |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    if place == "simulated":
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    with ProcessPoolExecutor(
        1, get_context("spawn"), _start, (libraries.installed(requirement), variables)
    ) as pool:
        yield lambda *call: pool.submit(_call, module, *call).result(timeout=1200)
