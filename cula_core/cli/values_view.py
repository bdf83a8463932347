"""What `compare --run` found, in words."""

from cula_core.cli import compare_view, output
from cula_core.jobs.compare.values import Agreement

_PHRASES = {
    "close": ("Values under {0} are close to those under {1}:", "yellow"),
    "different": ("Values under {0} differ from those under {1}:", "red"),
    "failed": ("The run under {0} failed:", "red"),
}


def render(agreements: list[Agreement]) -> None:
    output.line()
    if same := [each for each in agreements if each.verdict == "identical"]:
        labels, device = compare_view.listed([each.label for each in same]), same[0].device
        said = f"Values are the same bit for bit under {labels}" if len(same) > 1 else f"{labels} ran"
        output.paragraph(f"{said}, on the {device}.", "green")
    for each in agreements:
        if each.verdict in _PHRASES:
            phrase, style = _PHRASES[each.verdict]
            output.paragraph(phrase.format(each.label, each.baseline), style)
            for text in each.details:
                output.line("  " + text.replace("\n", "\n  "))
