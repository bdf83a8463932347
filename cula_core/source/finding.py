"""One use of a private module, or of a public name that some build does not take, and what replaces it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

PublicKind = Literal["missing", "arguments", "deprecated"]
Kind = Literal["import", "attribute", "dynamic", "re-export", "call", "asm", PublicKind]
PUBLIC_KINDS = get_args(PublicKind)

# What a reader must know before following the advice.
Caveat = Literal["computed", "pure", "guarded", "lacking", "effect", "moves", "deprecated", "no-equivalent"]


class Advice(NamedTuple):
    """What to write instead. `call` replaces a whole asm site, and `notes` has a sentence for each caveat."""

    replacements: tuple[str, ...] = ()
    call: str | None = None
    notes: tuple[tuple[Caveat, str], ...] = ()


class Support(NamedTuple):
    """The named builds that lack or refuse a public name, those that deprecate it, and all known ones that have it."""

    lacking: tuple[str, ...]
    deprecating: tuple[str, ...]
    having: tuple[str, ...]


@dataclass(frozen=True, order=True)
class Finding:
    """`name` is the thing's own dotted name, and `scope` the class or function around the use.

    In a notebook, `cell` counts from 1, and `line` from the start of that cell.
    """

    cell: int = field(default=0, kw_only=True)
    line: int
    column: int
    kind: Kind
    name: str
    scope: str = ""
    instructions: tuple[str, ...] = ()
    # Whether the finding rests on more than the text of a call: a computed template, or a function that is passed on.
    is_inferred: bool = field(default=False, compare=False)
    advice: Advice = field(default=Advice(), compare=False)
    support: Support | None = field(default=None, compare=False)
