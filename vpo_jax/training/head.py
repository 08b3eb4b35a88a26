"""The weights of a method's `Head`. They stand beside the policy's trained ones, under a prefix of their own."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from vpo_jax.errors import UserError
from vpo_jax.model.decoder import ModelSpec, Params
from vpo_jax.model.sharding import on
from vpo_jax.types import Head
from vpo_jax.user_file import explained

_PREFIX = "head:"


def check_head(head: Head, width: int) -> None:
    def tried(hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        predictions = head.predict(head.init(jax.random.key(0), width), hidden)
        return predictions, head.loss(predictions, jnp.zeros(hidden.shape[:2]))

    with explained("The method's head"):
        shapes = [x.shape for x in jax.eval_shape(tried, jax.ShapeDtypeStruct((2, 3, width), jnp.float32))]
    if shapes != [(2, 3)] * 2:
        raise UserError(
            f"For 2 × 3 tokens, the head's predictions have the shape {shapes[0]}, and its loss {shapes[1]}. "
            "Return one number for each token."
        )


def abstract_head(head: Head | None, spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """Each weight is split along its first axis, if `fsdp` divides that."""
    shapes = jax.eval_shape(functools.partial(_made, head, spec, 0)) if head else {}
    split = {name: x.ndim > 0 and not x.shape[0] % spec.mesh.shape["fsdp"] for name, x in shapes.items()}
    return {name: x.update(sharding=on(spec.mesh, *["fsdp"] * split[name])) for name, x in shapes.items()}


def new_head(head: Head, spec: ModelSpec, seed: int) -> Params:
    layout = {name: like.sharding for name, like in abstract_head(head, spec).items()}
    return dict(jax.jit(functools.partial(_made, head, spec, seed), out_shardings=layout)())


def predictor(head: Head | None, weights: Params | None) -> Callable[[jax.Array], jax.Array] | None:
    if not (head and weights):
        return None
    return functools.partial(head.predict, {name.removeprefix(_PREFIX): x for name, x in weights.items()})


def _made(head: Head, spec: ModelSpec, seed: int) -> Params:
    weights = head.init(jax.random.key(seed), spec.architecture.width)
    return {_PREFIX + name: jnp.asarray(x, jnp.float32) for name, x in weights.items()}
