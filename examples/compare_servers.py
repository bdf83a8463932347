"""Compare two runs of a vLLM or SGLang server: the same prompts, with cula's plugin and without it.

    python examples/compare_servers.py record http://localhost:8000 prompts.txt stock.json
    python examples/compare_servers.py record http://localhost:8000 prompts.txt cula.json
    python examples/compare_servers.py compare stock.json cula.json

It needs only Python, and speaks the OpenAI protocol for completions.
"""

import argparse
import json
import sys
import time
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

VERSION = 1
"""Of a record's format."""


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urlopen(request, timeout=3600) as response:
            return json.load(response)
    except HTTPError as error:
        with error:
            sys.exit(f"{url} answered {error.code}: {error.read().decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"{url} did not answer: {error}")


def record(server: str, prompts: Path, output: Path, tokens: int) -> None:
    """All the prompts go in one request, and are continued greedily."""
    lines = [line for line in prompts.read_text("utf-8-sig").splitlines() if line.strip()]
    if not lines:
        sys.exit(f"{prompts} has no prompt; write one on each line")
    api = server.strip().rstrip("/").removesuffix("/v1") + "/v1"
    settings = {"model": ask(f"{api}/models")["data"][0]["id"], "max_tokens": tokens}
    settings |= {"temperature": 0, "logprobs": 1, "ignore_eos": True}
    # The warm-up has other first tokens, so that it leaves the prefix cache nothing of use.
    ask(f"{api}/completions", settings | {"prompt": [f"Warm up. {line}" for line in lines]})
    start = time.perf_counter()
    answer = ask(f"{api}/completions", settings | {"prompt": lines})
    seconds = time.perf_counter() - start
    choices = [each["logprobs"] for each in sorted(answer["choices"], key=lambda each: each["index"])]
    saved = {
        "version": VERSION,
        "asked": settings | {"prompt": lines},
        "tokens_per_second": answer["usage"]["completion_tokens"] / seconds,
        "answers": [list(zip(each["tokens"], each["token_logprobs"], strict=True)) for each in choices],
    }
    output.write_text(json.dumps(saved))


def load(path: Path) -> Any:
    saved = json.loads(path.read_bytes())
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        sys.exit(f"{path} is not a record of version {VERSION}")
    return saved


def compare(before: Path, after: Path) -> None:
    """Once two answers have chosen different tokens, their later ones cannot be compared."""
    old, new = load(before), load(after)
    if old["asked"] != new["asked"]:
        sys.exit(f"{before} and {after} differ in their prompts, their model or their --tokens")
    pairs = list(zip(old["answers"], new["answers"], strict=True))
    shared = [list(takewhile(lambda ab: ab[0][0] == ab[1][0], zip(*pair, strict=False))) for pair in pairs]
    gaps = [abs(a[1] - b[1]) for tokens in shared for a, b in tokens]
    alike = sum(len(tokens) == len(a) == len(b) for tokens, (a, b) in zip(shared, pairs, strict=True))
    print(f"Answers with the same tokens: {alike} of {len(pairs)}")
    print(f"Tokens before the answers part: {len(gaps)} of {sum(map(len, old['answers']))}")
    if gaps:
        print(f"Their log-probabilities differ by {fmean(gaps):.4f} on average, and {max(gaps):.4f} at most")
    rates = old["tokens_per_second"], new["tokens_per_second"]
    print(f"Tokens a second: {rates[0]:,.0f} and {rates[1]:,.0f}, a ratio of {rates[1] / rates[0]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording = commands.add_parser("record", help="ask a server, and save its answers")
    recording.add_argument("server", help="its address")
    recording.add_argument("prompts", type=Path, help="a file with one prompt on each line")
    recording.add_argument("output", type=Path)
    recording.add_argument("--tokens", type=int, default=256, help="to generate for each prompt")
    recording.set_defaults(run=record)
    comparing = commands.add_parser("compare", help="compare two saved runs")
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.set_defaults(run=compare)
    given = vars(parser.parse_args())
    try:
        given.pop("run")(**given)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
