"""The compiled update: a micro-batch's gradient, and the optimizer's step on the sum of those."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from vpo_jax import kernels
from vpo_jax.model.decoder import Params, abstract_params
from vpo_jax.model.logprobs import Scored, Softmax, continuation_routes
from vpo_jax.model.policy import Policy, decoder_of, trainable
from vpo_jax.model.sharding import on
from vpo_jax.training.batching import Batch
from vpo_jax.training.head import abstract_head, predictor
from vpo_jax.training.losses import Loss
from vpo_jax.types import Head, Tokens, Tree

OWN = "own:"  # opens the name of a metric that the user's loss returned


@functools.partial(jax.jit, static_argnames=("packed", "softmax", "loss", "kept"))
def gradient(
    policy: Policy,
    reference: Policy | None,
    batch: Batch,
    step: ArrayLike = 1,
    head_weights: Params | None = None,
    *,
    packed: int,
    softmax: Softmax,
    loss: Loss,
    kept: int | None = None,
) -> tuple[Params, dict[str, jax.Array]]:
    """The gradient of one micro-batch's share of the loss, and its share of the step's metrics.

    A metric is a scalar that adds up over micro-batches, or a pair of a sum and a count.
    """
    mask = batch.weights != 0
    scripted = mask & batch.scripted[..., None]
    sampled = mask & ~scripted

    logprobs_of = functools.partial(_logprobs, batch=batch, packed=packed, softmax=softmax, kept=kept)

    def total(per_token: jax.Array) -> jax.Array:
        return jnp.where(mask, batch.weights * per_token, 0).sum()

    anchor = jnp.zeros(mask.shape) if reference is None else logprobs_of(reference)[0]

    def objective(params: Params, head_weights: Params) -> tuple[jax.Array, dict[str, jax.Array]]:
        trained, predict = Policy(policy.spec, policy.params | params), predictor(loss.head, head_weights)
        logprobs, entropy, routes, predictions = logprobs_of(trained, predict=predict)
        old = jnp.where(scripted, jax.lax.stop_gradient(logprobs), batch.old_logprobs)
        gap, shares, weights = jnp.abs(logprobs - old), dict[str, jax.Array](), None
        if loss.importance_cap:  # The loss then compares the trainer with itself.
            own = jax.lax.stop_gradient(logprobs) if batch.own_logprobs is None else batch.own_logprobs
            old, (weights, shares) = own, _importance(own - old, sampled, loss.importance_cap)
        if routes is not None:
            theirs = jnp.zeros_like(routes) if batch.routes is None else batch.routes
            shares["routing_gap"] = _share(routes != theirs, sampled[..., None] & (theirs != 0))
        teacher = jnp.zeros(mask.shape) if batch.teacher_logprobs is None else batch.teacher_logprobs
        ids = batch.tokens if batch.targets is None else batch.targets
        *fields, ids, teacher = (
            jnp.where(mask, x, 0) for x in (logprobs, old, anchor, entropy, batch.advantages, ids, teacher)
        )
        per_token, own_metrics = loss.function(Tokens._make([*fields, mask, scripted, ids, jnp.asarray(step), teacher]))
        shares |= {OWN + name: jnp.stack([total(x), batch.weights.sum()]) for name, x in own_metrics.items()}
        value = total(per_token if weights is None else weights * per_token)
        if loss.head and batch.head_targets is not None:
            shares["head_loss"] = total(loss.head.loss(predictions, batch.head_targets))
            value += shares["head_loss"]
        metrics = {"loss": value, "logprob_gap": total(gap), **shares}
        return value, metrics | ({} if reference is None else {"kl": total(kernels.kl_penalty(logprobs, anchor))})

    (grads, of_head), metrics = jax.grad(objective, (0, 1), has_aux=True)(trainable(policy), head_weights or {})
    grads, shapes = grads | of_head, abstract_params(policy.spec) | abstract_head(loss.head, policy.spec)
    layout = {name: shapes[name].sharding for name in grads}
    grads, metrics = jax.lax.with_sharding_constraint((grads, metrics), (layout, on(policy.spec.mesh)))
    return grads, metrics


@functools.partial(jax.jit, static_argnames=("packed", "softmax", "head"))
def score(
    policy: Policy,
    batch: Batch,
    head_weights: Params | None = None,
    *,
    packed: int,
    softmax: Softmax,
    head: Head | None = None,
) -> Tree:
    """A micro-batch's log-probs and entropies `[B, G, L]`, or a head's predictions, where every host can read them."""
    found = _logprobs(policy, batch, packed, softmax, None, predictor(head, head_weights))
    return jax.lax.with_sharding_constraint(found[3:] if head else found[:2], on(policy.spec.mesh))


def _logprobs(
    policy: Policy,
    batch: Batch,
    packed: int,
    softmax: Softmax,
    kept: int | None,
    predict: Callable[[jax.Array], jax.Array] | None = None,
) -> Scored:
    inputs = decoder_of(policy), batch.prompts, batch.tokens, batch.lengths
    return continuation_routes(
        *inputs, packed=packed, softmax=softmax, kept=kept, scored=batch.targets, predict=predict
    )


def _importance(log_ratio: jax.Array, sampled: jax.Array, cap: float) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Truncated importance weights (Ionides, 2008), and their metrics. A token that was not sampled weighs 1."""
    weights = jnp.where(sampled, jnp.minimum(jnp.exp(log_ratio), cap), 1)
    return weights, {
        "importance_weight": _share(weights, sampled),
        "importance_capped": _share(log_ratio > math.log(cap), sampled),
    }


def _share(values: jax.Array, counted: jax.Array) -> jax.Array:
    return jnp.stack([jnp.where(counted, values, 0).sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32)])


@functools.partial(jax.jit, donate_argnums=0)
def accumulate(total: Tree, part: Tree) -> Tree:
    return jax.tree.map(jnp.add, total, part)


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames=("params", "state"))
def apply(
    params: Params, state: Tree, grads: Params, scale: jax.Array, *, optimizer: optax.GradientTransformation
) -> tuple[Params, Tree]:
    """Adds `scale` times the optimizer's updates to the weights, in place."""
    updates, state = optimizer.update(grads, state, params)
    return jax.tree.map(lambda weight, change: weight + scale * change, params, updates), state


norm = jax.jit(optax.tree.norm)
