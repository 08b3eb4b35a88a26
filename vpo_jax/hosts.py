"""What the processes of a multi-host run say to each other. All of them must make the same calls, in order."""

import pickle
import socket
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

_Value = TypeVar("_Value")


def is_first_host() -> bool:
    """Whether this process writes the logs."""
    return jax.process_index() == 0


def place_of(path: Path) -> str:
    """A path for a message, with this host's name if there are others."""
    return f"{path} on the host {socket.gethostname()}" if jax.process_count() > 1 else str(path)


def gather(value: _Value) -> list[_Value]:
    """Every process's value, in process order."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = maximum(data.size)
    padded = np.pad(data, (0, (1 << longest.bit_length()) - data.size))  # Few sizes, so few compilations.
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def maximum(number: int) -> int:
    """The largest of the processes' numbers. It takes one exchange, where `gather` takes two."""
    return int(multihost_utils.process_allgather(np.int32(number)).max()) if jax.process_count() > 1 else number


def share(folder: Path) -> bool:
    """Whether all processes see the same files in a folder, which the first one makes."""
    if jax.process_count() == 1:
        return True
    probe = folder / f".{on_first_host(uuid.uuid4)}"
    on_first_host(lambda: probe.mkdir(parents=True))
    missing = maximum(not probe.exists())
    on_first_host(probe.rmdir)
    return not missing


def to_host(array: jax.Array) -> np.ndarray:
    """The whole array, on every process."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def on_first_host(action: Callable[[], _Value]) -> _Value:
    """Runs `action` on the first process. All of them return its result, or raise its error."""
    if jax.process_count() == 1:
        return action()
    result, error = None, None
    if is_first_host():
        try:
            result = action()
        except Exception as caught:
            error = caught
    result, error = gather((result, error))[0]
    if error is not None:
        raise error
    return cast(_Value, result)
