"""A decoder's shape, read from a Hugging Face config."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Literal, NamedTuple

from vpo_jax.errors import UserError
from vpo_jax.files import read_json
from vpo_jax.model.families import FAMILIES, WRAPPERS, Family, text_config
from vpo_jax.model.rope import Rope
from vpo_jax.types import Record, Value


class Block(NamedTuple):
    """A kind of layer. By default it has attention over all earlier tokens, and one MLP."""

    linear: bool = False  # linear attention, which has a state in place of keys and values
    window: int | None = None  # of sliding attention, the token itself included
    rope: Rope | None = None  # if it is not the model's
    sparse: bool = False  # a mixture of experts in place of the MLP


class LinearAttention(NamedTuple):
    """The sizes of the layers with linear attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution


class MixtureOfExperts(NamedTuple):
    """The sizes of the layers with experts."""

    total: int
    active: int
    width: int
    normalize: bool = True  # whether the active experts' shares are made to add up to 1
    shared: bool = False  # whether every token also goes through an MLP of `mlp_width`


class Stack(NamedTuple):
    """Layers of one kind. Their weights are stacked along a leading axis, and have `name` as their prefix."""

    name: str
    block: Block
    layers: tuple[int, ...]


class Stage(NamedTuple):
    """Consecutive layers: `repeats` times over, the next few of each stack in turn."""

    repeats: int
    stacks: tuple[Stack, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that checkpoints differ in."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope
    tied: bool
    pattern: tuple[Block, ...] = (Block(),)  # repeated through the layers
    linear: LinearAttention | None = None
    experts: MixtureOfExperts | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_across_heads: bool = False  # whether that norm spans all heads of a token
    norms: Literal["before", "after", "both"] = "before"  # attention and the MLP
    centered_norms: bool = False  # whether a norm's gain is 1 + its weight
    gated_attention: bool = False  # whether the queries' projection also gives a gate for each head's output
    score_dim: int | None = None  # Scores are divided by its root, or else by that of `head_dim`.
    scaled_embedding: bool = False  # by the root of the width
    activation: str = "silu"
    fused: bool = False  # whether the checkpoint has one tensor for q, k and v, and one for gate and up

    @property
    def blocks(self) -> tuple[Block, ...]:
        """One for each layer."""
        return tuple(itertools.islice(itertools.cycle(self.pattern), self.layers))

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The layers in the fewest stacks, since each is compiled once. Stored checkpoints rely on their names."""
        return _stages(self.blocks)

    @property
    def stacks(self) -> dict[str, Stack]:
        return {stack.name: stack for stage in self.stages for stack in stage.stacks}

    @property
    def axes(self) -> dict[str, tuple[int, int]]:
        """The logical axes of the weights. Each has so many units, which a mesh does not split, of such a size."""
        axes = {name: (getattr(self, name), 1) for name in ("width", "mlp_width", "vocab_size", "head_dim")}
        axes |= {"heads": (self.heads, self.head_dim), "kv_heads": (self.kv_heads, self.head_dim)}
        axes |= {"norm": (self.width, 1), "one": (1, 1)}
        if self.gated_attention:
            axes["gated_heads"] = self.heads, 2 * self.head_dim
        if x := self.linear:
            axes |= {"key_heads": (x.key_heads, x.key_dim), "value_heads": (x.value_heads, x.value_dim)}
            axes |= {"gates": (x.value_heads, 1), "value_dim": (x.value_dim, 1), "taps": (x.taps, 1)}
        if self.experts:
            axes |= dict.fromkeys(["experts", "routes"], (self.experts.total, 1))
            axes["expert_width"] = self.experts.width, 1
        return axes


@functools.cache
def _stages(blocks: tuple[Block, ...]) -> tuple[Stage, ...]:
    def with_period(period: int) -> tuple[Stage, ...]:
        repeats, names = 1, (f"layers_{i}" if i else "layers" for i in itertools.count())
        while blocks[repeats * period : (repeats + 1) * period] == blocks[:period]:
            repeats += 1
        stages = []
        for times, first in [(repeats, range(period)), (1, range(repeats * period, len(blocks)))]:
            runs = [(block, list(run)) for block, run in itertools.groupby(first, blocks.__getitem__)]
            layers = [(block, tuple(i + n * period for n in range(times) for i in run)) for block, run in runs]
            stages.append(Stage(times, tuple(Stack(next(names), *x) for x in layers)))
        return tuple(stage for stage in stages if stage.stacks)

    return min(map(with_period, range(len(blocks), 0, -1)), key=lambda stages: sum(len(x.stacks) for x in stages))


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses by name whatever the decoder would compute wrongly."""
    path = folder / "config.json"
    family, config = _read_config(path)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = _layer_types(path, family, config)
    ropes = {
        kind: Rope.from_parameters(
            config.rope_parameters.get(kind, config.rope_parameters), head_dim, config.max_position_embeddings
        )
        for kind in dict.fromkeys(kinds)
    }
    rope = ropes.get("full_attention") or ropes[kinds[0]]
    context = rope.reach or config.max_position_embeddings
    window = getattr(config, "sliding_window", None) or context
    rotary = getattr(config, "no_rope_layers", None) or [True] * len(kinds)  # Despite its name, 1 means RoPE.
    blocks = [
        Block(
            linear=kind == "linear_attention",
            window=window if kind == "sliding_attention" and window < context else None,
            rope=Rope(()) if not rotary[i] else None if ropes[kind] == rope else ropes[kind],
            sparse=bool(family.experts) and _is_sparse(config, i),
        )
        for i, kind in enumerate(kinds)
    ]
    period = next(n for n in itertools.count(1) if blocks[n:] == blocks[:-n])
    shared = family.experts == "routed and shared"
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.shared_expert_intermediate_size if shared else config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=context,
        norm_eps=config.rms_norm_eps,
        rope=rope,
        tied=config.tie_word_embeddings,
        pattern=tuple(blocks[:period]),
        linear=_linear_attention(path, config) if any(x.linear for x in blocks) else None,
        experts=_mixture_of_experts(path, config, shared) if any(x.sparse for x in blocks) else None,
        **family.fixed,
        **{name: getattr(config, setting) for name, setting in family.settings.items()},
    )


def _read_config(path: Path) -> tuple[Family, Value]:
    """The family, and transformers' config of the text model."""
    whole = read_json(path)
    _require(path, "model type", whole.get("model_type"), tuple(sorted([*FAMILIES, *WRAPPERS])))
    raw = text_config(whole)
    _require(path, "text model type", raw["model_type"], tuple(sorted(FAMILIES)))
    family = FAMILIES[raw["model_type"]]
    heads = [f"{x.head}ForCausalLM" for x in FAMILIES.values()]
    heads += [f"{head}ForConditionalGeneration" for head, _ in WRAPPERS.values()]
    for name in whole.get("architectures") or ():
        _require(path, "architecture", name, tuple(heads))
    activation = family.fixed.get("activation", "silu")
    named = raw.get("hidden_act" if activation == "silu" else "hidden_activation")
    _require(path, "activation", named or activation, (activation,))
    _check_rope(path, family, raw)
    for name in family.unsupported:
        if raw.get(name):
            raise UserError(f"{path} sets {name}, which is not supported. Use a model without it.")
    if raw.get("quantization_config"):
        raise UserError(f"{path} describes a quantized model, which is not supported. Use its unquantized weights.")

    from transformers import AutoConfig  # AutoConfig knows each family's defaults, and both spellings of RoPE.

    try:
        return family, AutoConfig.for_model(**raw)
    except Exception as error:
        raise UserError(f"transformers cannot read {path}: {error}") from error


def _check_rope(path: Path, family: Family, raw: Record) -> None:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    for rope in [given, *(given.get(kind) or {} for kind in family.layer_types)]:
        _require(path, "RoPE type", rope.get("rope_type", rope.get("type", "default")), family.rope_types)
        for source in () if family.partial_rope else (raw, rope):
            _require(path, "partial_rotary_factor", source.get("partial_rotary_factor") or 1, (1,))


def _layer_types(path: Path, family: Family, config: Value) -> list[str]:
    count = config.num_hidden_layers
    if not (family.layer_types and getattr(config, "layer_types", None)):
        return ["sliding_attention" if family.windows else "full_attention"] * count
    for kind in config.layer_types:
        _require(path, "layer type", kind, family.layer_types)
    if len(config.layer_types) != count:
        raise UserError(f"{path} lists {len(config.layer_types)} layer_types for {count} layers. List one for each.")
    return list(config.layer_types)


def _is_sparse(config: Value, layer: int) -> bool:
    dense = layer in (getattr(config, "mlp_only_layers", None) or ())
    return config.num_experts > 0 and not dense and (layer + 1) % getattr(config, "decoder_sparse_step", 1) == 0


def _linear_attention(path: Path, config: Value) -> LinearAttention:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads[1] % heads[0]:
        raise UserError(f"In {path}, linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return LinearAttention(
        *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )


def _mixture_of_experts(path: Path, config: Value, shared: bool) -> MixtureOfExperts:
    if not 0 < config.num_experts_per_tok <= config.num_experts:
        raise UserError(f"In {path}, num_experts_per_tok must lie in 1 to {config.num_experts}, the number of experts.")
    normalize = shared or config.norm_topk_prob
    return MixtureOfExperts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, normalize, shared
    )


def _require(path: Path, what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise UserError(f"Unsupported {what} {value!r} in {path}. Use a model with one of: {choices}.")
