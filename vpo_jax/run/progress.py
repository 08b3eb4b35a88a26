"""A progress bar on standard error that also says when the wait is for the compiler."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import tqdm.auto

from vpo_jax.model import hosts

_COMPILATION = "/jax/core/compile/backend_compile_duration"
_SLOW_TO_COMPILE = {
    "prefill": "the sampler",
    "decode": "the sampler",
    "listen": "the sampler",
    "gradient": "the update",
}


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, done: int = 0, unit: str = "step") -> Iterator[Any]:
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    bar = tqdm.auto.tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        mininterval=0.2 if watched else 15,
        maxinterval=60,
        dynamic_ncols=watched,
        disable=not hosts.is_first_host(),
    )

    def begin(event: str, value: float, **details: Any) -> None:
        name = str(details.get("fun_name")).removeprefix("jit(").removesuffix(")")
        if event == _COMPILATION and name in _SLOW_TO_COMPILE:
            bar.set_description(f"{label} (compiling {_SLOW_TO_COMPILE[name]})")

    def end(event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILATION and not bar.disable and "(compiling" in bar.desc:
            bar.set_description(label, refresh=watched)

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)
    try:
        yield bar
    finally:
        jax.monitoring.unregister_scalar_listener(begin)
        jax.monitoring.unregister_event_duration_listener(end)
        bar.close()
