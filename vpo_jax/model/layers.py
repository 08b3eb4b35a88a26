"""The modules that layers are made of. Modules and weights have their Hugging Face names and layouts.

A layer knows nothing of masks or caches: training, prefill and decoding each pass in their own `Mixers`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from vpo_jax.model import experts
from vpo_jax.model.architecture import Block, LinearAttention, MixtureOfExperts
from vpo_jax.model.linear_attention import Filters, Signals, State
from vpo_jax.model.products import einsum, project
from vpo_jax.model.quantized import Quantized
from vpo_jax.model.rope import Angles, rotate
from vpo_jax.model.spec import COSTLY, ModelSpec
from vpo_jax.types import Tree

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "gelu_pytorch_tanh": jax.nn.gelu}
# The names of the norms before and after attention, and before and after the MLP.
_NORMS = {
    "before": ("input_layernorm", "", "post_attention_layernorm", ""),
    "after": ("", "post_attention_layernorm", "", "post_feedforward_layernorm"),
    "both": ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


class Mixers(NamedTuple):
    """How tokens see each other. Both functions get their layer's slice of the memory."""

    # (queries, keys, values: [..., heads or kv_heads, head_dim], memory, window) -> like queries
    attend: Callable[[jax.Array, jax.Array, jax.Array, Tree, int | None], jax.Array]
    # for linear attention: (signals, filters, memory) -> like the values, and the new state
    recur: Callable[[Signals, Filters, Tree], tuple[jax.Array, State | None]]


def _weight(*axes: str) -> Tree:
    """A placeholder for a weight, with the logical name of each of its axes."""
    return nnx.Param(None, axes=axes)


class Weight(nnx.Module):
    """A module that is only its weight, and gets no adapter."""

    def __init__(self, *axes: str) -> None:
        self.weight = _weight(*axes)


class _Projection(nnx.Module):
    """A weight that may be quantized."""

    def __init__(self, spec: ModelSpec, *axes: str) -> None:
        self.weight = _weight(*axes)
        self.scales = _weight(*axes) if spec.quantize else nnx.data(None)

    @property
    def stored(self) -> jax.Array | Quantized:
        return (
            cast(jax.Array, self.weight[...]) if self.scales is None else Quantized(self.weight[...], self.scales[...])
        )


class _Linear(_Projection):
    def __init__(self, spec: ModelSpec, inputs: str, outputs: str, *, bias: bool) -> None:
        super().__init__(spec, outputs, inputs)
        self.spec = spec
        self.bias = _weight(outputs) if bias else nnx.data(None)
        if spec.lora_rank:
            self.lora_a, self.lora_b = _weight("rank", inputs), _weight(outputs, "rank")
        if spec.frozen_rank:
            self.frozen_a, self.frozen_b = _weight("frozen_rank", inputs), _weight(outputs, "frozen_rank")

    def __call__(self, x: jax.Array) -> jax.Array:
        spec, y = self.spec, project(self.spec, x, self.stored)

        def change(a: Tree, b: Tree, scale: float) -> jax.Array:
            # A GPU's compiler would join `a` to the weight, and so copy the weight for every decoded token.
            apart = jax.lax.optimization_barrier(x) if spec.platform == "gpu" else x
            return einsum("...r,or->...o", scale * einsum("...i,ri->...r", apart, a[...]), b[...])

        if spec.frozen_rank:
            y += change(self.frozen_a, self.frozen_b, 1.0)
        if spec.lora_rank:
            y += change(self.lora_a, self.lora_b, spec.lora_alpha / spec.lora_rank)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Norm(nnx.Module):
    """RMS normalization, in float32."""

    def __init__(self, spec: ModelSpec, axis: str = "norm", *, plain: bool = False) -> None:
        self.weight = _weight(axis)
        self.eps, self.centered = spec.architecture.norm_eps, spec.architecture.centered_norms and not plain

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normalized = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        gain = 1 + self.weight[...].astype(jnp.float32) if self.centered else self.weight[...]
        return jnp.asarray(normalized * gain, x.dtype)


class _Attention(nnx.Module):
    def __init__(self, spec: ModelSpec, window: int | None) -> None:
        shape = self.shape = spec.architecture
        self.window = window
        self.q_proj = _Linear(spec, "width", "gated_heads" if shape.gated_attention else "heads", bias=shape.qkv_bias)
        self.k_proj = _Linear(spec, "width", "kv_heads", bias=shape.qkv_bias)
        self.v_proj = _Linear(spec, "width", "kv_heads", bias=shape.qkv_bias)
        self.o_proj = _Linear(spec, "heads", "width", bias=shape.output_bias)
        if shape.qk_norm:
            axes = ("heads", "kv_heads") if shape.norm_across_heads else ("head_dim", "head_dim")
            self.q_norm, self.k_norm = (Norm(spec, axis) for axis in axes)

    def __call__(self, x: jax.Array, angles: Angles, mixers: Mixers, memory: Tree) -> tuple[jax.Array, Tree]:
        shape, tokens = self.shape, x.shape[:-1]
        q, k, v = (checkpoint_name(linear(x), COSTLY) for linear in (self.q_proj, self.k_proj, self.v_proj))
        if shape.norm_across_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        q = q.reshape(*tokens, shape.heads, -1)
        k, v = (y.reshape(*tokens, shape.kv_heads, -1) for y in (k, v))
        q, gate = jnp.split(q, 2, -1) if shape.gated_attention else (q, None)
        if shape.qk_norm and not shape.norm_across_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, *angles), rotate(k, *angles)
        mixed = mixers.attend(q * (shape.score_dim or shape.head_dim) ** -0.5, k, v, memory, self.window)
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate)
        return self.o_proj(mixed.reshape(*tokens, -1)), (k, v)


class _LinearAttention(nnx.Module):
    """A checkpoint has one tensor for queries, keys and values. Here they are apart, so `tp` can split by head."""

    def __init__(self, spec: ModelSpec, sizes: LinearAttention) -> None:
        into = functools.partial(_Linear, spec, "width", bias=False)
        self.dims = sizes.key_dim, sizes.key_dim, sizes.value_dim, sizes.value_dim
        self.in_proj_q, self.conv1d_q = into("key_heads"), Weight("key_heads", "one", "taps")
        self.in_proj_k, self.conv1d_k = into("key_heads"), Weight("key_heads", "one", "taps")
        self.in_proj_v, self.conv1d_v = into("value_heads"), Weight("value_heads", "one", "taps")
        self.in_proj_z, self.in_proj_a, self.in_proj_b = into("value_heads"), into("gates"), into("gates")
        self.A_log, self.dt_bias = _weight("gates"), _weight("gates")
        self.norm = Norm(spec, "value_dim", plain=True)
        self.out_proj = _Linear(spec, "value_heads", "width", bias=False)

    def __call__(self, x: jax.Array, _: Angles, mixers: Mixers, memory: Tree) -> tuple[jax.Array, Tree]:
        q, k, v, gate = (
            checkpoint_name(linear(x), COSTLY).reshape(*x.shape[:-1], -1, dim)
            for linear, dim in zip(
                (self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z), self.dims, strict=True
            )
        )
        a, b = (checkpoint_name(linear(x), COSTLY).astype(jnp.float32) for linear in (self.in_proj_a, self.in_proj_b))
        decay = -jnp.exp(self.A_log[...].astype(jnp.float32)) * jax.nn.softplus(a + self.dt_bias[...])

        def by_head(filters: Weight, like: jax.Array) -> jax.Array:
            return jnp.asarray(filters.weight[...], x.dtype).reshape(*like.shape[-2:], -1)

        filters = by_head(self.conv1d_q, q), by_head(self.conv1d_k, k), by_head(self.conv1d_v, v)
        mixed, state = mixers.recur(Signals(q, k, v, decay, jax.nn.sigmoid(b)), filters, memory)
        mixed = self.norm(mixed.astype(jnp.float32)) * jax.nn.silu(gate.astype(jnp.float32))
        return self.out_proj(mixed.astype(x.dtype).reshape(*x.shape[:-1], -1)), state


class _Mlp(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        bias, self.activation = spec.architecture.mlp_bias, spec.architecture.activation
        self.gate_proj = _Linear(spec, "width", "mlp_width", bias=bias)
        self.up_proj = _Linear(spec, "width", "mlp_width", bias=bias)
        self.down_proj = _Linear(spec, "mlp_width", "width", bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = checkpoint_name((self.gate_proj(x), self.up_proj(x)), COSTLY)
        return self.down_proj(_ACTIVATIONS[self.activation](gate) * up)


class _Experts(nnx.Module):
    def __init__(self, spec: ModelSpec) -> None:
        self.gate_proj, self.up_proj = (_Projection(spec, "experts", "expert_width", "norm") for _ in range(2))
        self.down_proj = _Projection(spec, "experts", "norm", "expert_width")


class _MixtureOfExperts(nnx.Module):
    def __init__(self, spec: ModelSpec, sizes: MixtureOfExperts) -> None:
        self.mesh, self.sizes = spec.mesh, sizes
        self.gate, self.experts = Weight("routes", "norm"), _Experts(spec)
        if sizes.shared:
            self.shared_expert, self.shared_expert_gate = _Mlp(spec), Weight("one", "norm")

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes, own = self.sizes, self.experts
        routed = experts.Experts(*(x.stored for x in (own.gate_proj, own.up_proj, own.down_proj)))
        shared = experts.Shared(self.shared_expert, self.shared_expert_gate.weight[...]) if sizes.shared else None
        return experts.mixture_of_experts(
            self.mesh, x, self.gate.weight[...], routed, active=sizes.active, normalize=sizes.normalize, shared=shared
        )


class Left(NamedTuple):
    """What a layer gives beside its output."""

    memory: Tree  # these tokens' keys and values, or the state after them
    routes: Tree  # for each token, a checksum of the experts that it chose; None without experts


class Layer(nnx.Module):
    """Attention or linear attention, and then an MLP or a mixture of experts."""

    def __init__(self, spec: ModelSpec, block: Block) -> None:
        shape = spec.architecture
        self.block, self.norms = block, _NORMS[shape.norms]
        for name in filter(None, self.norms):
            setattr(self, name, Norm(spec))
        if block.linear and shape.linear:
            self.linear_attn = _LinearAttention(spec, shape.linear)
        else:
            self.self_attn = _Attention(spec, block.window)
        self.mlp: Tree = _MixtureOfExperts(spec, shape.experts) if block.sparse and shape.experts else _Mlp(spec)

    def __call__(self, x: jax.Array, angles: Angles, mixers: Mixers, memory: Tree) -> tuple[jax.Array, Left]:
        def before(name: str, y: jax.Array) -> jax.Array:
            return getattr(self, name)(y) if name else y

        def after(name: str, y: jax.Array) -> jax.Array:
            return getattr(self, name)(checkpoint_name(y, COSTLY)) if name else y

        attention = self.linear_attn if self.block.linear else self.self_attn
        mixed, memory = attention(before(self.norms[0], x), angles, mixers, memory)
        x = checkpoint_name(x + after(self.norms[1], mixed), COSTLY)
        result = self.mlp(before(self.norms[2], x))
        y, routes = result if self.block.sparse else (result, None)
        return x + after(self.norms[3], y), Left(memory, routes)
