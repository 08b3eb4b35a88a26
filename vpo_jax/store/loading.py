"""Policies by name: a hub model, a Hugging Face folder, or a run folder."""

import dataclasses
import importlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp

from vpo_jax import hosts
from vpo_jax.config.fields import Checked, CheckpointStep, Dtype, Location
from vpo_jax.errors import UserError
from vpo_jax.files import check_renames, new_folder
from vpo_jax.model import compile_cache, hugging_face
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Origin, Policy, fingerprint, is_adapter, merge_adapters, not_finite
from vpo_jax.sampling.chat import write_stop_ids
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.description import checkpoint_location, read_description, resolved
from vpo_jax.store.sharing import share_run
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Record

_MADE = {"tiny": "vpo_jax.zoo.tiny"}  # models that are made for a run's tasks, by the module that has their SOURCE


class Lesson(NamedTuple):
    """A task that a model is made for."""

    task: Task
    records: Sequence[Record]
    candidates: int = 1


def takes_small_tasks(model: Location) -> bool:
    """Whether a model asks for short prompts and small problems. A run that starts from it does so too."""
    folder = Path(model).expanduser()
    return model in _MADE or any((x / hugging_face.SMALL_TASKS_MARKER).exists() for x in (folder, folder / "model"))


def model_name(model: Location) -> str:
    """As a run stores it."""
    return str(model if model in _MADE else resolved(model))


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that has been found and checked, before any weight is read."""

    name: str
    folder: Path  # its config and tokenizer
    architecture: Architecture
    run: Json | None = None  # config.json, if it is a run
    step: int | None = None  # of that run's checkpoint
    copy: tuple[str, str] | None = None  # the checkpoints that hold a copy of its weights, and the copy's name
    is_transient: bool = False  # its weights may be rotated away, or lie in a cache
    exists: ClassVar[bool] = True  # Otherwise only `made_for` gives it a tokenizer and weights.

    def made_for(self, lessons: Mapping[str, Lesson], seed: int, steps: int | None = None) -> "ModelSource":
        return self

    @classmethod
    def find(cls, name: Location, step: CheckpointStep | None = None) -> "ModelSource":
        """Every job starts here, so this also turns on the compile cache."""
        compile_cache.set_up()
        if name in _MADE and step is None:
            return cast(ModelSource, importlib.import_module(_MADE[str(name)]).SOURCE)
        share_run(name := os.fspath(name))
        if (run := read_description(folder := Path(name).expanduser())) is None:
            if step is not None:
                raise UserError(f"step picks a checkpoint of a run, and {name} is no run. Leave it out.")
            return cls(name, folder := hugging_face.find_model(name, weights=False), read_architecture(folder))
        with Checkpoints(checkpoint_location(folder, run["config"])) as checkpoints:
            number = checkpoints.find(step)
        return cls(name, folder / "model", read_architecture(folder / "model"), run, number, is_transient=True)

    def load(
        self, spec: ModelSpec, stored_as: str | None = None, *, thinking: bool = False, checksum: int | None = None
    ) -> Policy:
        """The policy, with weights of the dtype `stored_as`: by default that of its arithmetic.

        Of a run that has gone on since, it takes the checkpoint with this `checksum`, if there is one.
        """
        dtype = stored_as or spec.dtype
        if not self.exists:
            raise UserError(f"The model {self.name} is made for a task. Train it first, and name that run.")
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
            # A run that has a checksum of these weights has trained with their head tied, and must go on so.
            folder = hugging_face.find_model(self.name, weights=True)
            policy = hugging_face.read_weights(folder, spec, dtype, check_tie=checksum is None)
        for name in not_finite(policy):
            raise UserError(
                f"The weight {name} of {self.name} holds NaN or infinity. Download or export the model again, or take "
                "an earlier checkpoint with --step."
            )
        params = {name: x.astype(dtype) for name, x in policy.params.items()}
        return Policy(policy.spec, params, Origin(self.folder.resolve(), thinking))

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
        base = source.load(ModelSpec(source.architecture, spec.mesh), checksum=checksum)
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
    """Loads a model of any family in docs/catalogues/models.md straight into its shards.

    Args:
      name_or_folder: a hub name, a folder of safetensors, or a run folder.
      dtype: "float32" or "bfloat16".
      mesh: such as "fsdp=2,tp=2". By default all devices lie along `fsdp`.
      step: which of a run's checkpoints to take: a step's number, or "best". The default is the last.
    """
    dtype, devices = _dtype_name(dtype, step), make_mesh(mesh)
    source = ModelSource.find(name_or_folder, step)
    thinking = bool(source.run and source.run["config"]["thinking"])
    return source.load(ModelSpec(source.architecture, devices, dtype), thinking=thinking)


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
    logging.getLogger(__name__).info("Wrote %s", hosts.place_of(target))


def _dtype_name(dtype: Dtype | str, step: CheckpointStep | None) -> str:
    return _Arguments(dtype if isinstance(dtype, str) else jnp.dtype(dtype).name, step).dtype  # type: ignore[arg-type]
