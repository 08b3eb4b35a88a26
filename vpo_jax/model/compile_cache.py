"""JAX's persistent cache of compiled programs."""

import contextlib
import functools
import logging
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from vpo_jax import hosts
from vpo_jax.files import cache_folder


@functools.cache
def set_up() -> None:
    """Keeps compiled programs in JAX_COMPILATION_CACHE_DIR, or else in our own folder. All hosts must call it."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()  # JAX reads these only once, and the user's program may have compiled already.
    location = jax.config.values["jax_compilation_cache_dir"]
    if "://" in location:  # JAX would hand a path under it to XLA, which opens only local files.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if not jax.distributed.is_initialized():
        return
    wanted = jax.config.values["jax_enable_compilation_cache"]
    _enable(False)  # The hosts' exchanges below are compiled too.
    # A cached program whose collectives span CPU processes can deadlock: it does under JAX 0.12.1.
    deadlocks = jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11)
    _enable(all(hosts.gather(wanted)) and not deadlocks and _is_shared(location))


def _enable(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX reads that setting only once.


def _is_shared(location: str) -> bool:
    """Either every host finds a program in the cache, or none may.

    XLA splits a GPU's autotuning among the hosts, and one that finds the program never reports its share, so the
    others wait for a day. Tuning apart is no remedy, since the hosts could then run different programs. The location
    is part of a program's key, so it must be spelled alike.
    """
    with contextlib.suppress(OSError):
        if len(set(hosts.gather(location))) == 1 and ("://" in location or hosts.share(Path(location))):
            return True
    if hosts.is_first_host():
        logging.getLogger(__name__).warning(
            "The hosts do not share a writable compilation cache in %s, so they compile everything at each start. "
            "Set JAX_COMPILATION_CACHE_DIR to one shared folder or gs:// URL.",
            location,
        )
    return False
