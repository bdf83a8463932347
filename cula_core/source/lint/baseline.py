"""The uses that a project has accepted. No entry holds a line number, so code may move within its file."""

import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from cula_core.errors import ArgumentError
from cula_core.source.finding import Finding

FORMAT = "cula-lint-baseline"
VERSION = 2
MOST_BYTES = 64 << 20

# For each distinct use in a file, the scope of every occurrence.
_Uses = dict[str, list[str]]


class Baseline:
    """For each file and each distinct use, the scope of every occurrence.

    Only the number of occurrences is enforced. The scopes tell which one is new when there are too many.
    """

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        # The entries of the files in `outdated` are those of version 1, until their uses have been seen.
        self.files, self.outdated = ({}, set()) if create and not os.path.lexists(path) else _read(path)

    def new(self, file: Path, findings: list[Finding]) -> list[Finding]:
        """Those of `findings` that go beyond the baseline."""
        if (name := self._name(file)) in self.outdated:
            self.files[name] = _upgraded(self.files[name], findings)
            self.outdated.remove(name)
        accepted, new = self.files.get(name, {}), []
        for use, group in _by_use(findings).items():
            scopes = Counter(accepted.get(use, ()))
            moved = []
            for finding in group:
                if scopes[finding.scope] > 0:
                    scopes[finding.scope] -= 1
                else:
                    moved.append(finding)
            new += moved[scopes.total() :]
        return sorted(new)

    def size(self, file: Path, unsought: Collection[str] = ()) -> int:
        """How many uses are accepted in `file`, without those of the `unsought` kinds."""
        uses = self.files.get(self._name(file), {}).items()
        return sum(len(scopes) for use, scopes in uses if use.partition(" ")[0] not in unsought)

    def accept(self, file: Path, findings: list[Finding], unsought: Collection[str] = ()) -> None:
        """Make `findings` the accepted uses of `file`. Those of the `unsought` kinds stay."""
        old = self.files.get(self._name(file), {}).items()
        kept = {use: scopes for use, scopes in old if use.partition(" ")[0] in unsought}
        found = {use: sorted(each.scope for each in group) for use, group in _by_use(findings).items()}
        self.outdated.discard(self._name(file))
        self.files[self._name(file)] = kept | found

    def save(self) -> None:
        """Replace the file in one step, without the entries of files that are clean or gone."""
        kept = {
            name: dict(sorted(uses.items()))
            for name, uses in sorted(self.files.items())
            if uses and os.path.lexists(self.path.parent / name)
        }
        outdated = {"outdated": sorted(self.outdated & kept.keys())} if self.outdated & kept.keys() else {}
        text = json.dumps({"format": FORMAT, "version": VERSION, "files": kept, **outdated}, indent=2) + "\n"
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_text(text, encoding="utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise ArgumentError(
                f"Cannot write the baseline {self.path}: {error.strerror}. Choose a folder that exists and is writable."
            ) from None

    def _name(self, file: Path) -> str:
        return os.path.relpath(file, self.path.parent)


def _by_use(findings: list[Finding]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[" ".join([finding.kind, finding.name, *finding.instructions])].append(finding)
    return groups


def _upgraded(old: _Uses, findings: list[Finding]) -> _Uses:
    """A file's entries of version 1, for the uses that it has now.

    That version named a computed template by other guesses, and did not list every binding that is passed on. So a
    computed template takes the place of an asm entry that matches nothing, in its own scope if there is one.
    """
    unmatched = Counter((use, scope) for use, scopes in old.items() for scope in scopes)
    uses, lacking = {use: list(scopes) for use, scopes in old.items()}, []
    for use, group in _by_use(findings).items():
        for finding in sorted(group, key=lambda each: (each.scope not in old.get(use, ()), each.is_inferred)):
            if entries := [entry for entry in +unmatched if entry[0] == use]:
                unmatched[min(entries, key=lambda entry: entry[1] != finding.scope)] -= 1
            elif finding.is_inferred:
                lacking.append((use, finding))
    for use, finding in lacking:
        if finding.kind == "asm":
            entries = [entry for entry in +unmatched if entry[0].startswith("asm ")]
            if not entries:
                continue
            replaced = min(entries, key=lambda entry: entry[1] != finding.scope)
            unmatched[replaced] -= 1
            uses[replaced[0]].remove(replaced[1])
        elif use in old:
            continue
        uses.setdefault(use, []).append(finding.scope)
    return uses


def _read(path: Path) -> tuple[dict[str, _Uses], set[str]]:
    """The entries of each file, and the files whose entries are of version 1."""

    def damaged(cause: object) -> ArgumentError:
        return ArgumentError(
            f"The baseline {path} is damaged ({cause}), and was left untouched. "
            "Restore it from version control, or delete it and run `cula lint --update-baseline`."
        )

    try:
        if not path.exists():
            raise ArgumentError(f"The baseline {path} does not exist. Add --update-baseline to write it.")
        if not path.is_file() or path.stat().st_size > MOST_BYTES:
            raise ArgumentError(f"The baseline {path} must be a file of at most {MOST_BYTES >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read the baseline {path}: {error.strerror}.") from None
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(f"not JSON: {error}") from None
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(data, dict) and data.get("format") != FORMAT:
        raise ArgumentError(
            f"{path} is not a baseline of `cula lint`, and was left untouched. Give another file name."
        )
    if type(version) is not int or version < 1:
        raise damaged("it has no valid `version`")
    if version > VERSION:
        raise ArgumentError(
            f"The baseline {path} has format version {version}, newer than the {VERSION} that this cula-core "
            "reads, and was left untouched. Upgrade cula-core."
        )
    files = data.get("files")
    if not isinstance(files, dict) or not all(map(_are_uses, files.values())):
        raise damaged("`files` must give a list of scopes for each file and use")
    outdated = list(files) if version == 1 else data.get("outdated", [])
    if not isinstance(outdated, list) or not all(
        isinstance(name, str) and name in files for name in outdated
    ):
        raise damaged("`outdated` must list some of `files`")
    return files, set(outdated)


def _are_uses(uses: Any) -> bool:
    return isinstance(uses, dict) and all(
        isinstance(scopes, list) and all(isinstance(scope, str) for scope in scopes)
        for scopes in uses.values()
    )
