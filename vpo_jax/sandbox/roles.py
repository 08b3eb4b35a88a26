"""What a process in the sandbox does, from the moment that the warden has forked it and set its limits.

An answer is a program (`program`), a function that is called once (`call`), or what test code uses (`serve`).
The test code (`check`) runs in another sandbox, and the two share nothing but a socket: see `proxy`.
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
    location, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == _SOURCE:
            location = f" at line {trace.tb_lineno}"
        trace = trace.tb_next
    return f"raised {type(error).__name__}{location}: {error}".removesuffix(": ")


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
    from . import proxy

    answer = _load("answer", sources)
    with open(_CHANNEL, "rb", closefd=False) as requests, open(_CHANNEL, "wb", closefd=False) as replies:
        proxy.serve(requests, replies, lambda name: _find(answer, name), _describe)


def _check(setup: str, names: Sequence[str], errors: Sequence[str], test: str) -> None:
    from . import proxy

    if "random" in setup + test:
        import random

        random.seed(0)  # The same answer gets the same reward.
    with open(_CHANNEL, "wb", closefd=False) as requests, open(_CHANNEL, "rb", closefd=False) as replies:
        client = proxy.Client(requests, replies)
        proxies = {name: client.error(name) if name in errors else client.proxy(name) for name in names}
        namespace: dict[str, object] = {"__name__": "check", **proxies}
        try:
            exec(setup, namespace)
            namespace.update(proxies)  # The set-up may have defined a stub.
            exec(test, namespace)
        except Exception as error:
            if id(error) in client.described:
                _fail(str, client.described[id(error)])
            if isinstance(error, AssertionError) and client.latest:
                _fail(proxy.describe_result, client.latest[0])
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
