"""Which bindings reach a use, and what a string may come to."""

import pytest

from cula_core.source.analysis.module import Module
from cula_core.source.analysis.strings import Strings


def texts(body):
    """What the argument of `use(...)` may be, in a function with this body."""
    source = "def f(p):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    module = Module(source)
    (name,) = [each for each in module.names_on(range(1, 100)) if each.id == "use"]
    return set(Strings(module).texts(module.parents[name].args[0]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = 'a'\ns = 'b'\nuse(s)\ns = 'c'", "b"),
        ("s = 'a'\nif p:\n    s = 'b'\nuse(s)", "a b"),
        ("s = 'a'\nif p:\n    s = 'b'\nelse:\n    s = 'c'\nuse(s)", "b c"),
        ("s = 'a'\nif p:\n    s = 'b'\n    return s\nuse(s)", "a"),
        ("s = 'a'\nfor _ in p:\n    use(s)\n    s = 'b'", "a b"),
        ("s = 'a'\nwhile use(s):\n    s = 'b'", "a b"),
        ("s = 'a'\ntry:\n    s = 'b'\n    s = 'c'\nexcept E:\n    use(s)", "a b c"),
        ("s = 'a'\nfor s in p:\n    pass\nuse(s)", "a ?"),
        ("s = 'a'\ng = lambda: use(s)\ns = 'b'", "a b"),
        ("s = 'a'\ndef g():\n    nonlocal s\n    s = 'b'\ns = 'c'\ng()\nuse(s)", "b c"),
        ("s = 'a'\n[s for s in use(s)]", "a"),
        ("s = 'a'\n[use(s) for s in p]", "?"),
        ("s, t = 'a', 'b'\nuse(t)", "b"),
        ("if p:\n    p = 'a'\nuse(p)", "a ?"),
    ],
)
def test_the_bindings_that_reach_a_use(body, expected):
    assert texts(body) == set(expected.split())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("n = 2\nuse(f'v{n + 2}.{p}')", {"v4.?"}),
        ("use(f'{1:02d}{p!r}')", {"??"}),
        ("s = 'a'\ns += 'b' if p else 'c'\nuse(s)", {"ab", "ac"}),
        ("use('%s.%d%% %x' % ('a', 3, 4))", {"a.3% ?"}),
        ("use('{}{{{k}}}'.format('a', k=p))", {"a{?}"}),
        ("use(','.join(['=r'] * 2 + ['l']))", {"=r,=r,l"}),
        ("items = ['a']\nitems.append(p)\nuse(''.join(items))", {"?"}),
        ("use({1: 'a', 2: 'b'}[p])", {"a", "b"}),
        ("use('a' * 10**9)", {"?"}),
    ],
)
def test_what_a_string_may_come_to(body, expected):
    assert texts(body) == expected
