import json
import textwrap

KERNEL = """
from cutlass import Float32, cute
from cutlass.cute.runtime import make_fake_compact_tensor

@cute.kernel
def kernel(x):
    x[0] = {value}

@cute.jit
def launch(x):
    kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

def target():
    return launch, make_fake_compact_tensor(Float32, (cute.sym_int64(), cute.sym_int{width}()))
"""


def target(directory, width=64, value="1.0"):
    path = directory / f"kernel_{width}_{len(value)}.py"
    path.write_text(KERNEL.format(width=width, value=value))
    return f"{path}:target"


def test_a_function_under_its_own_name(cula, tmp_path):
    printed = cula("export", target(tmp_path), "-o", tmp_path / "out").stdout.split()
    assert printed == [str(tmp_path / "out" / f"target.{suffix}") for suffix in ("o", "h", "json")]
    assert "int64_t dynamic_shapes[2];" in (tmp_path / "out/target.h").read_text()


def test_an_op_as_json(cula, tmp_path):
    options = ("--directory", tmp_path, "--name", "power", "--arch", "SM_120a", "--backend", "asm", "--json")
    result = json.loads(cula("export", "ex2", *options).stdout)
    assert (result["object"], result["target"]) == (str(tmp_path / "power.o"), "sm_120a")
    assert {each["backend"] for each in result["decisions"] if each["op"] == "ex2"} == {"asm"}


def test_failures_leave_no_file(cula, tmp_path):
    out = ("-o", tmp_path / "out")
    assert "argument 'x': it mixes" in cula("export", target(tmp_path, 32), *out, status=1).stderr
    assert "missing" in cula("export", target(tmp_path, value="missing"), *out, status=1).stderr
    assert "cannot begin C symbols" in cula("export", "ex2", "--name", "a-b", *out, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_target_cannot_disturb_the_command(cula, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    source = KERNEL.format(width=64, value="1.0") + textwrap.dedent(
        """
        import ctypes, os

        def noisy():
            ctypes.CDLL(None).printf(b"from C")
            os.chdir("/")
            return target()

        def leaving():
            os._exit(0)

        def compiling():
            cute.compile(*target())
        """
    )
    (tmp_path / "k.py").write_text(source)
    assert json.loads(cula("export", "k.py:noisy", "-o", "out", "--json").stdout)["object"] == "out/noisy.o"
    assert (tmp_path / "out/noisy.o").exists()
    printed = capfd.readouterr()
    assert (printed.out, "from C" in printed.err) == ("", True)
    assert "died (exit status 0)" in cula("export", "k.py:leaving", status=1).stderr
    assert "compiles for itself" in cula("export", "k.py:compiling", status=1).stderr
