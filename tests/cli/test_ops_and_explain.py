import json

from cutlass import Float32

import cula_core
from cula_core.plugin import Backend, registered


def by_op(result):
    return {entry["op"]: entry for entry in json.loads(result.stdout)}


def test_ops_lists_the_catalogue_for_a_target(cula):
    hopper = by_op(cula("ops", "--arch", " SM90a ", "--backend", "asm", "--json"))
    assert set(hopper) == {op.name for op in cula_core.ops.CATALOGUE}
    assert (hopper["ex2"]["backend"], hopper["ex2"]["family"]) == ("asm", "arithmetic")
    assert (hopper["tcgen05_ld"]["backend"], hopper["tcgen05_ld"]["accepted"]) == (None, [])
    assert "asm" in by_op(cula("ops", "--arch", "sm_100a", "--json"))["tcgen05_ld"]["accepted"]


def test_ops_fits_80_columns_and_cuts_no_name(cula):
    text = cula("OPS").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert {op.name for op in cula_core.ops.CATALOGUE} <= set(text.split())


def test_explain_json_is_the_decision(cula):
    result = cula("explain", "tcgen05_ld", "num=8", "dtype=Float32", "--arch", "sm_100a", "--json")
    decision = cula_core.explain("tcgen05_ld", num=8, dtype=Float32, arch="sm_100a")
    assert json.loads(result.stdout) == decision.to_dict()


def test_explain_applies_the_policy(cula):
    forced = json.loads(cula("explain", "ex2", "--backend", "EX2 = Asm", "--json").stdout)
    assert (forced["backend"], forced["forced"]) == ("asm", True)
    barred = ["--backend", "-cute,-primitives", "--backend", "-asm,-nvvm"]
    assert json.loads(cula("explain", "ex2", *barred, "--json", status=1).stdout)["backend"] is None


def test_explain_gives_the_way_out(cula):
    prose = cula("explain", "tcgen05_ld", "--arch", "sm_120a", status=1).prose
    assert "sm_120a has no tcgen05.ld" in prose
    assert "It exists on sm_100a" in prose


def test_a_reason_is_not_markup(cula):
    backend = Backend("picky", priority=900, api=1)
    backend.declines("ex2", because="[red]no[/blue] :smile:")
    with registered(backend):
        assert "refuses: [red]no[/blue] :smile:" in cula("explain", "ex2").prose
