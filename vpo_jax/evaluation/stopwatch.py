"""Wall-clock time without compilation, which a policy in use has paid long ago."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax


@contextlib.contextmanager
def stopwatch() -> Iterator[Callable[[], float]]:
    """Gives a function that tells the seconds so far, less those that JAX spent tracing, lowering and compiling."""
    spans: list[tuple[float, float]] = []

    def note(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):  # A span ends after those within it, and takes their place.
            spans[:] = [*(span for span in spans if span[0] < start_time), (start_time, end_time)]

    started = time.perf_counter()
    jax.monitoring.register_event_time_span_listener(note)
    try:
        yield lambda: max(time.perf_counter() - started - sum(end - start for start, end in spans), 0.0)
    finally:
        jax.monitoring.unregister_event_time_span_listener(note)
