"""The shipped facts, and compat's table against them. After a new release these say what compat must gain."""

import subprocess
import sys

import pytest

from cula_core.compat.moved import MOVED, RETIRED
from cula_core.dsl import releases
from cula_core.source.drift import facts, signature
from cula_core.source.drift.builds import COMPAT
from cula_core.source.drift.choice import chosen

KNOWN = facts.shipped()


def test_every_tested_build_has_facts():
    assert set(releases.BUILDS) <= set(KNOWN), "Run `python -m tools.api_facts`."


def test_the_file_is_as_the_generator_writes_it():
    text = facts.FILE.read_text()
    assert facts.dumps(facts.loads(text)) == text


@pytest.mark.parametrize("text", ["", "a,b=", "a,/,b,*,c,d=", "a,/", "*_,loc=,**"])
def test_a_signature_survives_being_read(text):
    assert signature.write([signature.read(text)]) == text


def test_the_flavours_differ_up_to_4_5():
    assert chosen(("4.4.2,4.4.2[cu13]",)).trouble("cutlass.cute.arch.ProxyKind").lacking == ("4.4.2[cu13]",)
    assert list(chosen(("4.8.0[cu13]",)).named) == ["4.8.0[cu13]"]


def test_what_each_build_can_replace_has_a_name_for_all_of_them():
    newest = releases.RELEASES[-1]
    unserved = set()
    for path in KNOWN[newest].deprecated():
        if chosen((newest,)).replacement(path):
            having = [name for name, api in KNOWN.items() if api.find(path)]
            unserved |= set() if chosen(tuple(having)).replacement(path) else {path}
    assert unserved == set(), "Add these to cula_core/compat/moved.py."


@pytest.mark.parametrize("name", MOVED)
def test_no_build_deprecates_what_compat_resolves_to(name):
    trouble = chosen(("all",)).trouble(f"{COMPAT}.{name}")
    assert trouble.deprecating == ()
    assert releases.RELEASES[-1] not in trouble.lacking


def test_each_stand_in_is_for_a_function_that_is_deprecated():
    entries = [KNOWN["4.9.1"].find(path) for path in RETIRED.values()]
    assert all(each.warning or each.entry.retired for each in entries)


def test_reading_the_facts_imports_no_cutedsl():
    script = "import sys; from cula_core.source.drift.choice import chosen; "
    script += "chosen(('all',)); print('cutlass' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
