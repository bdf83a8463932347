"""The emulator as a plugin."""

import ast
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import tomlkit

import cula_core
import cula_emulate
from cula_core.pytest_plugin.acceptance import why_idle
from cula_core.testing import conform

OPS = sorted(each.op for each in cula_emulate.backend.implementations)


def test_its_entry_point_is_the_backend():
    project = tomlkit.parse((Path(__file__).parents[2] / "backends/emulate/pyproject.toml").read_text())
    ((name, value),) = project["project"]["entry-points"]["cula.backends"].items()
    assert EntryPoint(name, value, "").load().name == name == "emulate"


def test_it_uses_only_the_public_api():
    sources = Path(cula_emulate.__file__).parent.glob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    names = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    names |= {
        f"{node.module}.{each.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for each in node.names
    }
    used = {name for name in names if name.startswith(("cula_core", "cula_backends"))}
    assert {name for name in used if not name.startswith("cula_core.plugin.")} == {"cula_core.inline_ptx"}


def test_it_serves_only_when_named_and_only_what_hopper_lacks(emulator):
    assert cula_core.explain("mma_sync_block_scale", arch="sm_90a").backend is None
    assert cula_core.explain("mma_sync_block_scale", arch="sm_120a").backend not in (None, "emulate")
    with cula_core.use("emulate"):
        for arch in ("sm_80", "sm_90a", "sm_120a"):
            assert cula_core.explain("mma_sync_block_scale", arch=arch).backend == "emulate"
        assert cula_core.explain("ld_global", num=8, arch="sm_90a").backend == "emulate"
        assert cula_core.explain("ld_global", num=4, arch="sm_90a").backend not in (None, "emulate")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_every_blackwell_form_of_its_ops_compiles(arch, emulator):
    results = list(conform(["emulate"], OPS, [arch]))
    assert sorted({each.op for each in results if each.status == "passed"}) == OPS
    others = {each.reason for each in results if each.status != "passed"}
    unwritten = ("relu=True", "fuse=True", "element=", "shape='m16n8k32'")
    declared = ("only the forms that Hopper lacks", "takes no `rbits`", "PTX 9")
    declared += tuple(f"cannot express {each}" for each in unwritten)
    assert [reason for reason in others if not any(words in reason for words in declared)] == []


def test_the_conformance_run_counts_it_as_serving_on_hopper(emulator):
    assert why_idle("emulate", ["sm_90a"]) is None
