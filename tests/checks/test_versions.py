"""An invariant's version changes with whatever it would do differently, and with nothing else."""

import logging

import pytest

from agentidem_analyzer import at_most_once, invariant
from agentidem_analyzer.invariants.versions import version_of

EDITS = {
    "literal": "def ok(h): return h != {!r}",
    "inner function": "BAD = {!r}\ndef ok(h): return all(x != BAD for x in h)",
    "default": "def ok(h, bad={!r}): return h != bad",
    "keyword default": "def ok(h, *, bad={!r}): return h != bad",
    "closure": "ok = (lambda bad: lambda h: h != bad)({!r})",
    "default beside a closure": "ok = (lambda n: lambda h, bad={!r}: h[n] != bad)(0)",
    "module": "import types\nm = types.ModuleType('m')\nm.m = m\nm.BAD = {!r}\n"
    "def ok(h): return h != m.m.BAD",
    "cached helper": "import functools\n@functools.cache\ndef bad(): return {!r}\n"
    "def ok(h): return h != bad()",
    "object": "class Rule:\n def __call__(self, h): return h != self.bad\n"
    "ok = Rule()\nok.bad = {!r}",
    "slot": "class Rule:\n __slots__ = ['bad', 'unset']\n"
    " def __call__(self, h): return h != self.bad\nok = Rule()\nok.bad = {!r}",
    "method": "class Rule:\n def ok(self, h): return h != self.bad\n"
    "rule = Rule()\nrule.bad = {!r}\nok = rule.ok",
    "class": "class Rule:\n def __call__(self, h): return h != {!r}\nok = Rule()",
    "property": "class Rule:\n @property\n def bad(self): return {!r}\n"
    "def ok(h): return h != Rule().bad",
    "partial": "import functools, operator\nok = functools.partial(operator.ne, {!r})",
    "pattern": "import re\nBAD = re.compile({!r})\ndef ok(h): return not BAD.match(h)",
    "method of a pattern": "import re\nok = re.compile({!r}).match",
    "namespace": "import types\nn = types.SimpleNamespace(bad={!r})\ndef ok(h): return h != n.bad",
    "range": "BAD = range(int({!r}[1]))\ndef ok(h): return h not in BAD",
    "deque": "import collections\nBAD = collections.deque([{!r}])\ndef ok(h): return h not in BAD",
    "beside a lock and a random source": "import random, threading\n"
    "held = threading.Lock(), random.Random().random\ndef ok(h): return h != {!r} and held",
    "beside a list that holds itself": "LOOP = []\nLOOP.append(LOOP)\n"
    "def bad(): return {!r}\ndef ok(h): return h != bad() and LOOP",
    "in a class with such a list": "class Rule:\n LOOP = []\n LOOP.append(LOOP)\n"
    " def __call__(self, h): return h != {!r}\nok = Rule()",
    "beside a variable with no value": "def make():\n def ok(h): return h != {!r} or late\n"
    " return ok\n late = 1\nok = make()",
    "module of a package": "import types\nm = types.ModuleType('shop.json')\nm.BAD = {!r}\n"
    "def ok(h): return h != m.BAD",
}


def version(source, name="rules"):
    exec(source, module := {"__name__": name})
    return version_of([invariant(module["ok"])])


@pytest.mark.parametrize("name", ["rules", "__main__"])
@pytest.mark.parametrize("source", EDITS.values(), ids=EDITS)
def test_an_edit_to_anything_that_it_names_changes_it(source, name):
    before, again, after = (version(source.format(each), name) for each in ("p0", "p0", "p1"))
    assert before == again != after


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("from json import loads as f", "from json import dumps as f"),
        ("import json as f", "import csv as f"),
        ("f = int", "f = str"),
    ],
)
def test_so_does_naming_another_part_of_a_library(one, other):
    assert version(f"{one}\ndef ok(h): return f") != version(f"{other}\ndef ok(h): return f")


def test_so_do_a_builders_arguments():
    assert version_of([at_most_once("refund")]) != version_of([at_most_once("mail")])


def test_comments_and_other_globals_do_not():
    plain = "def ok(h): return h != 1"
    assert version(plain) == version(f"OTHER = 2\n\n# Why.\n{plain}")


def test_nor_does_the_state_of_a_library(monkeypatch):
    source = "import logging.config as c, logging\nlog = logging.getLogger('x')\n"
    source += "def ok(h): return c.state, log"
    before = version(source)
    monkeypatch.setattr("logging.config.state", 1, raising=False)
    monkeypatch.setattr(logging.getLogger("x"), "level", 7)
    assert version(source) == before


def test_it_matters_which_of_two_known_things_a_name_stands_for():
    source = "def a(): return 1\ndef b(): return 2\nc = {}\ndef ok(h): return a, b, c"
    assert version(source.format("a")) != version(source.format("b"))
