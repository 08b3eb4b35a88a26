"""How test code in one sandbox uses an answer in another.

Values of the standard types cross as copies. Any other object stays with the answer, and the test gets a `_Proxy` for
it. The test's side trusts nothing that it reads, and never lets the answer judge an expected value.
"""

import builtins
import collections
import datetime
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from vpo_jax.types import Value

_SCALARS = (type(None), bool, int, float, str)  # as JSON has them
_Type = tuple[type, Callable[["Value"], Iterable[object]], Callable[..., object]]


def _match(pattern: "Value", flags: int, text: "Value", start: int, end: int) -> object:
    compiled = re.compile(pattern, flags)
    found = compiled.match(text, start)
    return found if found and found.end() == end else compiled.fullmatch(text, start, end)


def _named_tuple(fields: Sequence[str], *items: object) -> object:
    return collections.namedtuple("Result", fields, rename=True)._make(items)  # type: ignore[attr-defined]


def _container(kind: "Value") -> _Type:
    return kind, iter, lambda *items: kind(items)


def _mapping(kind: "Value") -> _Type:
    return kind, dict.items, lambda *pairs: kind(dict(pairs))


def _text(kind: "Value", write: Callable[["Value"], str], read: Callable[[str], object]) -> _Type:
    return kind, lambda value: [write(value)], read


# Each standard type, how to take a value of it apart, and how to put that together. A subclass crosses as its base.
_TYPES: list[_Type] = [
    *map(_container, (list, tuple, set, frozenset, collections.deque)),
    *map(_mapping, (collections.Counter, dict)),
    (type({}.keys()), iter, lambda *keys: dict.fromkeys(keys).keys()),
    (type({}.items()), iter, lambda *pairs: dict(pairs).items()),
    (int, lambda value: [int.__int__(value)], int),
    (float, lambda value: [float.__float__(value)], float),
    (complex, operator.attrgetter("real", "imag"), complex),
    (range, operator.attrgetter("start", "stop", "step"), range),
    (Fraction, Fraction.as_integer_ratio, Fraction),
    (datetime.timedelta, operator.attrgetter("days", "seconds", "microseconds"), datetime.timedelta),
    (re.Match, lambda found: (found.re.pattern, found.re.flags, found.string, *found.span()), _match),
    _text(str, lambda value: "".join(value), str),
    _text(Decimal, str, Decimal),
    *(_text(kind, kind.hex, kind.fromhex) for kind in (bytes, bytearray)),
    *(_text(kind, kind.isoformat, kind.fromisoformat) for kind in (datetime.datetime, datetime.date, datetime.time)),
]
_BUILDERS = {kind.__name__: build for kind, _, build in _TYPES} | {"namedtuple": _named_tuple}


def _encode(value: "Value", refer: Callable[[object], object]) -> object:
    """A scalar, or [type, items...]. `refer` gives the form of an object of no standard type."""
    if type(value) in _SCALARS:
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _encode(value.tolist(), refer)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", *(_encode(item, refer) for item in (value._fields, *value))]
    for kind, items, _ in _TYPES:
        if isinstance(value, kind):
            return [kind.__name__, *(item if type(item) in _SCALARS else _encode(item, refer) for item in items(value))]
    return refer(value)


def _decode(form: "Value", resolve: Callable[..., object]) -> "Value":
    if type(form) in _SCALARS:
        return form
    kind, *items = form
    if kind == "object":
        return resolve(*items)
    return _BUILDERS[kind](*(item if type(item) in _SCALARS else _decode(item, resolve) for item in items))


def _write(channel: BinaryIO, message: object) -> None:
    channel.write(json.dumps(message).encode() + b"\n")
    channel.flush()


# The answer's side.

_OPERATIONS: dict[str, Callable[..., object]] = {
    **vars(operator),
    **vars(builtins),
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
}


def serve(
    requests: BinaryIO, replies: BinaryIO, find: Callable[[str], "Value"], describe: Callable[[Exception], str]
) -> None:
    """Carries out a test's operations until it hangs up. `find` gives the answer's function or class of a name."""
    objects: dict[int, object] = {}

    def refer(value: object) -> object:
        objects[id(value)] = value
        return ["object", id(value)]

    def resolve(key: str | int, attributes: object = None) -> object:
        if isinstance(key, int):
            return objects[key]
        if attributes is None:
            return find(key)
        try:
            copy = object.__new__(find(key))
        except NameError:
            copy = type(key, (), {})()
        vars(copy).update(_decode(attributes, resolve))
        return copy

    for request in requests:
        name, operands = _decode(json.loads(request), resolve)
        try:
            if name == "state":
                reply = _state(operands[0], [])
            else:
                result = _OPERATIONS[name](*operands)
                is_new = name == "call" and type(result) is operands[0] and type(result).__module__ == "answer"
                reply = refer(result) if is_new or id(result) in objects else _encode(result, refer)
            _write(replies, {"result": reply})
        except MemoryError:
            raise
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            _write(replies, {"error": kinds, "message": str(error), "description": describe(error)})


def _state(value: object, seen: list[int]) -> object:
    """The form of all that an object holds, in standard types alone."""

    def expand(item: object) -> object:
        if id(item) in seen:
            return seen.index(id(item))
        seen.append(id(item))
        state = object.__getstate__(item)
        form = None if state is None else ["tuple", type(item).__name__, _encode(state, expand)]
        seen.pop()
        return form

    return _encode(value, expand)


# The test's side.

# With one of these, as in `f(x).startswith("a")`, an object could pose as any text, number or set.
_VERDICTS = {name for kind in (str, tuple, frozenset, float) for name in dir(kind)} | {"equals", "all", "any"}
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9]*")


class Client:
    """The test's end of the channel."""

    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._requests, self._replies = requests, replies
        self._proxies: dict[str | int, _Proxy] = {}
        self._errors: dict[str, type] = {}
        self.latest: list[object] = []  # the result of the last call, once there is one
        self.described: dict[int, str] = {}  # the answer's own words for the last exception raised here, by its id
        self.built: set[str | int] = set()  # the objects that the test made itself, by calling a class

    def proxy(self, key: str | int) -> "_Proxy":
        """Stands in for the answer's function or class of a name, or for the object of a number."""
        return self._proxies.setdefault(key, _Proxy(self, key))

    def error(self, name: str) -> type:
        """Stands in for an exception class of the answer's, so that the test can catch it."""
        return self._errors.setdefault(name, type(name, (Exception,), {}))

    def ask(self, name: str, *operands: object) -> "Value":
        request = _encode((name, operands), _refer)
        try:
            _write(self._requests, request)
            reply = json.loads(self._replies.readline())
            if "error" not in reply:
                return _decode(reply["result"], lambda key: self.proxy(int(key)))
            error = self._exception(reply["error"], name)(str(reply["message"]))
            self.described = {id(error): str(reply["description"])}
        except BaseException:
            os._exit(1)  # Test code could swallow an exception.
        raise error

    def _exception(self, names: Sequence[str], operation: str) -> "Value":
        """Never an exit, nor a StopIteration that would end one of the test's own loops early."""
        known = (getattr(builtins, name, None) for name in names if "Unicode" not in name and "Group" not in name)
        base = next(kind for kind in known if isinstance(kind, type) and issubclass(kind, Exception))
        if base is StopIteration and operation != "next":
            base = RuntimeError
        own = [self._errors[name] for name in names if name in self._errors]
        return type(names[0], (*own, base), {}) if own else base


def describe_result(value: object) -> str:
    """Holds no memory address, so that the same answer gets the same feedback."""
    return re.sub(r" at 0x[0-9a-f]+>", ">", f"returned {value!r}")


def _refer(value: object) -> object:
    """An object of the test's own class, such as a list's node, goes as a copy of its attributes."""
    if isinstance(value, _Proxy):
        return ["object", value._proxy_key]
    if type(value).__module__ != "check" or not hasattr(value, "__dict__"):
        raise TypeError(f"a test cannot pass a {type(value).__name__} to the answer")
    return ["object", type(value).__name__, _encode(vars(value), _refer)]


class _Proxy:
    """An object of the answer's. What it is compared with stays here, so it cannot just agree."""

    _proxy_client: Client
    _proxy_key: str | int

    def __init__(self, client: Client, key: str | int) -> None:
        vars(self).update(_proxy_client=client, _proxy_key=key)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        client = self._proxy_client
        client.latest[:] = [result := client.ask("call", self, arguments, keywords)]
        if isinstance(result, _Proxy) and _CLASS_NAME.fullmatch(str(self._proxy_key)):
            client.built.add(result._proxy_key)
        return result

    def __getattr__(self, name: str) -> object:
        if not name.startswith("__") or name == "__name__":
            value = self._proxy_client.ask("getattr", self, name)
            if not (isinstance(value, _Proxy) and name in _VERDICTS) or _is_built(self):
                return value
        raise AttributeError(f"the result is of no standard type that has {name!r}")

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        ask = self._proxy_client.ask
        if (state := ask("state", self)) is None:
            return False
        if not isinstance(other, _Proxy):
            return bool(state == other)
        return bool(state == ask("state", other) and ask("eq", self, other))

    def __hash__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[object]:
        iterator: Iterator[object] = self._proxy_client.ask("iter", self)
        return iterator

    def __contains__(self, item: object) -> bool:
        if _is_built(self):
            return bool(self._proxy_client.ask("contains", self, item))
        return any(each == item for each in self)

    def __instancecheck__(self, value: object) -> bool:
        return bool(self._proxy_client.ask("isinstance", value, self))

    def __enter__(self) -> object:
        return self._proxy_client.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """Never swallows an exception, which could be a failed assertion."""
        self._proxy_client.ask("getattr", self, "__exit__")(None, None, None)


def _is_built(proxy: _Proxy) -> bool:
    return isinstance(proxy._proxy_key, str) or proxy._proxy_key in proxy._proxy_client.built


def _forward(name: str) -> Callable[..., object]:
    return lambda self, *operands: self._proxy_client.ask(name, self, *operands)


def _operator(name: str, *, reflected: bool = False) -> Callable[[_Proxy, object], object]:
    """A plain operand could be the expected value, as in `abs(f(x) - 0.5) < 1e-6`. It may only scale what was built."""

    def apply(self: _Proxy, other: object) -> object:
        if not isinstance(other, _Proxy) and not (name in ("mul", "truediv", "pow") and _is_built(self)):
            return NotImplemented
        result = self._proxy_client.ask(name, *((other, self) if reflected else (self, other)))
        if isinstance(result, _Proxy) and _is_built(self):
            self._proxy_client.built.add(result._proxy_key)
        return result

    return apply


for _name in ("bool", "len", "next", "reversed", "str", "repr", "int", "float", "abs", "round", "neg"):
    setattr(_Proxy, f"__{_name}__", _forward(_name))
for _name in ("getitem", "setitem", "delitem", "setattr"):
    setattr(_Proxy, f"__{_name}__", _forward(_name))
for _name in ("add", "sub", "mul", "matmul", "truediv", "floordiv", "pow", "and_", "or_", "lt", "le", "gt", "ge"):
    setattr(_Proxy, f"__{_name.rstrip('_')}__", _operator(_name))
_Proxy.__rmul__ = _operator("mul", reflected=True)  # type: ignore[attr-defined]
