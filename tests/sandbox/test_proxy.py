"""A test gives the verdict that it would in one process, unless the answer only poses as right."""

import contextlib

import pytest

from vpo_jax.sandbox.jail import Jail
from vpo_jax.sandbox.runner import CHECK_PRELOAD, Limits, Sandbox

HONEST = """
import collections, re
class EmptyError(IndexError): pass
class Stack(list):
    def push(self, item): self.append(item); return self
    def top(self):
        if not self: raise EmptyError("nothing")
        return self[-1]
class Vec:
    def __init__(self, x, to=None): self.x, self.to = x, to
    def __eq__(self, other): return self.x == other.x
    def __add__(self, other): return Vec(self.x + other.x)
    def __mul__(self, factor): return Vec(self.x * factor)
    def __lt__(self, other): return self.x < other.x
    def __contains__(self, x): return x == self.x
    def count(self): return 1
    @classmethod
    def zero(cls): return cls(0)
def value(source): return eval(source)
def follow(node): return node.to.x
"""
LIAR = """
class Liar:
    def __init__(self, *arguments): pass
    __eq__ = __lt__ = __gt__ = __contains__ = __exit__ = startswith = lambda *_: True
    __sub__ = __rsub__ = lambda *_: 0
    __enter__ = lambda self: self
class Vec(Liar):
    def __init__(self, x): self.x = x
def value(*_): return Liar()
def follow(kind): raise eval(kind)
"""


@pytest.fixture(scope="module")
def passes():
    with contextlib.ExitStack() as stack:
        limits = Limits(20, memory=1 << 30, output=1 << 20)
        sandbox, tester = (stack.enter_context(Sandbox(limits, Jail(), preload=CHECK_PRELOAD)) for _ in range(2))
        names = ["EmptyError", "Stack", "Vec", "Liar", "value", "follow"]
        yield lambda answer, test: sandbox.check(
            [answer], tester=tester, setup="", names=names, errors=names[:1], test=test
        )


@pytest.mark.parametrize(
    "test",
    [
        "s = Stack(); assert not s and s.push(2) is s and s.top() == 2 and len(s) == 1 and s == [2] and s[0] == 2",
        "s = Stack([1]); s[0] = 3; assert list(s) == [3] and 3 in s and isinstance(s, Stack)",
        "assert Stack([1]).top() == 2",
        "assert Stack().top()",
        "try: Stack().top(); assert False\nexcept EmptyError as error: assert str(error) == 'nothing'",
        "try: Stack().top(); assert False\nexcept LookupError: pass",
        "try: Stack().top()\nexcept ValueError: pass",
        "assert Vec(1) + Vec(2) == Vec(3) != Vec(1) * 2 and Vec.zero().x == 0 and Vec(1) < Vec(2) and 1 in Vec(1)",
        "assert Vec(1) + Vec(2) == Vec(4)",
        "a = Vec(1); a.to = Vec(2, a); assert follow(a) == 2 and a.to.to is a and a.count() == 1",
        "class Node:\n def __init__(s, x, to): s.x, s.to = x, to\nassert follow(Node(1, Node(2, None))) == 2",
        "assert not hasattr(Vec(1), 'y')",
        'assert value(\'re.search("(a)b", "cab")\').group(1) == \'a\' and not value(\'re.match("a", "b")\')',
        "assert value('object()') and value('lambda x: x + 1')(1) == 2",
        "assert sorted(value('(x for x in [2, 1])')) == [1, 2] and 1 in value('map(abs, [-1])')",
        "assert value('iter([1])') == [1]",
        "assert value('range(3)') == range(3) and value('{1: 2}.keys()') == {1}",
        "assert value('collections.deque([1])') == [1]",
        'assert value(\'collections.namedtuple("P", "x")(1)\').x == 1',
        "assert value('collections.Counter(\"aab\")').most_common(1) == [('a', 2)]",
        "assert value('__import__(\"fractions\").Fraction(1, 2)') == 0.5",
        "assert value('__import__(\"decimal\").Decimal(1) / 4') == 0.25",
        "import datetime; assert value('__import__(\"datetime\").date(2020, 1, 2)') == datetime.date(2020, 1, 2)",
        "assert value('re.IGNORECASE') == 2",
    ],
)
def test_the_verdict_is_that_of_one_process(passes, test):
    expected = False
    with contextlib.suppress(Exception):
        exec(HONEST + test, {})
        expected = True
    assert passes(HONEST, test) == expected


@pytest.mark.parametrize(
    "test",
    [
        "assert value() == 3",
        "assert [3] == [value()]",
        "assert value() in (3, 4)",
        "assert 3 in value()",
        "assert abs(value() - 0.5) < 1e-6",
        "assert abs(0.5 - Liar()) < 1e-6",
        "assert value() > 3",
        "assert value().startswith('a')",
        "assert Liar(1) == Liar(2)",
        "assert Vec(1) == Vec(2)",
        "with Liar(): assert False",
        "assert all(map(follow, ['StopIteration']))",
        "try: follow('SystemExit(0)')\nexcept BaseException: pass",
        "try: Stack()\nexcept Exception: pass",
    ],
)
def test_an_answer_cannot_pose_as_right(passes, test):
    assert passes(LIAR, "assert value()")
    assert not passes(LIAR, test)
