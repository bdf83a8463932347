import ast
from pathlib import Path

from cula_core import ops
from tools import reference


def test_the_reference_pages_are_those_of_the_specs():
    written = {path.name: path.read_text() for path in reference.FOLDER.glob("*.md")}
    assert written == reference.pages(), "run `python tools/reference.py`"


def test_every_op_that_hopper_has_has_a_value_test():
    named = {
        constant.value
        for path in (Path(__file__).parent / "ops").glob("test_*.py")
        for call in ast.walk(ast.parse(path.read_text()))
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("mark.executes")
        for constant in call.args
        if isinstance(constant, ast.Constant)
    }
    on_hopper = {
        op.name for op in ops.CATALOGUE for s in op.samples if "sm_90a" in op.form(op.request(s)).targets
    }
    assert on_hopper - named == set()
