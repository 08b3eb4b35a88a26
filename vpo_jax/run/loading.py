"""Policies by name: a hub model, a Hugging Face folder, or a run folder."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from vpo_jax.errors import UserError
from vpo_jax.files import check_renames, new_folder
from vpo_jax.model import hosts, hugging_face
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Origin, Policy, fingerprint, is_adapter, merge_adapters, not_finite
from vpo_jax.run.checkpoints import Checkpoints
from vpo_jax.run.description import checkpoint_location, read_description
from vpo_jax.run.sharing import place_of, share_run
from vpo_jax.sampling.chat import write_stop_ids
from vpo_jax.settings import Checked, CheckpointStep, Dtype, Location
from vpo_jax.types import Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """Which model a job runs, and how."""

    model: Location
    mesh: Mesh
    dtype: str
    thinking: bool = False
    remat: str = "attention"
    attention: str = "auto"
    lora_rank: int = 0  # of new adapters
    lora_alpha: float | None = None
    warm_start_steps: int | None = None

    def spec(self, architecture: Architecture) -> ModelSpec:
        return ModelSpec(architecture, self.mesh, self.dtype, self.remat, self.attention)


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, before any weight is read."""

    name: str
    folder: Path  # its config and tokenizer
    architecture: Architecture
    run: Json | None = None  # config.json, if it is a run
    step: int | None = None  # of that run's checkpoint
    copy: tuple[str, str] | None = None  # the checkpoints that hold a copy of its weights, and the copy's name

    @classmethod
    def find(cls, name: Location, step: CheckpointStep | None = None) -> Self:
        share_run(name)
        folder = hugging_face.find_model(name := os.fspath(name), weights=False)
        if (run := read_description(folder)) is None:
            if step is not None:
                raise UserError(f"step picks a checkpoint of a run, and {name} is no run. Leave it out.")
            return cls(name, folder, read_architecture(folder))
        with Checkpoints(checkpoint_location(folder, run["config"])) as checkpoints:
            number = checkpoints.find(step)
        return cls(name, folder / "model", read_architecture(folder / "model"), run, number)

    def load(self, plan: ModelPlan, stored_as: str | None = None, checksum: int | None = None) -> Policy:
        """The policy, with weights of the type `stored_as`: by default that of its arithmetic.

        Of a run that has gone on since, it takes the checkpoint with this `checksum`, if there is one.
        """
        spec, dtype = plan.spec(self.architecture), stored_as or plan.dtype
        if self.copy:
            with Checkpoints(self.copy[0]) as checkpoints:
                policy = Policy(spec, checkpoints.restore_copy(self.copy[1], abstract_params(spec)))
        elif self.run:
            with Checkpoints(checkpoint_location(self.folder.parent, self.run["config"])) as checkpoints:
                for step in [self.step] if checksum is None else checkpoints.steps[::-1]:
                    policy = self._restore(self.run, checkpoints, step, spec)
                    if checksum is None or fingerprint(policy) == checksum:
                        break
        else:
            policy = hugging_face.read_weights(hugging_face.find_model(self.name, weights=True), spec, dtype)
        for name in not_finite(policy):
            raise UserError(
                f"The weight {name} of {self.name} holds NaN or infinity. Download or export the model again, or take "
                "an earlier checkpoint with --step."
            )
        params = {name: x.astype(dtype) for name, x in policy.params.items()}
        return Policy(policy.spec, params, Origin(self.folder.resolve(), plan.thinking))

    def _restore(self, run: Json, checkpoints: Checkpoints, step: int | None, spec: ModelSpec) -> Policy:
        settings, checksum = run["config"], run["checksums"]["model"]
        spec = dataclasses.replace(spec, lora_rank=settings["lora_rank"], lora_alpha=settings["lora_alpha"] or 0.0)
        shapes = {name: x for name, x in abstract_params(spec).items() if is_adapter(name) or not spec.lora_rank}
        params = checkpoints.restore({"params": shapes}, step)["params"]
        if not spec.lora_rank:
            return Policy(spec, params)
        if checkpoints.has_copy("model"):
            source = dataclasses.replace(self, copy=(checkpoints.location, "model"))
        else:
            source = self.find(run["base"])
        base = source.load(ModelPlan(model=run["base"], mesh=spec.mesh, dtype="float32"), checksum=checksum)
        if fingerprint(base) != checksum:
            raise UserError(f"The adapters in {self.name} are for {run['base']}, which has changed since. Put it back.")
        return merge_adapters(Policy(spec, base.params | params))


@dataclasses.dataclass(frozen=True)
class _Arguments(Checked):
    dtype: Dtype
    step: CheckpointStep | None


def load_policy(
    name_or_folder: Location, dtype: str = "float32", *, mesh: str = "", step: CheckpointStep | None = None
) -> Policy:
    """Loads a model of any family in docs/models.md straight into its shards.

    Args:
      name_or_folder: a hub name, a folder of safetensors, or a run folder.
      dtype: "float32" or "bfloat16".
      mesh: such as "fsdp=2,tp=2". By default all devices lie along `fsdp`.
      step: which of a run's checkpoints to take: a step's number, or "best". The default is the last.
    """
    dtype, devices = _dtype_name(dtype, step), make_mesh(mesh)
    source = ModelSource.find(name_or_folder, step)
    thinking = bool(source.run and source.run["config"]["thinking"])
    return source.load(ModelPlan(model=source.name, mesh=devices, dtype=dtype, thinking=thinking))


def export(
    run: Location | Policy, out: Location, *, dtype: str = "float32", mesh: str = "", step: CheckpointStep | None = None
) -> None:
    """Writes a policy as a Hugging Face folder, with any LoRA adapters merged.

    Args:
      run: a run folder, or a policy itself, such as a trainer's.
      out: the new folder.
      dtype: of the weights, "float32" or "bfloat16".
      mesh: where a run's checkpoint is loaded, such as "fsdp=2,tp=2".
      step: which of a run's checkpoints to take: a step's number, or "best". The default is the last.
    """
    target, dtype = Path(out).expanduser(), _dtype_name(dtype, step)
    if isinstance(run, Policy) and (mesh or step):
        raise UserError("mesh and step say how a run's checkpoint is loaded. Leave them out for a policy.")
    if not isinstance(run, Policy):
        share_run(run)
    if not isinstance(run, Policy) and read_description(Path(run).expanduser()) is None:
        raise UserError(f"{run} holds no run. Give --run the --out of a `vpo train`.")
    if hosts.on_first_host(lambda: target.is_file() or (target.exists() and any(target.iterdir()))):
        raise UserError(f"{target} exists and is not empty. Choose another --out, or remove it.")
    hosts.on_first_host(lambda: check_renames(target.parent, "Export to a local folder, and copy that."))
    policy = run if isinstance(run, Policy) else load_policy(run, dtype, mesh=mesh, step=step)
    source = policy.origin.require()
    policy = jax.tree.map(lambda x: x.astype(dtype), merge_adapters(policy) if policy.spec.lora_rank else policy)
    if not hosts.is_first_host():
        return hugging_face.write_weights(policy, target)
    with new_folder(target) as folder:
        hugging_face.copy_description(source, folder)
        write_stop_ids(folder)
        hugging_face.write_weights(policy, folder)
    logging.getLogger(__name__).info("Wrote %s", place_of(target))


def _dtype_name(dtype: Dtype | str, step: CheckpointStep | None) -> str:
    return _Arguments(dtype if isinstance(dtype, str) else jnp.dtype(dtype).name, step).dtype  # type: ignore[arg-type]
