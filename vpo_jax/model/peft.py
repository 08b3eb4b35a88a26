"""LoRA adapters in the folders of Hugging Face's `peft`."""

import collections
import dataclasses
import re
from pathlib import Path
from typing import cast

import jax
import numpy as np
import safetensors.numpy
import scipy.linalg

from vpo_jax import hosts
from vpo_jax.errors import UserError
from vpo_jax.files import read_json, write_json
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import place
from vpo_jax.model.tensors import Piece, pieces, plain_name
from vpo_jax.types import Json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Settings under which an adapter is more than a sum of products on the base's own weights.
_UNSUPPORTED = "use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "arrow_config"
_REMEDY = "Merge it with peft's `merge_and_unload()`, save that model, and name its folder."


def read_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG)
    if config.get("peft_type") != "LORA":
        raise UserError(f"The adapter in {folder} is of the type {config.get('peft_type')}, and not LORA. {_REMEDY}")
    changes_base = str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
    for name in [x for x in _UNSUPPORTED if config.get(x)] + ["init_lora_weights"] * changes_base:
        raise UserError(f"The adapter in {folder} has {name}={config[name]}, which is not supported. {_REMEDY}")
    return config


def with_adapter(base: Policy, folder: Path) -> Policy:
    """The base with a folder's adapter. Modules with a lower rank, or with none, are padded with zeros."""
    config, factors = read_config(folder), _read_factors(folder)
    rank = max((len(pair["A"]) for pair in factors.values()), default=1)
    spec = dataclasses.replace(base.spec, lora_rank=rank, lora_alpha=float(rank))
    shapes, params, unused = abstract_params(spec), dict(base.params), set(factors)
    for stem, layers in _modules(spec).items():
        a, b = (np.zeros(shapes[stem + x].shape, np.float32) for x in ("lora_a", "lora_b"))
        for layer, (tensor, (outputs, inputs), first, _) in enumerate(layers):
            if pair := factors.get(module := tensor.removesuffix(".weight")):
                own = len(pair["A"])
                if (pair["A"].shape, pair["B"].shape) != ((own, inputs), (outputs, own)):
                    raise UserError(f"{module} in {folder} does not fit the base. Correct the base's name in {CONFIG}.")
                scale = _alpha(config, module) / (own**0.5 if config.get("use_rslora") else own)
                a[layer, :own], b[layer, :, :own] = pair["A"], scale * pair["B"][first : first + b.shape[1]]
                unused.discard(module)
        params |= {
            x: cast(jax.Array, place(y, shapes[x].sharding)) for x, y in [(stem + "lora_a", a), (stem + "lora_b", b)]
        }
    if unused:
        raise UserError(f"The adapter in {folder} changes {min(unused)}, which is no projection of a layer. {_REMEDY}")
    return Policy(spec, params, base.origin)


def write_adapter(policy: Policy, folder: Path, base: str, *, wrapped: bool = False) -> None:
    """Every process of the mesh calls this, and the first writes. Projections that share a tensor join their ranks.

    `wrapped` says that transformers loads the base's text model within a multimodal one, also as a causal LM.
    """
    joined: dict[str, list[tuple[int, np.ndarray, np.ndarray]]] = collections.defaultdict(list)
    for stem, layers in _modules(policy.spec).items():
        a, b = (hosts.to_host(policy.params[stem + x]) for x in ("lora_a", "lora_b"))
        for layer, piece in enumerate(layers):
            module = piece.tensor.removesuffix(".weight").replace("model.", "model.language_model.", wrapped)
            joined[module].append((piece.first_row, a[layer], b[layer]))
    if not hosts.is_first_host():
        return
    tensors, rank, alpha = {}, policy.spec.lora_rank, policy.spec.lora_alpha
    for module, members in joined.items():
        _, downs, ups = zip(*sorted(members, key=lambda member: member[0]), strict=True)
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.concatenate(downs)
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = scipy.linalg.block_diag(*ups)
    counts = {module.rpartition(".")[2]: len(members) for module, members in joined.items() if len(members) > 1}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "inference_mode": True}
    sizes = {"r": rank, "lora_alpha": alpha, "target_modules": sorted(joined)}
    patterns = {
        f"{x}_pattern": {name: n * y for name, n in counts.items()} for x, y in [("rank", rank), ("alpha", alpha)]
    }
    write_json(folder / CONFIG, config | sizes | patterns)
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))


def _modules(spec: ModelSpec) -> dict[str, list[Piece]]:
    """Where each layer's slice of each adapted projection lies in a checkpoint, by the start of its weights' names."""
    shapes = abstract_params(dataclasses.replace(spec, quantize=None))
    stems = [name.removesuffix("lora_a") for name in shapes if name.endswith(".lora_a")]
    return {stem: list(pieces(spec.architecture, shapes, stem + "weight").values()) for stem in stems}


def _read_factors(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """Each module's A and B."""
    factors: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    try:
        with safetensors.safe_open(folder / WEIGHTS, framework="numpy") as file:
            tensors = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {folder / WEIGHTS} ({error}). Download or save the adapter again.") from error
    for name, tensor in tensors.items():
        found = re.fullmatch(r"(.+)\.lora_([AB])\.weight", name)
        if not found or not all(f"{found[1]}.lora_{x}.weight" in tensors for x in "AB"):
            raise UserError(f"The adapter in {folder} holds {name}, which is no factor of a pair. {_REMEDY}")
        factors[plain_name(found[1].removeprefix(_PREFIX))][found[2]] = tensor
    return dict(factors)


def _alpha(config: Json, module: str) -> float:
    try:
        own = (
            x for pattern, x in (config.get("alpha_pattern") or {}).items() if re.match(rf"(.*\.)?({pattern})$", module)
        )
        return float(next(own, config.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise UserError(f"Cannot read lora_alpha or alpha_pattern in {CONFIG} ({error}). Correct them.") from error
