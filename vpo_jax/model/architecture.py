"""A decoder's shape, read from a Hugging Face config."""

import dataclasses
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.files import read_json
from vpo_jax.model.rope import ROPE_TYPES, Rope

_MODEL_TYPES = ("llama", "qwen2", "qwen3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """What Llama, Qwen2 and Qwen3 checkpoints differ in."""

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
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses by name whatever the decoder would compute wrongly."""
    path = folder / "config.json"
    raw = read_json(path)
    kind = raw.get("model_type")
    _require(path, "model type", kind, _MODEL_TYPES)
    for name in raw.get("architectures") or ():
        _require(path, "architecture", name, ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"))
    _require(path, "activation", raw.get("hidden_act", "silu"), ("silu",))
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    _require(path, "RoPE type", rope.get("rope_type", rope.get("type", "default")), ROPE_TYPES)
    for source in (raw, rope):
        _require(path, "partial_rotary_factor", source.get("partial_rotary_factor") or 1, (1,))
    if raw.get("quantization_config"):
        raise UserError(f"{path} describes a quantized model, which is not supported. Use its unquantized weights.")

    from transformers import AutoConfig  # It knows each family's defaults, and both spellings of the RoPE settings.

    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        raise UserError(f"transformers cannot read {path}: {error}") from error
    if getattr(config, "sliding_window", None) and "sliding_attention" in getattr(config, "layer_types", ()):
        raise UserError(f"{path} turns on a sliding window, which is not supported. Use a model with full attention.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = kind != "qwen2" and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope=Rope.from_parameters(config.rope_parameters, head_dim, config.max_position_embeddings),
        tied=config.tie_word_embeddings,
        qkv_bias=kind == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=kind == "llama" and config.mlp_bias,
        qk_norm=kind == "qwen3",
    )


def _require(path: Path, what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise UserError(f"Unsupported {what} {value!r} in {path}. Use a model with one of: {choices}.")
