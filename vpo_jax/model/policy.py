"""A decoder with its weights."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from vpo_jax import hosts
from vpo_jax.errors import UserError
from vpo_jax.model import linear_attention
from vpo_jax.model.blocked import causal_attention
from vpo_jax.model.decoder import Decoder, ModelSpec, Params, abstract_params, bind, used_as
from vpo_jax.model.layers import Mixers
from vpo_jax.model.sharding import on, place
from vpo_jax.model.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a policy's config and tokenizer are. All compare equal: they bear neither on a compile nor on a pytree."""

    folder: Path | None = dataclasses.field(default=None, compare=False)
    thinking: bool = dataclasses.field(default=False, compare=False)  # as it was trained
    base: str | None = dataclasses.field(default=None, compare=False)  # the model or folder that has its frozen weights

    def require(self) -> Path:
        if self.folder is None:
            raise UserError("This policy has no tokenizer. Take one from `load_policy`, or a trainer's `policy`.")
        return self.folder

    @functools.cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return load_tokenizer(self.require())


@functools.partial(jax.tree_util.register_dataclass, data_fields=["params"], meta_fields=["spec", "origin"])
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Policy:
    """A language model on a mesh. It is a pytree of its weights, so compiled functions take it as an argument."""

    spec: ModelSpec
    params: Params
    origin: Origin = Origin()

    @property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        """The model's transformers tokenizer."""
        return self.origin.tokenizer

    def logits(self, token_ids: ArrayLike | Sequence[Sequence[int]]) -> jax.Array:
        """Float32 next-token logits `[B, L, V]` for ids `[B, L]`, padded on the right.

        It also works under `jit` and `grad`. An id outside the vocabulary cannot raise there, and makes its row NaN.
        """
        ids = token_ids if isinstance(token_ids, jax.core.Tracer) else np.asarray(token_ids)
        vocab_size, mesh = self.spec.architecture.vocab_size, self.spec.mesh
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise UserError(f"token_ids must be integers of shape [B, L], not {ids.dtype} of shape {ids.shape}.")
        if (reach := self.spec.architecture.rope.reach) and ids.shape[1] > reach:
            raise UserError(f"This model's LongRoPE is supported up to {reach} tokens, not {ids.shape[1]}. Give fewer.")
        known = (ids >= 0) & (ids < vocab_size)
        padding = [(0, -len(ids) % mesh.shape["fsdp"]), (0, 0)]
        if not isinstance(ids, np.ndarray):
            return jnp.where(
                jnp.all(known, axis=1)[:, None, None], _logits(self, jnp.pad(ids, padding))[: len(ids)], jnp.nan
            )
        if not known.all():
            raise UserError(f"token_ids must lie in 0 to {vocab_size - 1}. Encode them with this model's tokenizer.")
        logits: jax.Array = _logits(self, place(np.pad(ids, padding).astype(np.int32), on(mesh, "fsdp")))
        return logits[: len(ids)]


def decoder_of(policy: Policy) -> Decoder:
    return bind(policy.spec, policy.params)


@jax.jit
def _logits(policy: Policy, ids: jax.Array) -> jax.Array:
    decoder, (rows, length) = decoder_of(policy), ids.shape
    recur = functools.partial(linear_attention.advance, policy.spec, jnp.full(rows, length))
    mixers = Mixers(lambda q, k, v, _, window: causal_attention(q, k, v, window), recur)
    return decoder.logits(decoder(ids, jnp.arange(length), mixers).hidden)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def trainable(policy: Policy) -> Params:
    """The adapters if there are any, else all weights."""
    return {name: x for name, x in policy.params.items() if is_adapter(name) or not policy.spec.lora_rank}


def snapshot(params: Params, spec: ModelSpec) -> Params:
    """A copy of these weights on the spec's mesh, in the dtypes in which they are used."""
    shapes = abstract_params(spec)

    def copy(name: str, weight: jax.Array) -> jax.Array:
        weight, sharding = jnp.array(weight, used_as(name, spec), copy=True), shapes[name].sharding
        if weight.is_fully_addressable or weight.sharding.device_set == sharding.device_set:
            return cast(jax.Array, jax.device_put(weight, sharding))
        # JAX cannot copy between meshes that span hosts.
        return cast(jax.Array, place(hosts.to_host(weight), sharding))

    return {name: copy(name, weight) for name, weight in params.items()}


def random_params(shapes: dict[str, jax.ShapeDtypeStruct], seed: int) -> Params:
    """Fresh weights, made in their shards. Adapters start as no change."""

    def make() -> Params:
        keys = jax.random.split(jax.random.key(seed), len(shapes))
        params = {}
        for key, (name, like) in zip(keys, shapes.items(), strict=True):
            if name.endswith(("norm.weight", "bias", "lora_b")):
                params[name] = jnp.full(like.shape, name.endswith("norm.weight"), like.dtype)
            else:
                params[name] = jax.random.normal(key, like.shape, like.dtype) * (3 * like.shape[-1]) ** -0.5
        return params

    return dict(jax.jit(make, out_shardings={name: like.sharding for name, like in shapes.items()})())


def not_finite(policy: Policy) -> list[str]:
    """The names of the weights that hold a NaN or an infinity."""
    return [name for name, finite in jax.device_get(_finite(policy.params)).items() if not finite]


@jax.jit
def _finite(params: Params) -> dict[str, jax.Array]:
    return {name: jnp.isfinite(weight).all() for name, weight in params.items()}


def fingerprint(policy: Policy) -> int:
    """A checksum of the weights that is the same on every mesh, and in either dtype.

    Quantized weights count by their scales, since devices may round a code differently.
    """
    return int(_checksum({name: x for name, x in policy.params.items() if not jnp.issubdtype(x.dtype, jnp.integer)}))


@jax.jit
def _checksum(params: Params) -> jax.Array:
    bits = [jax.lax.bitcast_convert_type(weight.astype(jnp.bfloat16), jnp.uint16) for weight in params.values()]
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in bits]).sum()
