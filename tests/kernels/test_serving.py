"""A request's whole life on a pool: prefill in two parts, decode, verify and commit are one recurrence."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.pool_cases import FAMILIES, TOKENS, as_kda, decode, make_call, relative_rms, speculate

pytestmark = pytest.mark.gpu
LIMITS = {torch.float32: 0.005, torch.bfloat16: 0.008}


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def with_long_memory(call):
    """A decay of about 0.99 a token, so that a state lost on the way shows at the end."""
    if "g" not in call:
        return call | {"g_gamma": call["g_gamma"] / 50}
    return call | {"A_log": 0 * call["A_log"], "dt_bias": call["dt_bias"] - 3}


@pytest.mark.parametrize(
    ("pool_dtype", "by_channel"), [(torch.float32, False), (torch.bfloat16, True)], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family=["kda", "lightning"], pool_dtype=torch.bfloat16)
def test_two_requests_that_start_from_checkpoints(family, pool_dtype, by_channel):
    torch.manual_seed(0)
    call = make_call(2, 1, 2, family=family, length=80, slots=7, pool_dtype=pool_dtype, by_channel=by_channel)
    call = with_long_memory(call) | {"null_slot": 0, "indices": integers([5, 3])}
    pool, before = call["state"], call["state"].clone()
    expected_o, expected_pool = pool_cases.reference(call | {"state": torch.zeros_like(pool)})
    o = torch.full_like(call["v"], torch.nan)

    def tokens(start, stop):
        return call | {name: call[name][:, start:stop] for name in call.keys() & TOKENS}

    def prefill(start, stop, slots, **options):
        """A third row is padding."""
        length = stop - start
        packed = pool_cases.packed(tokens(start, stop), [length] * 2, spare=1)
        packed |= {
            "indices": integers([*slots, 0]),
            "cu_seqlens": integers([0, length, 2 * length, 2 * length + 1]),
        }
        result = getattr(cula_kernels, f"{family}_prefill")(**packed, **options)
        assert not result[0, -1].any()
        o[:, start:stop] = result[0, :-1].unflatten(0, (2, -1))

    fresh = {"has_state": torch.zeros(3, dtype=torch.bool, device="cuda")}
    kept = {
        "checkpoint_offsets": integers([[32], [32], [0]]),
        "checkpoint_indices": integers([[5], [3], [0]]),
    }
    prefill(0, 41, [1, 2], **fresh, **kept)
    prefill(32, 70, [5, 3])
    for t in range(70, 73):
        o[:, t : t + 1] = decode(**tokens(t, t + 1))
    o[:, 73:77] = speculate(**tokens(73, 79), counts=integers([4, 4]))[:, :4]
    for t in range(77, 80):
        o[:, t : t + 1] = decode(**tokens(t, t + 1))

    errors = [relative_rms(x, y) for x, y in ((o, expected_o), (o[:, 70:], expected_o[:, 70:]))]
    errors += [relative_rms(pool[slot], expected_pool[slot]) for slot in (5, 3)]
    print(f"{family} on {pool_dtype}: the largest error is {max(errors):.4f}")
    assert max(errors) < LIMITS[pool_dtype]
    assert torch.equal(pool[[0, 4, 6]], before[[0, 4, 6]])


@pytest.mark.hardware
@pytest.mark.parametrize("memory", ["short", "long"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_bf16_pool_drifts_as_rounding_alone_does(family, memory):
    """After 4,096 steps, beside the float64 recurrence with its state rounded to bf16 after each."""
    torch.manual_seed(0)
    call = make_call(1, 4, 4, family=family, length=4096, slots=1, pool_dtype=torch.bfloat16)
    call = with_long_memory(call) if memory == "long" else call
    q, k, v = (call[name].double() for name in "qkv")
    if family != "lightning":
        k = torch.nn.functional.normalize(k, dim=3)
    decays = prefill_cases._log_decay(as_kda(call), q).exp()[0]
    states = call["state"].double().repeat(2, 1, 1, 1)
    for t in range(4096):
        decode(**call | {name: call[name][:, t : t + 1] for name in call.keys() & TOKENS})
        states, key, u = states * decays[t, :, None], k[0, t, :, None], v[0, t, :, :, None]
        if family != "lightning":
            u = call["beta"][0, t, :, None, None].double().sigmoid() * (u - states @ key.mT)
        states = states + u * key
        states[1] = states[1].bfloat16()
    ours, rounding = (relative_rms(each, states[0]) for each in (call["state"][0], states[1]))
    print(f"{family}, {memory} memory: drift {ours:.4f}, and {rounding:.4f} from rounding alone")
    assert ours < 1.05 * rounding
