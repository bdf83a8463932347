"""Lint cannot import CuTeDSL, so these tests hold its tables to the build."""

import json
import re
from pathlib import Path

from cula_core import ops
from cula_core.dsl import mlir
from cula_core.dsl.build import current_build
from cula_core.jobs.matrix.builds import BuildName
from cula_core.source.lint.bindings import BINDINGS
from cula_core.source.private import private
from tests.support import python

# The bindings that only some builds have, under one build that has them.
ELSEWHERE = json.loads((Path(__file__).parent / "bindings_by_build.json").read_text())

# Prints what each attribute of each of cutlass's modules really is: a private module's name, or null.
SURVEY = """
import importlib, json, math, sys, types
import cutlass, cutlass.cute, cutlass.pipeline, cutlass.utils
for name in ("cutlass.experimental.primitives", "cutlass.cute.experimental", "cutlass.cute.testing"):
    try:
        importlib.import_module(name)
    except (ImportError, NotImplementedError):
        pass
held = {}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "cutlass" and "._mlir" not in name:
        for key, value in vars(module).items():
            if type(value).__name__.endswith("AutoConvertProxy"):
                value = next(each for each in vars(value).values() if isinstance(each, types.ModuleType))
            if f"{name}.{key}" in sys.modules and not key.startswith("_mlir"):
                value = sys.modules[f"{name}.{key}"]  # as an import sees it, even where a dialect hides it
            if value is math or value is None:  # some builds hold these where others hold a dialect
                continue
            is_private = isinstance(value, types.ModuleType) and "._mlir" in value.__name__
            held[f"{name}.{key}"] = value.__name__ if is_private else None
print(json.dumps(held))
"""


def test_each_binding_leads_to_an_op():
    assert {op for names in BINDINGS.values() for op in names} <= set(ops.__all__)


def test_each_binding_exists_on_some_build():
    build = current_build()
    owed_here = ELSEWHERE.get(str(BuildName(build.version, build.flavour)), [])
    excused = {name for names in ELSEWHERE.values() for name in names} - set(owed_here)
    absent = {name for name in BINDINGS if not hasattr(getattr(mlir, name.split(".")[0]), name.split(".")[1])}
    assert absent - excused == set()


def test_the_reexports_are_those_of_this_build():
    done = python(SURVEY)
    assert done.returncode == 0, done.stderr
    held = json.loads(done.stdout.splitlines()[-1])
    assert any(held.values())

    def plain(name):
        """Without the differences between builds in where a module is defined."""
        return name and re.sub(r"base_dsl\.|_mlir_libs\._cutlass_ir\._mlir\.", "", name)

    seen = {path: plain(getattr(private(path), "name", None)) for path in held}
    assert {path: (seen[path], real) for path, real in held.items() if seen[path] != plain(real)} == {}
