"""One of the compiler's remarks, with its source line."""

from pathlib import Path

from cula_core.binary.remarks import Remark
from cula_core.cli import output

_STYLES = {"error": "bold red", "warning": "bold yellow", "remark": "bold cyan"}


def show(remark: Remark, prefix: str = "", indent: int = 0) -> None:
    code = f"[{remark['code']}]" if remark["code"] else ""
    headline = f"{prefix}{remark['severity']}{code}: {remark['message']}"
    output.paragraph(headline, _STYLES[remark["severity"]], indent)
    if remark["file"]:
        file = Path(remark["file"])
        place = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        output.line(f"{' ' * indent}  {place}:{remark['line']}: {remark['source']}")
    if remark["suggestion"]:
        output.paragraph(f"Suggestion: {remark['suggestion']}", "dim", indent + 2)
