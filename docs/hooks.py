"""What the site needs besides the pages' own Markdown. A warning from here fails the strict build."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK_UPWARDS = re.compile(r"\[(?P<text>[^][]+)\]\((?P<path>\.\./[^)#]*)[^)]*\)")
REFERENCE = re.compile(r"<!-- reference: (?P<module>[\w.]+) -->")
log = logging.getLogger("mkdocs.hooks.cula")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    markdown = LINK_UPWARDS.sub(lambda link: _within_the_site(link, DOCS / page.file.src_uri), markdown)
    return REFERENCE.sub(lambda marker: _reference(marker["module"]), markdown)


def _within_the_site(link: re.Match[str], page: Path) -> str:
    """The site has only `docs/`, so a link to another file becomes its text and its path in a clone."""
    target = (page.parent / link["path"]).resolve()
    if target.is_relative_to(DOCS):
        return link[0]
    if not target.exists():
        log.warning("%s links to %s, which does not exist.", page.name, link["path"])
    path = str(target.relative_to(ROOT))
    return f"`{path}`" if link["text"].strip("`") == path else f"{link['text']} (`{path}`)"


def _reference(module: str) -> str:
    """An mkdocstrings entry for each name in the module's `__all__`, but for modules."""
    package, _, inner = module.partition(".")
    found = _source(package)[inner] if inner else _source(package)
    if found.is_alias:
        found = found.final_target
    names = [name for name in sorted(found.exports, key=str.lower) if not found[name].is_module]
    for name in names:
        if not found[name].docstring:
            log.warning("%s.%s is public, and has no docstring.", module, name)
    return "\n\n".join(f"::: {module}.{name}" for name in names)


@cache
def _source(package: str) -> Any:
    return griffe.load(package, search_paths=[ROOT, ROOT / "kernels"], allow_inspection=False)
