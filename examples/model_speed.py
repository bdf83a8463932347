"""Tokens a second of small, randomly initialised models, with fla's kernels and with ours.

    pip install transformers==5.27.1 flash-linear-attention==0.6.2
    python examples/model_speed.py kimi-linear fla-kda qwen3.5

Nothing is downloaded. The first steps with fla's kernels take a few minutes, in which Triton tunes them.
"""

import argparse
import os
import time
from collections.abc import Callable
from importlib import import_module
from statistics import median
from typing import Any

import torch

import cula_kernels

HEAD_SIZE = 128


def kimi_linear(heads: int, **shared: Any) -> Any:
    transformers = import_module("transformers")
    config = transformers.KimiLinearConfig(
        **shared,
        **_hybrid(shared["num_hidden_layers"], heads),
        linear_num_heads=heads,
        mlp_layer_types=["dense"] * shared["num_hidden_layers"],
    )
    return transformers.KimiLinearForCausalLM(config)


def qwen(heads: int, **shared: Any) -> Any:
    transformers = import_module("transformers")
    config = transformers.Qwen3_5TextConfig(
        **shared,
        **_hybrid(shared["num_hidden_layers"], heads),
        linear_num_key_heads=heads // 2,
        linear_num_value_heads=heads,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def fla_kda(heads: int, **shared: Any) -> Any:
    models = import_module("fla.models")
    return models.KDAForCausalLM(models.KDAConfig(**shared, num_heads=heads))


MODELS = {"kimi-linear": kimi_linear, "fla-kda": fla_kda, "qwen3.5": qwen}


def _hybrid(layers: int, heads: int) -> dict[str, Any]:
    """The last layer has softmax attention."""
    kinds = ["linear_attention"] * (layers - 1) + ["full_attention"]
    return {"layer_types": kinds, "num_attention_heads": heads // 2, "num_key_value_heads": heads // 2}


def build(name: str, layers: int, heads: int) -> Any:
    torch.manual_seed(0)
    width = heads * HEAD_SIZE // 2
    sizes = {
        "vocab_size": 1024,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
    }
    model = MODELS[name](heads, **sizes, pad_token_id=0, bos_token_id=1, eos_token_id=None)
    return model.to("cuda", torch.bfloat16)


def seconds(step: Callable[[], object], rounds: int) -> float:
    """The median, after a first call that compiles."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def measure(model: Any, length: int, batch: int, new_tokens: int) -> dict[str, float]:
    """Tokens a second."""
    text = torch.randint(2, 1024, (1, length), device="cuda")
    prompts = text[:, :32].repeat(batch, 1)

    def train() -> None:
        model.train().zero_grad()
        model(text, labels=text, use_cache=False).loss.backward()

    def read() -> None:
        with torch.no_grad():
            model.eval()(text, use_cache=True)

    def generate() -> None:
        model.eval().generate(prompts, max_new_tokens=new_tokens, do_sample=False)

    return {
        "training": length / seconds(train, 5),
        "prefill": length / seconds(read, 5),
        "generation": batch * new_tokens / seconds(generate, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=MODELS)
    for option, default, meaning in (
        ("--layers", 4, "at least 2"),
        ("--heads", 32, "of the linear attention; an even number"),
        ("--length", 8192, "tokens of a training step and of a prefill"),
        ("--batch", 16, "sequences that generate together"),
        ("--new-tokens", 32, "that each of them generates"),
    ):
        parser.add_argument(option, type=int, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    cula_kernels.fla.enable()
    print(f"Tokens a second on {torch.cuda.get_device_name()}\n{'':24}{'fla':>10}{'ours':>10}")
    for name in options.models:
        model, rates = build(name, options.layers, options.heads), []
        for switch in "01":
            os.environ["FLA_CULA"] = switch
            rates.append(measure(model, options.length, options.batch, options.new_tokens))
        for task, theirs in rates[0].items():
            print(
                f"{f'{name}, {task}':24}{theirs:10.0f}{rates[1][task]:10.0f}{rates[1][task] / theirs:7.2f}x"
            )
        print(cula_kernels.fla.calls(reset=True))


if __name__ == "__main__":
    main()
