"""LoRA adapters (Hu et al., 2021) on every projection but routers and routed experts, and the base beneath them."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from vpo_jax.model import quantized
from vpo_jax.model.decoder import ModelSpec, Params, abstract_params, stored_as
from vpo_jax.model.policy import Policy, is_adapter, random_params
from vpo_jax.model.products import einsum


def add_adapters(policy: Policy, rank: int, alpha: float, seed: int) -> Policy:
    """The same function, with adapters to train."""
    spec = dataclasses.replace(policy.spec, lora_rank=rank, lora_alpha=alpha)
    shapes = {name: like for name, like in abstract_params(spec).items() if is_adapter(name)}
    return Policy(spec, policy.params | random_params(shapes, seed), policy.origin)


def without_adapters(policy: Policy) -> Policy:
    """The frozen base, sharing its weights with `policy`."""
    base = {name: weight for name, weight in policy.params.items() if not is_adapter(name)}
    return Policy(dataclasses.replace(policy.spec, lora_rank=0, lora_alpha=0.0), base, policy.origin)


def merge_adapters(policy: Policy, *, apart: bool = False) -> Policy:
    """The same function, as a base. Rounding would erase adapters, so they stay `apart` from quantized weights."""
    if not (spec := policy.spec).lora_rank:
        return policy
    base, scale = without_adapters(policy), spec.lora_alpha / spec.lora_rank
    params, frozen = (
        dict(base.params),
        spec.frozen_rank + spec.lora_rank if spec.quantize or spec.frozen_rank or apart else 0,
    )
    for stem in (name.removesuffix("lora_a") for name in policy.params if name.endswith(".lora_a")):
        a, b = policy.params[stem + "lora_a"], policy.params[stem + "lora_b"]
        if not frozen:
            weight = params[stem + "weight"]
            params[stem + "weight"] = jax.device_put(weight + scale * einsum("lor,lri->loi", b, a), weight.sharding)
            continue
        for name, new, axis in [(stem + "frozen_a", a, 1), (stem + "frozen_b", scale * b, 2)]:
            joined = jnp.concatenate([params[name], new], axis) if name in params else new
            params[name] = jax.device_put(joined, new.sharding)
    origin = dataclasses.replace(policy.origin, base=None)
    return Policy(dataclasses.replace(base.spec, frozen_rank=frozen), params, origin)


def quantized_params(spec: ModelSpec, name: str, layers: Iterable[jax.Array]) -> Params:
    """A projection's codes and scales, from its layers. Only one of those is needed at a time."""
    shapes, names = abstract_params(spec), (name, quantized.scales_of(name))
    fields = zip(*(jax.block_until_ready(quantized.quantize(x, spec.quantize)) for x in layers), strict=True)
    return {x: jax.device_put(jnp.stack(own), shapes[x].sharding) for x, own in zip(names, fields, strict=True)}


def converted(spec: ModelSpec, dtype: str, weight_of: Callable[[str], jax.Array]) -> Policy:
    """A base of this spec, from a function that gives each weight unquantized. They are taken one at a time."""
    params: Params = {}
    for name, like in abstract_params(dataclasses.replace(spec, quantize=None)).items():
        weight = weight_of(name)
        if spec.quantize and quantized.is_projection(name):
            params |= quantized_params(spec, name, (weight[layer] for layer in range(len(weight))))
        else:
            params[name] = jax.block_until_ready(jax.device_put(weight.astype(dtype), like.sharding))
    return Policy(spec, params)


def as_base(policy: Policy, quantize: str | None, dtype: str, *, apart: bool = False) -> Policy:
    """The policy as a base that is quantized in this way, if at all. Its other weights get this dtype.

    With `apart`, adapters stay beside weights that are not quantized too.
    """
    policy = merge_adapters(policy, apart=apart)
    params, kind = policy.params, policy.spec.quantize
    if kind == quantize and (kind or apart or not policy.spec.frozen_rank):
        params = {name: x.astype(stored_as(name, policy.spec, dtype)) for name, x in params.items()}
        return dataclasses.replace(policy, params=params)

    def weight_of(name: str) -> jax.Array:
        weight, stem = params[name], name.removesuffix("weight")
        if kind and quantized.is_projection(name):
            weight = _dequantized(quantized.Quantized(weight, params[quantized.scales_of(name)]), jnp.float32)
        if stem + "frozen_a" not in params:
            return weight
        return weight + einsum(
            "lor,lri->loi", *(params[stem + x].astype(jnp.float32) for x in ("frozen_b", "frozen_a"))
        )

    spec = dataclasses.replace(policy.spec, quantize=quantize, frozen_rank=0)
    origin = dataclasses.replace(policy.origin, base=None)
    return dataclasses.replace(converted(spec, dtype, weight_of), origin=origin)


_dequantized = jax.jit(quantized.dequantize, static_argnums=1)
