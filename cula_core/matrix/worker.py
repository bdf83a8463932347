"""Run the conformance kit inside one build's environment: a request on stdin, JSON lines on stdout."""

import json
import os
import sys
from dataclasses import asdict
from typing import Any, TextIO

from cula_core.errors import CulaError


def main() -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what plugins print must stay out of the results
    try:
        _run(json.load(sys.stdin), channel)
    except CulaError as error:
        sys.exit(str(error))


def _run(request: dict[str, Any], channel: TextIO) -> None:
    from cula_core.dispatch.scope import current_registry
    from cula_core.dsl.target import known_archs
    from cula_core.testing import conform

    registry = current_registry()
    archs = [arch for arch in request["archs"] if arch in known_archs()]
    families = {name: registry.ops[name].family for name in request["ops"] if name in registry.ops}
    print(json.dumps({"families": families, "problems": list(map(str, registry.failures))}), file=channel)
    if archs and families:
        for result in conform(request["backends"], families, archs, coverage=request["coverage"]):
            print(json.dumps(asdict(result)), file=channel)


if __name__ == "__main__":
    main()
