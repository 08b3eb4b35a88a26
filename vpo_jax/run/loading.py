"""Policies by name: a hub model, a Hugging Face folder, or a run folder."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, Self

import jax
from jax.sharding import Mesh

from vpo_jax.errors import UserError, check_choice
from vpo_jax.model import hosts, hugging_face
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.policy import Policy, fingerprint, is_adapter, merge_adapters
from vpo_jax.model.sharding import make_mesh
from vpo_jax.run import run_folder
from vpo_jax.run.checkpoints import Checkpoints


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, before any weight is read."""

    name: str
    folder: Path  # its config and tokenizer
    architecture: Architecture
    run: dict[str, Any] | None  # config.json, if it is a run

    @classmethod
    def find(cls, name: str) -> Self:
        folder = hugging_face.find_model(name, weights=False)
        if (run := run_folder.read_description(folder)) is not None:
            folder /= "model"
        return cls(name, folder, read_architecture(folder), run)

    def load(self, mesh: Mesh, dtype: str, *, stored_as: str | None = None, **options: Any) -> Policy:
        """The policy that computes in `dtype`, with weights of the type `stored_as`, by default the same."""
        spec = ModelSpec(self.architecture, mesh, dtype, **options)
        if self.run is None:
            folder = hugging_face.find_model(self.name, weights=True)
            return hugging_face.read_weights(folder, spec, stored_as or dtype)
        return jax.tree.map(lambda x: x.astype(stored_as or dtype), self._restore(self.run, spec))

    def _restore(self, run: dict[str, Any], spec: ModelSpec) -> Policy:
        settings = run["config"]
        spec = dataclasses.replace(spec, lora_rank=settings["lora_rank"], lora_alpha=settings["lora_alpha"] or 0.0)
        shapes = {name: x for name, x in abstract_params(spec).items() if is_adapter(name) or not spec.lora_rank}
        with Checkpoints(run_folder.checkpoint_location(self.folder.parent, settings)) as checkpoints:
            if checkpoints.latest is None:
                raise UserError(f"The run in {self.name} has no checkpoint yet. Let it reach one.")
            params = checkpoints.restore({"params": shapes})["params"]
        if not spec.lora_rank:
            return Policy(spec, params)
        base = ModelSource.find(run["base"]).load(spec.mesh, "float32")
        if fingerprint(base) != run["checksums"]["model"]:
            raise UserError(f"The adapters in {self.name} are for {run['base']}, which has changed since. Put it back.")
        return merge_adapters(Policy(spec, base.params | params))


def is_tiny(name: str | Path) -> bool:
    """Whether a local model is a tiny policy, or comes from one."""
    folder = Path(name).expanduser()
    return name == "tiny" or any((place / hugging_face.TINY_MARKER).exists() for place in (folder, folder / "model"))


def load_policy(name_or_folder: str | os.PathLike[str], dtype: str = "float32", *, mesh: str = "") -> Policy:
    """Loads a Llama, Qwen2 or Qwen3 model straight into its shards.

    Args:
      name_or_folder: a hub name, a folder of safetensors, or a run folder, whose last checkpoint is taken.
      dtype: "float32" or "bfloat16".
      mesh: such as "fsdp=2,tp=2". By default all devices lie along `fsdp`.
    """
    dtype = dtype if isinstance(dtype, str) else jax.numpy.dtype(dtype).name
    check_choice("dtype", dtype, ("float32", "bfloat16"))
    devices = make_mesh(mesh)
    return ModelSource.find(os.fspath(name_or_folder)).load(devices, dtype)


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], *, dtype: str = "float32", mesh: str = "") -> None:
    """Writes a run's last checkpoint as a Hugging Face folder, with any LoRA adapters merged."""
    run, target = Path(run).expanduser(), Path(out).expanduser()
    if run_folder.read_description(run) is None:
        raise UserError(f"{run} holds no run. Give --run the --out of a `vpo train`.")
    if hosts.on_first_host(lambda: target.is_file() or (target.exists() and any(target.iterdir()))):
        raise UserError(f"{target} exists and is not empty. Choose another --out, or remove it.")
    policy = load_policy(run, dtype, mesh=mesh)
    if not hosts.is_first_host():
        return hugging_face.write_weights(policy, target)
    with hugging_face.new_folder(target) as folder:
        hugging_face.copy_description(run / "model", folder)
        hugging_face.write_weights(policy, folder)
    logging.getLogger(__name__).info("Wrote %s", target)
