"""What a process in the sandbox does, from the moment that the warden has forked it and set its limits.

An answer is a program (`program`), a function that is called once (`call`), or functions that test code calls
(`serve`). The test code (`check`) runs in another sandbox, and the two share nothing but a socket for plain data.
"""

import contextlib
import marshal
import os
import sys
import types
from collections.abc import Callable, Sequence

OUT_OF_MEMORY = 99  # an exit status
_CHANNEL = 3  # the file for a call's result, or the socket between `serve` and `check`
_REPORT = 4  # the file that says why a run failed
_SOURCE = "answer.py"
_SCALARS = (bool, int, float, complex, str, bytes, bytearray)
_COLLECTIONS = (list, tuple, set, frozenset)


def play(request: int, stdin: int, stdout: int, channel: int, report: int) -> None:
    """Plays the role that the file `request` names. The exit status is 0 if the role was played to its end."""
    with open(request, "rb") as file:
        role, arguments = marshal.load(file)
    for target, source in enumerate((stdin, stdout, os.open(os.devnull, os.O_WRONLY), channel, report)):
        os.dup2(source, target)
    os.closerange(_REPORT + 1, 64)
    for number, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        stream = open(number, mode, encoding="utf-8", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.set_int_max_str_digits(0)
    roles: dict[str, Callable[..., None]] = {"program": _program, "call": _call, "serve": _serve, "check": _check}
    try:
        roles[role](*arguments)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    except BaseException as error:
        _fail(_describe, error)
    if role != "program":  # A program ends as Python does: its threads are joined and its files flushed.
        os._exit(0)


def _fail(describe: Callable[..., str], cause: object) -> None:
    """Reports the cause and exits, even if describing it fails."""
    try:
        os.pwrite(_REPORT, describe(cause).encode(errors="replace"), 0)
    finally:
        os._exit(1)


def _describe(error: BaseException) -> str:
    """An exception, and the last line of the answer that ran. Importing `traceback` would take longer than a test."""
    place, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == _SOURCE:
            place = f" at line {trace.tb_lineno}"
        trace = trace.tb_next
    return f"raised {type(error).__name__}{place}: {error}".removesuffix(": ")


def _program(sources: Sequence[str]) -> None:
    with contextlib.suppress(SystemExit):
        _load("__main__", sources)


def _call(sources: Sequence[str], name: str) -> None:
    import json

    arguments = [json.loads(line) for line in sys.stdin if line.strip()]
    result = _find(_load("answer", sources), name)(*arguments)
    with open(_CHANNEL, "w", closefd=False) as file:
        file.write(json.dumps(_plain(result)))


def _serve(sources: Sequence[str]) -> None:
    import pickle

    answer = _load("answer", sources)
    with open(_CHANNEL, "rb", closefd=False) as calls:
        while calls.peek(1):
            name, arguments, keywords = pickle.load(calls)
            _send(_find(answer, name)(*arguments, **keywords))


def _check(setup: str, names: Sequence[str], test: str) -> None:
    import pickle

    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            if (module, name) != ("builtins", "complex"):
                raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
            return complex

    latest: list[object] = []  # the result of the last call, once there is one

    def proxy(name: str) -> Callable[..., object]:
        def call(*arguments: object, **keywords: object) -> object:
            try:
                _send((name, arguments, keywords))
                latest[:] = [PlainUnpickler(results).load()]
                return latest[0]
            except BaseException:
                os._exit(1)  # Test code could swallow an exception.

        return call

    if "random" in setup + test:
        import random

        random.seed(0)  # The same answer gets the same reward.
    with open(_CHANNEL, "rb", closefd=False) as results:
        proxies = {name: proxy(name) for name in names}
        namespace: dict[str, object] = {"__name__": "check", **proxies}
        exec(setup, namespace)
        namespace.update(proxies)  # The set-up may have defined a stub.
        try:
            exec(test, namespace)
        except AssertionError:
            if latest:
                _fail("returned {!r}".format, latest[0])
            raise


def _load(name: str, sources: Sequence[str]) -> dict[str, object]:
    sys.modules[name] = module = types.ModuleType(name)
    for source in sources:
        exec(compile(source, _SOURCE, "exec"), vars(module))
    return vars(module)


def _find(answer: dict[str, object], name: str) -> Callable[..., object]:
    """The method of the answer's `Solution`, or else its function."""
    solution = answer.get("Solution")
    function: object = answer.get(name)
    if callable(solution) and hasattr(solution, name):
        function = getattr(solution(), name)
    if not callable(function):
        raise NameError(f"there is no function {name!r}")
    return function


def _send(value: object) -> None:
    import pickle

    with open(_CHANNEL, "wb", closefd=False) as channel:
        pickle.dump(_plain(value), channel, protocol=5)


def _plain(value: object) -> object:
    """`value` in built-in types alone, so that a Counter or a NumPy integer counts. The reader trusts none of this."""
    if value is None or type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for collection in _COLLECTIONS:
        if isinstance(value, collection):
            return collection(map(_plain, value))
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise TypeError(f"a {type(value).__name__} is not plain data")
