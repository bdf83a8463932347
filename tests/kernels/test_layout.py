"""What keeps `cula_kernels` easy to read and to extend, and possible to write outside this repository."""

import ast
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import cula_core
import cula_core.plugin
import cula_kernels
from tests.support import python

ROOT = Path(cula_kernels.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in sorted(ROOT.rglob("*.py"))}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}
SHARED = ("device/", "runtime/", "chunked/", "recurrent/", "speculative/")
RELEASED_TARGETS = {
    "kda.decode": "example recurrent verify commit",
    "kda.prefill": "example",
    "kda.backward.kernel": "sweep_example gradient_example",
    "lightning.decode": "example recurrent verify",
    "lightning.prefill": "example",
    "blackwell.nvfp4": "example",
    "blackwell.tiles": "masked_smem masked_tmem stationary_tf32 stationary_f16",
}


def nodes(kind):
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


@pytest.mark.parametrize("module", RELEASED_TARGETS)
def test_the_released_targets_keep_their_names(module):
    for name in RELEASED_TARGETS[module].split():
        assert callable(getattr(import_module(f"cula_kernels.{module}"), name)()[0])


def test_only_public_names_of_the_core_are_used():
    used = [
        (node.module, alias.name)
        for _, node in nodes(ast.ImportFrom)
        for alias in node.names
        if node.module.startswith("cula_core")
    ]
    used += [
        ("cula_core", node.attr) for _, node in nodes(ast.Attribute) if ast.unparse(node.value) == "cula_core"
    ]
    assert {module for module, _ in used} == {"cula_core", "cula_core.errors", "cula_core.plugin"}
    assert [(module, name) for module, name in used if name not in import_module(module).__all__] == []


def test_device_code_imports_no_torch():
    host = ("runtime/", "api.py", "fla.py", "integrations/")
    modules = [name[:-3].replace("/", ".") for name in SOURCES if not any(part in name for part in host)]
    imports = "".join(f"import cula_kernels.{name}\n" for name in modules)
    done = python(f"import sys\nsys.modules['torch'] = sys.modules['tvm_ffi'] = None\n{imports}")
    assert done.returncode == 0, done.stderr


def test_pytest_rewrites_no_assert_of_device_code():
    """It would in an ordinary install, because we have a plugin. The cache would then see other code."""
    files = {name for name, _ in nodes(ast.Assert) if not name.startswith("runtime/")}
    assert [name for name in files if "PYTEST_DONT_REWRITE" not in ast.get_docstring(TREES[name])] == []


def test_shared_code_knows_no_recurrence_by_name():
    named = re.compile(r"kda|lightning|g_gamma|a_log|lower_bound", re.IGNORECASE)
    assert [name for name, text in SOURCES.items() if name.startswith(SHARED) and named.search(text)] == []


def test_no_name_is_defined_twice_or_taken_from_the_core():
    homes = defaultdict(
        list, {name: ["the core"] for name in (*cula_core.__all__, *cula_core.plugin.__all__)}
    )
    for file, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
                homes[node.name].append(file)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
                homes[name] += [] if name.isupper() else [file]
    targets = [*" ".join(RELEASED_TARGETS.values()).split(), "fused"]
    assert {
        name: files for name, files in homes.items() if files[1:] and name[0] != "_" and name not in targets
    } == {}


def test_no_class_overrides_a_private_method():
    classes = {node.name: node for _, node in nodes(ast.ClassDef)}

    def private(node):
        return {each.name for each in node.body if re.match("_[^_]", getattr(each, "name", ""))}

    for node in classes.values():
        for base in filter(None, (classes.get(ast.unparse(each)) for each in node.bases)):
            assert not private(node) & private(base), node.name
