"""Where each weight lies among a Hugging Face checkpoint's tensors."""

import itertools
import re
from collections.abc import Container
from typing import NamedTuple

import jax

from vpo_jax.model.architecture import Architecture
from vpo_jax.model.decoder import is_expert, is_stacked

# Tensors that hold several of our weights, one below the other.
_LINEAR = {
    "linear_attn.in_proj_qkv": ("linear_attn.in_proj_q", "linear_attn.in_proj_k", "linear_attn.in_proj_v"),
    "linear_attn.conv1d": ("linear_attn.conv1d_q", "linear_attn.conv1d_k", "linear_attn.conv1d_v"),
}
_FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}


class Piece(NamedTuple):
    """A weight, or its slice for one layer or one expert."""

    tensor: str
    shape: tuple[int, ...]  # of the whole tensor
    first_row: int = 0
    expert: int | None = None  # its position on the leading axis, if the tensor holds all experts


def plain_name(tensor: str) -> str:
    """The name that a wrapped text model's tensor would have if that model stood alone."""
    name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", tensor)
    return name.replace("model.lm_head.", "lm_head.")


def pieces(
    architecture: Architecture, shapes: dict[str, jax.ShapeDtypeStruct], name: str, present: Container[str] = ()
) -> dict[tuple[int, ...], Piece]:
    """By index on the weight's leading axes. An expert has tensors of its own, unless joint ones are `present`."""
    shape = shapes[name].shape
    if not is_stacked(name):
        return {(): Piece(name if name.startswith("lm_head") else f"model.{name}", shape)}
    stack, own = name.split(".", 1)
    layers = [f"model.layers.{layer}" for layer in architecture.stacks[stack].layers]
    if is_expert(name):
        return {
            (i, expert): _of_expert(f"{layer}.mlp.experts", own.split(".")[2], expert, shape[1:], present)
            for (i, layer), expert in itertools.product(enumerate(layers), range(shape[1]))
        }
    rows, first, module = shape[1], 0, own.removesuffix(".weight")
    for joint, members in (_LINEAR | (_FUSED if architecture.fused else {})).items():
        if module in members:
            sizes = [shapes[f"{stack}.{member}.weight"].shape[1] for member in members]
            own, rows, first = f"{joint}.weight", sum(sizes), sum(sizes[: members.index(module)])
    return {(i,): Piece(f"{layer}.{own}", (rows, *shape[2:]), first) for i, layer in enumerate(layers)}


def _of_expert(prefix: str, projection: str, expert: int, shape: tuple[int, ...], present: Container[str]) -> Piece:
    count, rows, columns = shape
    if f"{prefix}.down_proj" not in present:
        return Piece(f"{prefix}.{expert}.{projection}.weight", (rows, columns))
    if projection == "down_proj":
        return Piece(f"{prefix}.down_proj", shape, 0, expert)
    return Piece(f"{prefix}.gate_up_proj", (count, 2 * rows, columns), rows * (projection == "up_proj"), expert)
