"""What every kernel does to its arguments first."""

from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# A function of these computes with its argument's own library, so NumPy callers compile nothing.
Array = TypeVar("Array", jax.Array, np.ndarray)


def as_float(values: ArrayLike, *, min_rank: int = 0) -> jax.Array:
    """An array of float32 or wider, with at least `min_rank` axes."""
    array = jnp.asarray(values)
    chex.assert_rank(array, set(range(min_rank, max(min_rank, array.ndim) + 1)))
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def as_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """A boolean array of `shape`; all true for None."""
    array = jnp.asarray(True if mask is None else mask).astype(bool)
    chex.assert_is_broadcastable(array.shape, shape)
    return jnp.broadcast_to(array, shape)


def check_option(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")
