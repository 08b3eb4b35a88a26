"""What the processes of a multi-host run say to each other. All of them must make the same calls, in order."""

import contextlib
import pickle
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_Value = TypeVar("_Value")
_of_thread = threading.local()


def is_first_host() -> bool:
    """Whether this process writes the logs."""
    return jax.process_index() == 0


def place_of(path: Path) -> str:
    """A path for a message, with this host's name if there are others."""
    return f"{path} on the host {socket.gethostname()}" if jax.process_count() > 1 else str(path)


@contextlib.contextmanager
def exchanging_over(mesh: Mesh | None) -> Iterator[None]:
    """Keeps this thread's exchanges on these devices. Two threads on the same ones would get out of order."""
    before, _of_thread.mesh = getattr(_of_thread, "mesh", None), mesh
    try:
        yield
    finally:
        _of_thread.mesh = before


def gather(value: _Value) -> list[_Value]:
    """Every process's value, in process order."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = maximum(data.size)
    padded = np.pad(data, (0, (1 << longest.bit_length()) - data.size))  # Few sizes, so few compilations.
    return [pickle.loads(row.tobytes()) for row in _stacked(padded)]


def maximum(number: int) -> int:
    """The largest of the processes' numbers. It takes one exchange, where `gather` takes two."""
    return int(_stacked(np.array([number], np.int32)).max()) if jax.process_count() > 1 else number


def _stacked(row: np.ndarray) -> np.ndarray:
    """Every process's row, in process order."""
    own: Mesh | None = getattr(_of_thread, "mesh", None)
    devices = sorted(own.devices.flat if own else jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.reshape(devices, (jax.process_count(), -1)), ("hosts", "devices"))
    return to_host(jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("hosts")), row[None]))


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
