"""The one decoder, for every family.

Layers of one kind have their weights stacked along a leading axis, and are compiled once.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax.typing import DTypeLike

from vpo_jax.model import quantized
from vpo_jax.model.architecture import Stack, Stage
from vpo_jax.model.layers import Layer, Left, Mixers, Norm, Weight
from vpo_jax.model.products import logits_of
from vpo_jax.model.sharding import MESH_AXIS, on
from vpo_jax.model.spec import COSTLY as COSTLY, ModelSpec as ModelSpec
from vpo_jax.types import Tree

Params = dict[str, jax.Array]  # by dotted name, such as "layers.mlp.up_proj.weight"
Memory = dict[str, Tree]  # by stack: keys and values, or a `State`. Each array has a leading axis or list of layers.
_Layers = dict[str, Callable[[jax.Array, Tree], tuple[jax.Array, Left]]]  # by stack; they take (weights, memory)

_FEW_LAYERS = 3  # Up to here, a loop's copying costs more than compiling each layer.
_IN_FLOAT32 = "norm.weight", "A_log", "dt_bias", ".scales"


class Decoded(NamedTuple):
    """The results for tokens `[rows, ...]`."""

    hidden: jax.Array  # [rows, ..., width]
    memory: Memory  # their keys and values `[layers, rows, ..., kv_heads, head_dim]`, and the states after them
    routes: jax.Array | None  # [rows, ..., layers with experts]: checksums of the experts that each token chose


class Decoder(nnx.Module):
    """Built empty; `bind` gives it weights."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.embed_tokens, self.norm = Weight("vocab_size", "width"), Norm(spec)
        for name, stack in spec.architecture.stacks.items():
            setattr(self, name, Layer(spec, stack.block))
        if not spec.architecture.tied:
            self.lm_head = Weight("vocab_size", "width")

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, mixers: Mixers, memory: Memory | None = None
    ) -> Decoded:
        """`memory` is read-only.

        If its axis of layers is a list, the layers are compiled one by one, the weights may be such lists too, and so
        is the new memory.
        """
        shape, remat = self.spec.architecture, self.spec.remat
        layers = {name: self._layer(stack, positions, mixers) for name, stack in shape.stacks.items()}
        own = {name: (nnx.state(getattr(self, name)), memory[name] if memory else None) for name in layers}
        x = self.embed_tokens.weight[...][tokens].astype(self.spec.dtype)
        x = x * shape.width**0.5 if shape.scaled_embedding else x
        if any(map(_is_list, jax.tree.leaves(memory, _is_list))):
            x, left = _one_by_one(shape.stacks, layers, x, own)
        else:
            if remat != "none" and memory is None:
                kept = jax.checkpoint_policies.save_only_these_names(*[COSTLY] * (remat == "attention"))
                layers = {name: jax.checkpoint(layer, prevent_cse=False, policy=kept) for name, layer in layers.items()}
            left, unroll = {}, memory is None and shape.layers <= _FEW_LAYERS
            for stage in shape.stages:
                x, new = _in_loops(stage, layers, x, {stack.name: own[stack.name] for stack in stage.stacks}, unroll)
                left |= new
        return Decoded(self.norm(x), {name: left[name].memory for name in left}, _routes(shape.stacks, left))

    def _layer(self, stack: Stack, positions: jax.Array, mixers: Mixers) -> Tree:
        angles = (stack.block.rope or self.spec.architecture.rope).angles(positions)
        graph = nnx.graphdef(getattr(self, stack.name))
        by_rows = functools.partial(jax.lax.with_sharding_constraint, shardings=on(self.spec.mesh, "fsdp"))

        def layer(x: jax.Array, own: tuple[Tree, Tree]) -> tuple[jax.Array, Left]:
            x, left = nnx.merge(graph, own[0])(by_rows(x), angles, mixers, own[1])
            return by_rows(x), left

        return layer

    @property
    def output_table(self) -> jax.Array:
        """`[vocab_size, width]`."""
        return jnp.asarray((self.embed_tokens if self.spec.architecture.tied else self.lm_head).weight[...])

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 `[..., vocab_size]`."""
        return logits_of(self.spec, hidden, self.output_table)


def _in_loops(
    stage: Stage, layers: _Layers, x: jax.Array, own: Tree, unroll: bool
) -> tuple[jax.Array, dict[str, Left]]:
    def once(x: jax.Array, own: Tree) -> tuple[jax.Array, dict[str, Left]]:
        left = {}
        for stack in stage.stacks:
            x, left[stack.name] = jax.lax.scan(layers[stack.name], x, own[stack.name], unroll=unroll)
        return x, left

    if stage.repeats == 1:
        return once(x, own)
    x, left = jax.lax.scan(once, x, jax.tree.map(lambda y: y.reshape(stage.repeats, -1, *y.shape[1:]), own))
    return x, jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), left)


def _one_by_one(
    stacks: dict[str, Stack], layers: _Layers, x: jax.Array, own: Tree
) -> tuple[jax.Array, dict[str, Left]]:
    traced_once = {name: jax.jit(layer) for name, layer in layers.items()}
    results: dict[str, list[Left]] = {name: [] for name in stacks}
    for _, name in sorted((layer, name) for name, stack in stacks.items() for layer in stack.layers):
        x, left = traced_once[name](
            x, jax.tree.map(operator.itemgetter(len(results[name])), own[name], is_leaf=_is_list)
        )
        results[name].append(left)
    return x, {name: jax.tree.map(lambda *each: list(each), *left) for name, left in results.items()}


def _routes(stacks: dict[str, Stack], left: dict[str, Left]) -> jax.Array | None:
    if not (sparse := [stack for stack in stacks.values() if stack.block.sparse]):
        return None
    order = np.argsort([layer for stack in sparse for layer in stack.layers])
    return jnp.moveaxis(jnp.concatenate([jnp.asarray(left[stack.name].routes) for stack in sparse])[order], 0, -1)


def _is_list(node: object) -> bool:
    return isinstance(node, list)


def bind(spec: ModelSpec, params: Params) -> Decoder:
    """The decoder with these weights."""
    decoder: Decoder = nnx.merge(nnx.graphdef(Decoder(spec)), traverse_util.unflatten_dict(params, sep="."))
    return decoder


def abstract_params(spec: ModelSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """Each weight's shape and sharding. An axis that the mesh does not divide is replicated."""
    stacks, replicated = spec.architecture.stacks, undivided_axes(spec)
    sizes = {axis: units * size for axis, (units, size) in spec.architecture.axes.items()}
    sizes |= {"rank": spec.lora_rank, "frozen_rank": spec.frozen_rank}
    sizes |= {name: len(stack.layers) for name, stack in stacks.items()}
    result = {}
    for path, variable in nnx.to_flat_state(nnx.state(Decoder(spec))):
        axes = path[:1] * (path[0] in stacks) + variable.axes
        sharding = on(spec.mesh, *(None if axis in replicated else MESH_AXIS.get(axis) for axis in axes))
        shape = [sizes[axis] for axis in axes]
        result[".".join(map(str, path))] = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
    for name in filter(quantized.is_projection, result) if spec.quantize else ():
        result[name], result[quantized.scales_of(name)] = quantized.abstract(result[name], str(spec.quantize))
    return result


def is_stacked(name: str) -> bool:
    """Whether a weight has a leading axis of layers."""
    return name.startswith("layers")


def is_expert(name: str) -> bool:
    """Whether a weight's next axis is one of experts."""
    return ".experts." in name


def used_as(name: str, spec: ModelSpec) -> DTypeLike:
    """The dtype in which the decoder uses a weight. A copy of that dtype computes the same."""
    if quantized.is_projection(name) and spec.quantize:
        return jnp.dtype(quantized.CODES[spec.quantize])
    if quantized.is_projection(name) and not is_expert(name):
        return jnp.dtype(spec.factor_dtype)
    return jnp.dtype(jnp.float32 if name.endswith(_IN_FLOAT32) else spec.dtype)


def stored_as(name: str, spec: ModelSpec, dtype: str) -> np.dtype[np.generic]:
    """The dtype of a weight in a policy that is loaded as `dtype`. Codes and scales keep theirs."""
    is_coded = spec.quantize and (quantized.is_projection(name) or name.endswith(".scales"))
    return np.dtype(used_as(name, spec) if is_coded else dtype)


def undivided_axes(spec: ModelSpec) -> list[str]:
    """The logical axes that the mesh cannot split evenly."""
    axes = spec.architecture.axes
    return [axis for axis, name in MESH_AXIS.items() if axis in axes and axes[axis][0] % spec.mesh.shape[name]]
