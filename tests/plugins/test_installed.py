"""The guide's plugin, installed: chosen, forced, compared, and broken in every way."""

import pytest
from cutlass import Float32

from cula_core import explain, fingerprint, ops, use
from cula_core.dispatch.scope import current_registry
from cula_core.errors import PluginError, UnsupportedError
from cula_core.plugin import Backend, registered
from tests.support import build, served

END = '"pure"\n    )\n'
FAULTS = {
    "import": ("from cutlass", "import nowhere\nfrom cutlass", "No module named 'nowhere'"),
    "syntax": ("def brev(", "def brev((", "SyntaxError"),
    "exit": ("backend = ", "raise SystemExit(3)\nbackend = ", "SystemExit: 3"),
    "base exception": ("backend = ", "raise BaseException('odd')\nbackend = ", "BaseException: odd"),
    "not a backend": (END, END + "backend = 3", "is a int, not a Backend"),
    "api": ("api=1", "api=2", "plugin API 2"),
    "signature": ("*, ftz:", "*, fzt:", "takes `fzt`"),
    "op twice": (END, END + "backend.implements()(ex2)", "implements ex2 twice"),
    "op name taken": ("def brev(", "def shfl(", "shfl, but that name is taken"),
    "unhashable op": (END, END + "backend.implements(['lg2'])(ex2)", "registering it raised TypeError"),
    "no function": (END, END + "backend.implements('lg2')(None)", "NoneType, not a function"),
    "no predicate": ("refuse=hopper_only", "refuse='sm_90a'", "is a str, not a function"),
    "predicate signature": ("hopper_only(call: Call)", "hopper_only()", "must take (call)"),
    "general signature": (END, END + "backend.implements_rest()(ex2)", "must take (call, operands)"),
    "bare declares": ("declares(Sample(Int32))", "declares", "write @backend.declares(Sample"),
    "targets": ("targets.ALL", "{'hopper'}", "not a set of names"),
    "effect": ('effect="pure"', 'effect="Pure"', "its effect 'Pure'"),
    "template": ("$result, $x", "$result, $y", "its PTX names $y"),
    "resolves on import": (END, END + "import cula_core; cula_core.explain('ex2')", "while it is imported"),
}
OTHER = "from cula_core.plugin import Backend\nbackend = Backend({!r}, priority=1, api=1)\n"


def exponential(pointer, word):
    ops.st_global(pointer, ops.ex2(Float32(word)))


def answer(decision, backend):
    return next(each.reason for each in decision.candidates if each.backend == backend)


def test_it_is_chosen_forced_and_compared(site, cula):
    site.install_example()
    assert cula("explain ex2 --arch sm_90a")["backend"] == "example"
    assert cula("explain ex2 --arch sm_100a")["backend"] == "cute"
    assert cula("explain brev --arch sm_100a")["backend"] == "asm"
    assert "sm_90a only" in cula("explain ex2 --arch sm_100a --backend ex2=example", status=1)["reason"]
    assert ("ex2", "example") in served(build(exponential, backend="ex2=example"))
    assert cula("compare ex2 --arch sm_90a --backend ex2=example --backend ex2=asm")["sass_identical"] is True


@pytest.mark.parametrize("fault", FAULTS)
def test_a_plugin_that_does_not_load_costs_only_itself(site, caplog, fault):
    old, new, cause = FAULTS[fault]
    site.install("zeta", OTHER.format("zeta") + "backend.implements('lg2')(lambda x: x)", zeta="backend")
    site.install_example(old, new)
    decision = explain("ex2", arch="sm_90a")
    assert decision.backend == "cute"
    assert "did not load from cula-example" in answer(decision, "example")
    assert cause in answer(decision, "example")
    with use("zeta"):
        assert explain("lg2", arch="sm_90a").backend == "zeta"
    (warning,) = caplog.messages
    assert "cula-example 1.0" in warning


@pytest.mark.parametrize("policy", ["-example", " Example ", "lg2=example", "brev=example"])
def test_a_policy_may_name_a_broken_plugin(site, monkeypatch, policy):
    site.install_example(*FAULTS["import"][:2])
    monkeypatch.setenv("CULA_BACKEND", policy)
    assert ("ex2", "cute") in served(build(exponential))


def test_forcing_a_broken_plugin_fails_with_its_reason(site):
    site.install_example(*FAULTS["import"][:2])
    with pytest.raises(UnsupportedError, match=r"forces example.*cula-example.*'nowhere'"):
        build(exponential, backend="ex2=example")


def test_malformed_metadata_costs_only_its_distribution(site):
    (site.install("aaa", "") / "entry_points.txt").write_text("[cula.backends]\nno equals sign\n")
    site.install_example()
    assert explain("ex2", arch="sm_90a").backend == "example"
    assert [failure.origin.distribution for failure in current_registry().failures] == ["aaa"]


@pytest.mark.parametrize(("name", "owner"), [("asm", "cula-core"), ("example", "cula-example")])
def test_a_repeated_name_stays_with_its_owner(site, name, owner):
    site.install_example()
    site.install("zeta", OTHER.format(name), **{name: "backend"})
    (failure,) = current_registry().failures
    assert str(failure).endswith(f"of zeta 1.0 did not load: {owner} already has a backend of that name")
    with use(f"ex2={name}"):
        assert explain("ex2", arch="sm_90a").backend == name


def test_a_rejected_plugin_keeps_no_name_from_another(site):
    site.install("aaa", OTHER.format("example") + "backend.implements('ex2')(lambda y: y)", example="backend")
    site.install_example()
    assert explain("ex2", arch="sm_90a").backend == "example"
    assert [failure.origin.distribution for failure in current_registry().failures] == ["aaa"]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit", "SystemExit"),
        ("raise type('Mute', (Exception,), {'__str__': None})", "Mute"),
        ("call.modifiers['ftz'] = True", "TypeError"),
    ],
)
def test_a_predicate_that_raises_has_refused_and_is_logged_once(site, caplog, statement, cause):
    site.install_example("    return None if", f"    {statement}\n    return None if")
    assert cause in answer(explain("ex2", ftz=True, arch="sm_90a"), "example")
    artifact = build(exponential)
    assert ("ex2", "cute") in served(artifact)
    assert "ex2.approx.f32" in artifact.ptx
    (warning,) = caplog.messages
    assert "'example'" in warning


def test_an_implementation_that_raises_is_named(site):
    site.install_example("    instruction =", "    1 / 0\n    instruction =")
    with pytest.raises(PluginError, match=r"'example' failed in ex2.*ZeroDivisionError.*=-example"):
        build(exponential)


def test_doctor_shows_each_fault_with_its_distribution(site, cula):
    site.install_example("call.arch", "call.architecture")
    site.install("absent", "import nowhere", absent="backend")
    site.install(
        "signed", OTHER.format("signed") + "backend.implements('ex2')(lambda y: y)", signed="backend"
    )
    site.install("twin", OTHER.format("asm"), asm="backend")
    problems = [f"{each['what']} {each['advice']}" for each in cula("doctor", status=1)["problems"]]
    causes = {"absent": "nowhere", "signed": "`y`", "twin": "already has", "cula-example": "architecture"}
    for distribution, cause in causes.items():
        assert any(distribution in problem and cause in problem for problem in problems)


def test_the_fingerprint_follows_a_plugins_files(site):
    prints = [fingerprint("sm_90a")]
    site.install_example()
    prints.append(fingerprint("sm_90a"))
    site.install_example("sm_90a", "sm_80")
    prints.append(fingerprint("sm_90a"))
    for text in ("ex2.approx.f32", "lg2.approx.f32"):
        (site.path / "cula_example/template.ptx").write_text(text)
        site.restart()
        prints.append(fingerprint("sm_90a"))
    assert len(set(prints)) == 5
    (site.path / "cula_example/.template.ptx.swp").write_text("an editor's")
    site.restart()
    assert fingerprint("sm_90a") == prints[-1]


def test_the_fingerprint_tells_registered_backends_of_one_source_apart():
    def fingerprint_with(factor):
        backend = Backend("scaled", priority=1, api=1)
        backend.implements("ex2")(lambda x: x * factor)
        with registered(backend):
            return fingerprint("sm_90a")

    assert fingerprint_with(1) != fingerprint_with(2)
