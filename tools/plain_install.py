"""Install cula-core with no extra, and hold it to its size and its commands: `python -m tools.plain_install`."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from cula_core.dsl import releases
from cula_core.jobs.matrix.environment import find_uv

ROOT = Path(__file__).parent.parent
# The bytes of the installed files, before any bytecode is written.
LIMIT_MB = 30

KERNEL = """
import cutlass
from cutlass import cute
from cula_core import ops

@cute.kernel
def kernel(x: cutlass.Float32):
    if ops.ex2(x) != 8.0:
        ops.trap()

@cute.jit
def launch(x: cutlass.Float32):
    kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))

def example():
    return launch, cutlass.Float32(3)

if __name__ == "__main__":
    launch(cutlass.Float32(3))
"""
WRAPPER = """
from cutlass import Int32
from cutlass._mlir.dialects import llvm

def lane():
    return Int32(llvm.inline_asm(Int32.mlir_type, [], "mov.u32 $0, %laneid;", "=r", has_side_effects=False))
"""
TARGET = "kernel.py:example --arch sm_90a"
BUILDS = f"--build {releases.RELEASES[0]},{releases.RELEASES[-1]}"
COMMANDS = (
    "doctor",
    "ops --arch sm_90a",
    "explain ex2 --arch sm_90a",
    f"compare {TARGET}",
    f"check --update {TARGET}",
    "check",
    f"same {TARGET} --save digest.json",
    "same --before digest.json",
    f"export {TARGET} --directory exported",
    "simulate kernel.py",
    f"migrate wrapper.py {BUILDS}",
    f"lint wrapper.py {BUILDS}",
)


def added_megabytes(home: Path) -> float:
    """Make an environment with CuTeDSL in `home`, and install this project on top."""
    uv = [find_uv(), "--quiet"]
    install = [*uv, "pip", "install", "--python", str(home)]
    subprocess.run([*uv, "venv", "--no-project", "--python", sys.executable, str(home)], check=True)
    subprocess.run([*install, f"nvidia-cutlass-dsl=={releases.RELEASES[-1]}"], check=True)
    before = _size(home)
    subprocess.run([*install, "--reinstall-package", "cula-core", str(ROOT)], check=True)
    return (_size(home) - before) / 1e6


def faults(home: Path, work: Path) -> list[str]:
    """What goes wrong when each command of the environment `home` runs in the directory `work`."""
    (work / "kernel.py").write_text(KERNEL)
    (work / "wrapper.py").write_text(WRAPPER)
    ignored = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in ignored}

    def cula(command: str) -> tuple[int, str]:
        words = [str(home / "bin" / "cula"), *command.split()]
        done = subprocess.run(words, cwd=work, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    found = []
    for command in COMMANDS:
        status, said = cula(command)
        if status:
            found.append(f"`cula {command}` exits with {status}:\n{said}")
    status, said = cula("matrix")
    if not (status and len(said.splitlines()) == 1 and "cula-core[builds]" in said):
        found.append(f"`cula matrix` does not name the extra `builds` in one line:\n{said}")
    return found


def _size(folder: Path) -> int:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return sum(path.lstat().st_size for path in files)


def main() -> None:
    with TemporaryDirectory(prefix="cula-plain-") as scratch:
        home, work = Path(scratch, "environment"), Path(scratch, "work")
        work.mkdir()
        added = added_megabytes(home)
        found = faults(home, work)
    print(f"A plain install adds {added:.1f} MB to CuTeDSL's.")
    if added > LIMIT_MB:
        found.append(f"That is over the limit of {LIMIT_MB} MB.")
    if found:
        sys.exit("\n".join(found))
    print("It runs every command that needs no other build.")


if __name__ == "__main__":
    main()
