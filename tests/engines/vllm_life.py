"""The life of a few requests, on a layer that our plugin serves and on a stock one. It runs in vLLM's process."""

from pkgutil import resolve_name
from unittest import mock

import torch

from tests.engines import host
from tests.engines.host import DEVICE, DTYPE, distance
from tests.engines.vllm_rig import MODELS, PADDING, PREFIX, Layer, Row, op_registry_oot, set_forward_context

A, B, C, CACHED = 1, 5, 9, 13
"""Slots. A request with draft tokens also has the three after its own."""

START = {
    "two prompts": [Row(A, 0, 70, checkpoint=(64, CACHED)), Row(B, 0, 5)],
    "a prefix-cache hit beside decodes": [Row(A, 70, 1), Row(B, 5, 1), Row(C, 64, 9)],
    "decodes beside padding": [Row(C, 73, 1), Row(A, 71, 1), Row(B, 6, 1), PADDING],
}
DRAFTS = {
    "drafts": [Row(A, 72, 4, accepted=1), Row(B, 7, 3, accepted=1)],
    "some rejected, and a slot reused": [Row(A, 74, 4, accepted=2), Row(B, 10, 4, accepted=3), Row(C, 0, 6)],
    "drafts beside padding": [Row(B, 11, 2, accepted=1), Row(A, 78, 4, accepted=4), PADDING],
}
DECODES = {f"decode {i}": [Row(A, 72 + i, 1), Row(B, 7 + i, 1)] for i in range(9)} | {
    "a slot reused": [Row(A, 81, 1), Row(B, 16, 1), Row(C, 0, 15)],
    "and its first decode": [Row(C, 15, 1), PADDING],
}


def hidden(tokens):
    return torch.randn(tokens, 64, generator=torch.Generator().manual_seed(tokens)).bfloat16().to(DEVICE)


def started(model, arch="sm_90a", **settings):
    """A layer after vLLM's start-up, and what the plugin logged."""
    with host.log_of("vllm") as log:
        layer = Layer(model, **settings)
        with host.on_card(arch):
            layer.forward(hidden(96), None)
            layer.bind()
    return layer, log


def take(layer, name, rows):
    """The outputs of each of a step's requests."""
    if "hit" in name:
        for states in layer.layer.kv_cache[:2]:
            states[C] = states[CACHED]
    count, metadata = sum(row.new for row in rows), layer.metadata(rows)
    x = hidden(count + rows.count(PADDING))

    def run():
        return layer.forward(x, metadata)

    if not layer.is_ours:
        o = run()
    else:
        with host.on_card():
            o = run() if metadata.num_prefills else host.replayed(run, [layer.pages])
    if getattr(metadata, "recoverssm_commit", None):
        metadata.commit_recoverssm_state(torch.tensor([2] * len(rows), dtype=torch.int32, device=DEVICE))
    return o[:count].split([row.new for row in rows])


def live(model, settings, stock_dtype=DTYPE):
    """For each step, the furthest that an output or a slot is from stock, and our functions that ran. And the log."""
    (ours, log), stock = (
        started(model, **settings),
        Layer(model, is_stock=True, **settings | {"dtype": stock_dtype}),
    )
    stock.bind()
    has_rings, report = len(stock.layer.kv_cache) > 2, {}
    for name, rows in (START | (DRAFTS if settings.get("drafts") else DECODES)).items():
        with host.our_calls() as calls:
            o = take(ours, name, rows)
        errors = list(map(distance, o, take(stock, name, rows)))
        for place, (a, b) in enumerate(zip(ours.layer.kv_cache[:2], stock.layer.kv_cache[:2], strict=True)):
            slots = range(1, len(a))
            if (
                has_rings and place
            ):  # a state is then whole only after a prompt, and where the prefix cache takes it
                slots = [
                    CACHED,
                    *(row.slot for row in rows if row.new > 1 or (row.known + row.new) % 16 == 0),
                ]
            errors += [distance(a[slot], b[slot]) for slot in slots if slot]
        report[name] = max(errors), calls
    return report, log


def handed_back(model, arch, settings):
    """What the plugin logs for a layer that it cannot serve, our functions that ran, and how far it is from stock."""
    (ours, log), stock = started(model, arch, **settings), Layer(model, is_stock=True, **settings)
    stock.bind()
    with host.our_calls() as calls:
        outputs = [take(each, "", [Row(A, 9, 1), Row(B, 5, 1)])[0] for each in (ours, stock)]
    return log, calls, distance(*outputs)


def kernels_after_start_up(model, settings):
    """The kernels that a life looks up, and that start-up did not."""
    from cula_kernels.runtime import entry
    from cula_kernels.runtime.launch import Card

    keys, launcher = [], Card.launcher
    entry.prepared_calls.clear()
    with mock.patch.object(Card, "launcher", lambda card, *key: keys.append(key) or launcher(card, *key)):
        layer, _ = started(model, **settings)
        rehearsed = set(keys)
        for name, rows in (START | (DRAFTS if settings.get("drafts") else DECODES)).items():
            take(layer, name, rows)
    return [kernel.__name__ for kernel, *_ in set(keys) - rehearsed], len(rehearsed)


def scratch_bytes(model):
    """The most scratch memory that a call took at start-up, and in a life whose steps are no larger."""
    from cula_kernels.runtime.chunked import Sweeps

    sizes, allocate = [], Sweeps.allocate
    with mock.patch.object(Sweeps, "allocate", lambda *each: sizes.append(each[1][1]) or allocate(*each)):
        layer, _ = started(model)
        at_start = max(sizes)
        sizes.clear()
        take(layer, "", [Row(1 + i, 0, 12, checkpoint=(4, 9 + i % 7)) for i in range(7)] + [Row(8, 0, 12)])
        take(layer, "", [Row(A, 0, 96, checkpoint=(64, CACHED))])
    return at_start, max(sizes)


def is_invariant():
    """Whether a prompt's bits are the same alone, and in two parts beside other requests."""
    results = []
    with mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True, create=True):
        for steps in ([[Row(A, 0, 150)]], [[Row(B, 3, 1), Row(A, 0, 64)], [Row(C, 0, 40), Row(A, 64, 86)]]):
            layer, _ = started("qwen3.5", mamba_ssm_cache_dtype="float32")
            x = torch.randn(150, 516, generator=torch.Generator().manual_seed(0)).to(DEVICE, DTYPE)
            parts = []
            for rows in steps:
                tokens = torch.cat([x[row.known : row.known + row.new] for row in rows])
                out, metadata = tokens.new_empty(len(tokens), 2, 128), layer.metadata(rows)
                with host.on_card(), set_forward_context({PREFIX: metadata}, layer.config):
                    layer.layer._forward_core(*tokens.split([512, 2, 2], 1), out)
                parts.append(out[-rows[-1].new :])
            results.append((torch.cat(parts), layer.layer.kv_cache[1][A]))
    return all(map(torch.equal, *results))


def log_for_a_class_of_its_own(name):
    """Of a subclass that the plugin does not know, or of a known class that another plugin has replaced."""
    stock = resolve_name(MODELS["kimi"][0])
    other = type(name, (stock,), {})
    with host.log_of("vllm") as log, mock.patch.dict(op_registry_oot, {stock.__name__: other}):
        asked = other if name == "Unknown" else stock
        built = type(asked.__new__(asked))
    return log, built is other


def build_with_a_renamed_method():
    def renamed(self, x): ...

    stock = resolve_name(MODELS["kimi"][0])
    with (
        mock.patch.dict(op_registry_oot, clear=True),
        mock.patch.object(stock, "_forward", renamed),
    ):
        Layer("kimi")


def weights_loaded_later_count():
    """How far Ling's layer is from stock, after new weights for one convolution have been loaded into both."""
    (ours, _), stock = started("ling-3"), Layer("ling-3", is_stock=True)
    stock.bind()
    for each in (ours, stock):
        each.layer.k_conv1d.weight.data.neg_()
    return distance(*(take(each, "", [Row(A, 9, 1)])[0] for each in (ours, stock)))


def where_the_switch_counts():
    """Whether it is in the key of vLLM's compiled graphs, and among the variables that Ray's workers get."""
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    return "CULA_VLLM" in envs.compile_factors(), "CULA_VLLM" in get_env_vars_to_copy()
