"""Computes the same things in different ways on the devices, and says how far the results lie apart.

The model is small and random, with the heads of the one that is to be trained, since those choose the kernels.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax import hosts
from vpo_jax.config.plan import Batching, Sampling
from vpo_jax.hardware.timing import numbers_as_words
from vpo_jax.model import backends
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy, random_params
from vpo_jax.model.sharding import on, place
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Request, replies_to
from vpo_jax.training import update
from vpo_jax.training.batching import Row, pack
from vpo_jax.training.losses import Loss
from vpo_jax.types import Json, Tokens

_VOCABULARY, _GROUP = 512, 4
# Of a log-prob's mean error, and of a gradient's relative error. Each is a few times what rounding gives.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 0.05}


def compare(spec: ModelSpec) -> dict[str, Json]:
    """For each comparison, its `error`, its `tolerance` and whether it `passed`, or else why it was `skipped`."""
    shape = dataclasses.replace(spec.architecture, vocab_size=_VOCABULARY, width=128, mlp_width=256, layers=2)
    spec, tolerance = dataclasses.replace(spec, architecture=shape), _TOLERANCE[spec.dtype]
    plain = dataclasses.replace(spec, attention="xla")
    rows = _sampled(_policy(spec))
    gap, gradient = _gradient(spec, rows)
    results = {"sampler_and_trainer": _verdict(gap, tolerance), **_kernels(spec)}
    if backends.fused(spec, "training"):
        fused, gradient = gradient, _gradient(plain, rows)[1]
        results["fused_and_plain_gradient"] = _verdict(_distance(fused, gradient), tolerance)
    if spec.mesh.size == 1:
        return results | {"sharded_and_unsharded": {"skipped": "The mesh has one device."}}
    alone = jax.sharding.Mesh(np.array([jax.local_devices()[:1]]), spec.mesh.axis_names)
    gap, unsharded = _gradient(dataclasses.replace(plain, mesh=alone), rows)
    return results | {"sharded_and_unsharded": _verdict(np.maximum(gap, _distance(gradient, unsharded)), tolerance)}


def _kernels(spec: ModelSpec) -> dict[str, Json]:
    """A CPU has no fused kernels of its own, and interprets the TPU's."""
    results, shape = {}, spec.architecture
    for use, names in backends.FUSED.items():
        name = backends.kernel_of(spec, use, spec.platform) or names["tpu"]
        try:
            error = backends.kernel_error(name, use, shape.heads // shape.kv_heads, shape.head_dim)
            result = _verdict(error, backends.TOLERANCE)
        except Exception as failure:  # Training then says so too, and takes the plain path.
            result = {"skipped": f"The kernel does not run here: {type(failure).__name__}: {failure}"}
        results[f"fused_and_plain_{use}"] = {"kernel": name + " (interpreted)" * spec.on_cpu, **result}
    return results


def _policy(spec: ModelSpec) -> Policy:
    """The projections are twice their usual size, so that attention is sharp, and a wrong mask shows."""
    params = random_params(abstract_params(spec), 0)
    return Policy(spec, {name: 2 * x if "proj" in name else x for name, x in params.items()})


def _sampled(policy: Policy) -> list[Row]:
    """Replies of uneven lengths, some of which fill several pages, to prompts of uneven lengths."""
    rng, limit = np.random.default_rng(0), 96 if policy.spec.on_cpu else 384
    prompts = [rng.integers(_VOCABULARY, size=rng.integers(34, 48)) for _ in range(2 * policy.spec.mesh.shape["fsdp"])]
    requests = [
        Request(i, i // _GROUP, prompts[i // _GROUP], np.array([0, i], np.uint32)) for i in range(len(prompts) * _GROUP)
    ]
    chat = numbers_as_words(_VOCABULARY, tuple(range(0, _VOCABULARY, limit)))
    sampling = Sampling(temperature=1.0, max_new_tokens=limit, cache_tokens=4096, few_shapes=True)
    replies = replies_to(Engine(policy, chat, sampling), requests)
    total = sum(len(reply.token_ids) for reply in replies)
    return [
        Row(
            request.prompt,
            False,
            x.token_ids,
            x.logprobs,
            np.full(len(x.logprobs), rng.normal()),
            np.full(len(x.logprobs), 1 / total),
        )
        for request, x in zip(requests, replies, strict=True)
    ]


def _gradient(spec: ModelSpec, rows: Sequence[Row]) -> tuple[float, np.ndarray]:
    """The mean gap between the sampler's log-probs and the trainer's, and the gradient as one vector."""
    count, longest = len(rows) // _GROUP, max(len(row.tokens) for row in rows)
    batching = Batching(
        prompts_per_step=count,
        minibatch_prompts=count,
        group_size=_GROUP,
        max_new_tokens=longest,
        passes=1,
        average="token",
        mask_truncated=False,
        micro_batch_tokens=2**30,
        few_shapes=False,
    )
    ((batch, packed, _),) = pack(rows, batching, spec.mesh.shape["fsdp"])
    options = {"packed": packed, "softmax": Softmax(1.0, _VOCABULARY), "loss": Loss(_policy_gradient, False)}
    grads, metrics = update.gradient(_policy(spec), None, place(batch, on(spec.mesh, "fsdp")), **options)
    return float(metrics["logprob_gap"]), np.concatenate([hosts.to_host(x).ravel() for x in grads.values()])


def _policy_gradient(tokens: Tokens) -> tuple[jax.Array, dict[str, jax.Array]]:
    return jnp.negative(tokens.advantages * tokens.logprobs), {}


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _verdict(error: float, tolerance: float) -> Json:
    """An error that is not a number is written as null, and fails."""
    return {
        "error": float(f"{error:.2g}") if np.isfinite(error) else None,
        "tolerance": tolerance,
        "passed": bool(error <= tolerance),
    }
