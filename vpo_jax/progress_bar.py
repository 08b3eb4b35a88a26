"""Progress on standard error: a bar on a terminal or in a notebook, and otherwise a plain line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import jax
import tqdm.auto

from vpo_jax import hosts

_COMPILATION = "/jax/core/compile/backend_compile_duration"
_SLOW_TO_COMPILE = {"prefill": "the sampler", "decode": "the sampler", "gradient": "the update"}
_SECONDS_BETWEEN_LINES = 30
_LINE = "{desc}: {n}/{total} {unit}s [{elapsed}<{remaining}{postfix}]"


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, done: int = 0, unit: str = "step") -> Iterator[Callable[..., None]]:
    """Gives `advance(count, **metrics)`. It also says when the wait is for the compiler."""
    watched, shown = sys.stderr.isatty() or "ipykernel" in sys.modules, hosts.is_first_host()
    hidden = not (shown and watched)
    bar = tqdm.auto.tqdm(desc=label, total=total, initial=done, unit=unit, dynamic_ncols=True, disable=hidden)
    started = written = time.monotonic()
    count, note, said = done, "", set[str]()

    def say(line: str) -> None:
        if shown and not watched and line not in said:
            said.add(line)
            print(line, file=sys.stderr, flush=True)

    def report() -> None:
        elapsed = time.monotonic() - started
        say(
            bar.format_meter(
                count, total, elapsed, None, label, unit=unit, bar_format=_LINE, postfix=note, initial=done
            )
        )

    def advance(more: int, **metrics: float | None) -> None:
        nonlocal count, note, written
        count, note = count + more, ", ".join(f"{name}={x:.3g}" for name, x in metrics.items() if x is not None)
        bar.set_postfix_str(note, refresh=False)
        bar.update(more)
        if count < total and time.monotonic() - written >= _SECONDS_BETWEEN_LINES:
            written = time.monotonic()
            report()

    def begin(event: str, value: float, **details: object) -> None:
        name = str(details.get("fun_name")).removeprefix("jit(").removesuffix(")")
        if event == _COMPILATION and name in _SLOW_TO_COMPILE:
            bar.set_description(f"{label} (compiling {_SLOW_TO_COMPILE[name]})")
            say(f"{label}: compiling {_SLOW_TO_COMPILE[name]}")

    def end(event: str, duration_secs: float, **details: object) -> None:
        if event == _COMPILATION and not hidden and "(compiling" in bar.desc:
            bar.set_description(label)

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)
    try:
        yield advance
        if count > done:
            report()
    finally:
        jax.monitoring.unregister_scalar_listener(begin)
        jax.monitoring.unregister_event_duration_listener(end)
        bar.close()
