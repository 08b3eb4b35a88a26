"""Matrix products, in the model's dtype and in the form that suits the device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vpo_jax.model.spec import ModelSpec
from vpo_jax.types import Tree

_FEW_ROWS = 64


def einsum(formula: str, a: jax.Array, b: jax.Array, result: DTypeLike | None = None) -> jax.Array:
    """A product in `a`'s dtype. Float32 means float32: accelerators would otherwise round the factors."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(formula, a, b.astype(a.dtype), precision=precision, preferred_element_type=result)


def project(spec: ModelSpec, x: jax.Array, weight: jax.Array, result: DTypeLike | None = None) -> jax.Array:
    """`[..., inputs]` times `[outputs, inputs]`, in the form that is fastest on the device."""
    if not spec.on_cpu:
        return einsum("...i,oi->...o", x, weight, result)
    apart: Callable[[jax.Array], jax.Array] = jax.lax.optimization_barrier
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= _FEW_ROWS:  # XLA repacks a product's right factor, so let that be the small one.
        y = apart(einsum("oi,ir->or", weight.astype(x.dtype), apart(rows.T), result)).T
    else:  # Kept apart, the backward pass gets a plain matrix, not a transpose with the activation's derivative inside.
        y = apart(einsum("ri,oi->ro", rows, weight, result))
    return y.reshape(*x.shape[:-1], -1)


def logits_of(spec: ModelSpec, hidden: jax.Array, table: jax.Array) -> jax.Array:
    """Float32 logits for these rows of the output table."""
    return (project if hidden.dtype == jnp.float32 else _project_wide)(spec, hidden, table)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project_wide(spec: ModelSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """With a float32 result, but derivatives in `x`'s dtype. The backward products would otherwise be in float32."""
    return project(spec, x, weight, jnp.float32)


@_project_wide.defjvp
def _narrow_derivative(spec: ModelSpec, primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    _, tangent = jax.jvp(functools.partial(project, spec), primals, tangents)
    return _project_wide(spec, *primals), tangent.astype(jnp.float32)
