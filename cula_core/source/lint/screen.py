"""Tell from the text alone that a file cannot reach a private module. Parsing is what takes the time."""

import re

from cula_core.source.private import ONLY_IN, REEXPORTS, private

_FROM_IMPORT = re.compile(r"from\s+(cutlass[\w.]*)\s+import\b\s*(\((?:#.*|[^)#]+)*|.*)")
_PUBLIC = ("cutlass.cute", "cute.math")
_MEMBER = re.compile(rf"[.'\"]({'|'.join(REEXPORTS)})\b")


def may_reach(source: str) -> bool:
    """False only if no import, attribute or string in `source` has a name that could be private."""
    if "cutlass" not in source:
        return False
    if re.search(r"_mlir(?<!\w_mlir)(_helpers)?\b", source):
        return True
    for module, names in _FROM_IMPORT.findall(source.replace("\\\n", " ")):
        words = re.findall(r"\w+", names)
        # The names run to the next `)`, so an unclosed list, or one in a string, may have swallowed an import.
        if "*" in names or "import" in words or any(private(f"{module}.{name}") for name in words):
            return True
    members = {match[1] for match in _MEMBER.finditer(source) if not source.endswith(_PUBLIC, 0, match.end())}
    return any(_holder_occurs(member, source) for member in members)


def _holder_occurs(member: str, source: str) -> bool:
    """Whether `source` names a module in which `member` is private."""
    if member not in ONLY_IN:
        return True
    return any(all(word in source for word in module.split(".")) for module in ONLY_IN[member].split())
