import ast
import pickle
import re
from pathlib import Path

import pytest

import cula_core
from cula_core import errors, ops
from tests.support import python


def test_importing_the_package_loads_neither_cutlass_nor_torch():
    done = python(
        "import sys, cula_core; cula_core.CulaError; print({'cutlass', 'torch'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "set()", done.stderr


def test_what_a_kernel_needs_loads_no_tool():
    done = python(
        "import sys, cula_core\n"
        "from cula_core import cached, compat, plugin, TensorMap\n"
        "cula_core.explain('ex2', arch='sm_90a'), cula_core.fingerprint(), cula_core.inline_ptx\n"
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('cula_core.')})"
    )
    rooms = {"binary", "compat", "dispatch", "dsl", "errors", "ops", "plugin", "spec", "tensor_map"}
    assert set(done.stdout.split()) == rooms, done.stderr


def hidden_imports(source):
    """The calls that look one of our own modules up by a name, which import-linter cannot follow."""
    tree = ast.parse(source)
    constants = {
        ast.unparse(each.targets[0]): each.value for each in tree.body if isinstance(each, ast.Assign)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call | ast.Subscript):
            if re.match(
                r"(importlib\.)?import_module\(|__import__\(|sys\.modules(\.get\(|\[)", ast.unparse(node)
            ):
                parts = [constants.get(getattr(each, "id", None), each) for each in ast.walk(node)]
                if re.search(r"cula_(core|kernels|backends)|__name__", " ".join(map(ast.unparse, parts))):
                    yield ast.unparse(node)


def test_the_core_has_no_dependency_that_import_linter_cannot_see():
    assert list(hidden_imports('OPS = "cula_core.ops"\nimport_module(OPS)')) == ["import_module(OPS)"]
    sources = {path: path.read_text() for path in Path(cula_core.__file__).parent.rglob("*.py")}
    assert [(name, each) for name, source in sources.items() for each in hidden_imports(source)] == []


def test_every_public_name_loads():
    assert all(getattr(cula_core, name) is not None for name in cula_core.__all__)


@pytest.mark.parametrize("package", ["cula_core", "cula_backends", "cula_kernels"])
def test_every_module_loads_unless_it_lacks_a_library(package):
    done = python(
        "import importlib, pkgutil\n"
        f"for each in pkgutil.walk_packages(importlib.import_module('{package}').__path__, '{package}.'):\n"
        "    try:\n"
        "        print(each.name.endswith('__main__') or importlib.import_module(each.name))\n"
        "    except ImportError as error:\n"
        "        assert error.name in ('torch', 'vllm', 'sglang'), error\n"
    )
    assert done.returncode == 0, done.stderr
    assert f"<module '{package}." in done.stdout


def test_an_unknown_op_suggests_the_nearest():
    assert not hasattr(ops, "tcgen05_load")
    with pytest.raises(cula_core.CulaError, match="Did you mean 'tcgen05_ld'"):
        ops.tcgen05_load  # noqa: B018


def test_errors_cross_process_boundaries():
    error = errors.UnknownNameError("backend", "asn", ["asm"])
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
