import pytest
from cutlass import Int32

from cula_core import explain, fingerprint, ops, record, supports, use
from cula_core.errors import ArgumentError, UnsupportedError
from cula_core.plugin import Backend, registered
from tests.support import build, python, served


def chosen(op="tcgen05_ld"):
    return explain(op, arch="sm_100a").backend


def test_the_highest_priority_wins_and_every_candidate_has_a_reason():
    decision = explain("tcgen05_ld", arch="sm_100a")
    assert (decision.backend, decision.forced) == ("cute", False)
    assert [each.backend for each in decision.candidates] == ["cute", "primitives", "asm", "nvvm"]
    assert decision.candidates[2].reason == "accepts, but cute ranks higher"


@pytest.mark.parametrize(
    ("policy", "backend"),
    [
        ("asm", "asm"),
        ("\ufeff ASM ,\r\n", "asm"),
        ("asm,cute", "asm"),
        ("-cute,-primitives", "asm"),
        ("tcgen05_* = Asm", "asm"),
        ("tcgen05.ld=asm", "asm"),
        ("asm,tcgen05_ld=cute", "cute"),
        ("tcgen05_ld=cute,*=asm", "cute"),
        ("tcgen05_l*=cute,tcgen05_*=asm", "cute"),
        ("-cute,tcgen05_ld=cute", "cute"),
        ("ex2=asm", "cute"),
    ],
)
def test_the_most_specific_item_wins(policy, backend):
    with use(policy):
        assert chosen() == backend


@pytest.mark.parametrize(
    ("outer", "inner", "backend"),
    [
        ("asm", "cute", "cute"),
        ("-cute", "cute", "cute"),
        ("tcgen05_ld=cute", "asm", "asm"),
        ("tcgen05_ld=cute", "-cute,-primitives", "asm"),
        ("asm", "ex2=cute", "asm"),
    ],
)
def test_an_inner_setting_wins(monkeypatch, outer, inner, backend):
    with use(outer), use(inner):
        assert chosen() == backend
    monkeypatch.setenv("CULA_BACKEND", outer)
    with use(inner):
        assert chosen() == backend


def test_a_preference_falls_back_and_says_so():
    with use("cute,asm"):
        decision = explain("tcgen05_fence", arch="sm_100a")
    assert decision.backend == "asm"
    assert "fell back from cute: CuTe has no public call" in decision.reason


def test_a_forced_backend_that_cannot_serve_fails_with_its_reason():
    with pytest.raises(
        UnsupportedError, match=r"forces cute, which refuses: CuTe has no public call.*Force .*asm"
    ):
        build(
            lambda pointer, word: ops.tcgen05_fence("after_thread_sync"), "sm_100a", backend="tcgen05_*=cute"
        )


def test_barring_every_able_backend_says_which_to_allow():
    with pytest.raises(UnsupportedError, match=r"bars every backend that accepts it\. Allow asm"):
        build(lambda pointer, word: ops.reg_fence((word,)), backend="-asm")


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("primitive", r"Unknown backend 'primitive' in use\(\)\. Did you mean 'primitives'"),
        ("tcgen5_ld=asm", "Unknown op 'tcgen5_ld'.*Did you mean 'tcgen05_ld'"),
        ("nothing_*=asm", "Unknown op"),
        ("ex2=", "Cannot read 'ex2='"),
        ("asm,-asm", "both preferred and barred"),
        ("ex2=asm,ex2=cute", "forced to both"),
        ("asm," * 20_000, "longer than the limit"),
        (None, "A policy is a str"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_policy_is_an_error(policy, cause):
    with pytest.raises(ArgumentError, match=cause), use(policy):
        pass


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("CULA_BACKEND", "asn")
    with pytest.raises(ArgumentError, match="'asn' in CULA_BACKEND"):
        chosen()


def test_use_and_record_work_inside_a_kernel():
    def body(pointer, word):
        with use("asm"), record() as inner:
            loaded = ops.ld_global(pointer)
        ops.st_global(pointer + 1, loaded)
        assert [decision.op for decision in inner] == ["ld_global"]

    assert served(build(body)) == {("ld_global", "asm"), ("st_global", "cute")}


@pytest.mark.parametrize(("arch", "stores"), [("sm_90a", 2), ("sm_120a", 1)])
def test_supports_lets_a_kernel_choose_a_form(arch, stores):
    def body(pointer, word):
        step = 8 if supports(ops.st_global, type(pointer.toint()), (Int32,) * 8) else 4
        for start in range(0, 8, step):
            ops.st_global(pointer + start, (word,) * step)

    artifact = build(body, arch)
    assert artifact.ptx.count("st.global") == len(artifact.decisions) == stores


def test_explain_fills_in_what_is_omitted():
    decision = explain("mma_sync", arch="sm_80", atype="tf32", shape="m16n8k4")
    assert decision.instruction == "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32"
    assert explain("tcgen05_ld", arch="sm_90a").backend is None
    with pytest.raises(ArgumentError, match="3 is not one of"):
        supports("tcgen05_ld", num=3)


def test_the_fingerprint_follows_target_policy_and_backends(monkeypatch):
    prints = [fingerprint("sm_90a"), fingerprint("sm_100a")]
    with use("asm"):
        prints.append(fingerprint("sm_90a"))
    with registered(Backend("extra", priority=1, api=1)):
        prints.append(fingerprint("sm_90a"))
    assert len(set(prints)) == 4
    monkeypatch.setenv("CULA_BACKEND", " ASM ")
    assert fingerprint("SM90a") == prints[2]
    assert python("import cula_core; print(cula_core.fingerprint('sm_90a'))").stdout.strip() == prints[2]


@pytest.mark.parametrize(("level", "lines"), [("", 0), (" INFO ", 1), ("debug", 4)])
def test_the_log_gives_each_distinct_choice_once(level, lines):
    code = (
        "from cula_core import ops; from tests.support import build\n"
        "build(lambda p, w: [ops.reg_fence((w,)) for _ in range(3)], backend='cute')"
    )
    log = python(code, CULA_LOG=level).stderr.splitlines()
    assert len(log) == lines, log
    assert all("asm (highest priority that accepts; fell back from cute" in line for line in log[:1])


def test_a_bad_log_level_is_an_error(monkeypatch):
    monkeypatch.setenv("CULA_LOG", "loud")
    with pytest.raises(ArgumentError, match="CULA_LOG is 'loud'"):
        build(lambda pointer, word: ops.reg_fence((word,)))
