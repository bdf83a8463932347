import json

from cula_core import ops
from tools import reference


def test_the_reference_pages_are_those_of_the_specs():
    written = {path.name: path.read_text() for path in reference.FOLDER.glob("*.md")}
    assert written == reference.pages(), "run `python tools/reference.py`"


def test_every_op_that_hopper_has_was_executed():
    executed = json.loads(reference.EXECUTED.read_text())["ops"]
    on_hopper = {
        op.name for op in ops.CATALOGUE for s in op.samples if "sm_90a" in op.form(op.request(s)).targets
    }
    # One kills the CUDA context, and the others need several GPUs.
    on_hopper -= {"trap", "multimem_ld_reduce", "multimem_red", "multimem_st"}
    assert executed.keys() == on_hopper, "docs/development.md says how to run the value tests and record them"


def test_no_op_is_compiled_only():
    record = json.loads(reference.EXECUTED.read_text())
    assert {op.name for op in ops.CATALOGUE} <= {*record["ops"], *record["simulated"]}
