"""The families of models that load. A row says how one differs from the plainest decoder, and where its config does."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from vpo_jax.types import Record


@dataclasses.dataclass(frozen=True)
class Family:
    """What a config's `model_type` implies."""

    head: str  # transformers' class, less "ForCausalLM"
    fixed: Record = dataclasses.field(default_factory=dict)  # fields of `Architecture`
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # others, each with its name in the config
    layer_types: tuple[str, ...] = ()  # that its config may list. With none, all its layers are alike.
    windows: bool = False  # whether it obeys `sliding_window`
    experts: Literal["", "routed", "routed and shared"] = ""
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    partial_rope: bool = False  # whether it obeys `partial_rotary_factor`
    unsupported: tuple[str, ...] = ()  # settings that no published model of the family turns on


_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_ALL_BIASES = _BIAS | {"mlp_bias": "mlp_bias"}
_SLIDING, _LINEAR = ("full_attention", "sliding_attention"), ("full_attention", "linear_attention")
_QWEN3_5 = {"qk_norm": True, "centered_norms": True, "gated_attention": True}
_GEMMA3 = {
    "qk_norm": True,
    "centered_norms": True,
    "norms": "both",
    "scaled_embedding": True,
    "activation": "gelu_pytorch_tanh",
}

FAMILIES = {
    "llama": Family("Llama", {}, _ALL_BIASES),
    "qwen2": Family("Qwen2", {"qkv_bias": True}, {}, _SLIDING, windows=True),
    "qwen3": Family("Qwen3", {"qk_norm": True}, _BIAS, _SLIDING, windows=True),
    "qwen3_moe": Family("Qwen3Moe", {"qk_norm": True}, _BIAS, windows=True, experts="routed"),
    "qwen3_5_text": Family("Qwen3_5", _QWEN3_5, _BIAS, _LINEAR, partial_rope=True),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", _QWEN3_5, _BIAS, _LINEAR, partial_rope=True, experts="routed and shared"),
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA3,
        _BIAS | {"score_dim": "query_pre_attn_scalar"},
        _SLIDING,
        windows=True,
        unsupported=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    ),
    "mistral": Family("Mistral", {}, {}, _SLIDING, windows=True),
    "ministral": Family("Ministral", {}, {}, _SLIDING, windows=True),
    "smollm3": Family("SmolLM3", {}, _ALL_BIASES, _SLIDING, windows=True),
    "olmo3": Family("Olmo3", {"qk_norm": True, "norm_across_heads": True, "norms": "after"}, _BIAS, _SLIDING, True),
    "phi3": Family("Phi3", {"fused": True}, windows=True, rope_types=("default", "longrope"), partial_rope=True),
}

# Checkpoints that wrap a text model with a vision tower: transformers' class, less "ForConditionalGeneration", and the
# text model's usual `model_type`.
WRAPPERS = {
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
    "gemma3": ("Gemma3", "gemma3_text"),
    "mistral3": ("Mistral3", "mistral"),
}


def text_config(config: Record) -> Record:
    """The config of a checkpoint's text model, as if that stood alone."""
    if config.get("model_type") not in WRAPPERS:
        return config
    text = {"model_type": WRAPPERS[config["model_type"]][1], **(config.get("text_config") or {})}
    outer = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id")
    text |= {name: config[name] for name in outer if config.get(name) is not None}
    family = FAMILIES.get(text["model_type"])
    return text | {"architectures": [f"{family.head}ForCausalLM"] if family else []}
