"""Check CuTeDSL's files against the records of its wheels. Imports no cutlass, which may be broken."""

import csv
import hashlib
from base64 import urlsafe_b64encode
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import importlib_metadata
from packaging.utils import canonicalize_name

from cula_core.dsl import installer, releases

MAIN = "nvidia-cutlass-dsl"
_CU13 = f"{MAIN}-libs-cu13"


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or worth knowing, what to do about it, and the shell command that does it."""

    what: str
    advice: str = ""
    command: str = ""


@dataclass(frozen=True)
class Wheel:
    """An installed wheel. `files` maps each path to its recorded hash, written `sha256=...`."""

    name: str
    version: str
    files: dict[Path, str]


def wheels(path: Sequence[str]) -> list[Wheel]:
    """CuTeDSL's wheels on the import path `path`. The first directory that has a name hides the others."""
    found: dict[tuple[str, str], Wheel] = {}
    homes: dict[str, str] = {}
    for distribution in importlib_metadata.distributions(path=list(path)):
        if distribution.read_text("METADATA") is None:
            continue
        name, home = canonicalize_name(distribution.name or ""), str(distribution.locate_file(""))
        if (name == MAIN or name.startswith(f"{MAIN}-libs")) and homes.setdefault(name, home) == home:
            # `Distribution.files` leaves out the files that are missing.
            rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
            files = {Path(home, row[0]): row[1] for row in rows if _is_checked(row)}
            found[name, distribution.version] = Wheel(name, distribution.version, files)
    return [found[key] for key in sorted(found)]


def check(installed: Sequence[Wheel]) -> tuple[list[Finding], list[Finding]]:
    """The problems of an installation or, if it needs no reinstalling, the notes on it."""
    problems = []
    if len({wheel.version for wheel in installed}) > 1:
        listing = ", ".join(f"{wheel.name} {wheel.version}" for wheel in installed)
        problems.append(f"CuTeDSL's wheels are of different versions: {listing}.")
    claims: dict[Path, dict[str, str]] = defaultdict(dict)
    for wheel in installed:
        for path, digest in wheel.files.items():
            claims[path][f"{wheel.name} {wheel.version}"] = digest
    missing, changed = [], []
    # Up to 4.5 the cu12 and cu13 wheels own the same paths. That is sound if one of them wrote them all.
    contests: dict[frozenset[str], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for path, owners in claims.items():
        try:
            writers = [owner for owner, digest in owners.items() if digest == _digest(path, digest)]
        except OSError:
            missing.append(path)
            continue
        if not writers:
            changed.append(path)
        elif len(writers) < len(owners):
            contests[frozenset(owners)][" or ".join(writers)] += 1
    for paths, state in ((missing, "missing or unreadable"), (changed, "not as any wheel installed them")):
        if paths:
            problems.append(f"CuTeDSL has files that are {state}: {len(paths)}, such as {paths[0]}.")
    notes = []
    for rivals, shares in contests.items():
        if len(shares) > 1:
            listing = " and ".join(f"{number} from {owner}" for owner, number in sorted(shares.items()))
            problems.append(f"CuTeDSL is a mix of two wheels' files: of the paths they share, {listing}.")
        elif loser := next((r for r in rivals if r.startswith(_CU13) and r not in shares), None):
            notes.append(
                Finding(
                    f"{loser} is installed, but {next(iter(shares))} overwrote it, so the build is cu12.",
                    "For cu13, install that wheel last:",
                    _install_last(loser.replace(" ", "==")),
                )
            )
    return [
        Finding(what, "Reinstall it:", reinstall(installed)) for what in problems
    ], [] if problems else notes


def reinstall(installed: Sequence[Wheel]) -> str:
    """The shell command that gives a clean installation of the same release, or else of the newest tested."""
    tested = (w.version for w in installed if w.name == MAIN and releases.is_tested(w.version))
    version = next(tested, releases.RELEASES[-1])
    names = dict.fromkeys(wheel.name for wheel in installed)
    steps = [installer.uninstall(*names)] if names else []
    if any(wheel.name == _CU13 and wheel.version == version for wheel in installed):
        steps += [installer.install(f"{MAIN}[cu13]=={version}"), _install_last(f"{_CU13}=={version}")]
    else:
        steps.append(installer.install(f"{MAIN}=={version}"))
    return " && ".join(steps)


def _install_last(requirement: str) -> str:
    return installer.install("--force-reinstall", "--no-deps", requirement)


def _is_checked(row: list[str]) -> bool:
    """Whether a row of RECORD has a hash and is a file that Python imports from: not a script or bytecode."""
    return (
        len(row) > 1
        and row[1].partition("=")[0] in hashlib.algorithms_guaranteed
        and not row[0].startswith("..")
        and not row[0].endswith(".pyc")
        and ".dist-info/" not in row[0]
    )


def _digest(path: Path, like: str) -> str:
    algorithm = like.partition("=")[0]
    digest = hashlib.new(algorithm, path.read_bytes()).digest()
    return f"{algorithm}={urlsafe_b64encode(digest).rstrip(b'=').decode()}"
