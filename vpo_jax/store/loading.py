"""Policies by name: a hub model, a Hugging Face folder, a PEFT adapter, or a run folder."""

import dataclasses
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, cast

import jax.numpy as jnp

from vpo_jax.config.fields import Checked, CheckpointStep, Dtype, Location, Quantize
from vpo_jax.errors import UserError
from vpo_jax.model import compile_cache, hugging_face, peft
from vpo_jax.model.adapters import as_base, converted
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Origin, Policy, fingerprint, is_adapter, not_finite
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.description import checkpoint_location, read_description, resolved
from vpo_jax.store.sharing import share_run
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Record

BASE = "base"  # the folder in which an adapter may bring its base along
_MADE = {"tiny": "vpo_jax.zoo.tiny"}  # models that are made for a run's tasks, by the module that has their SOURCE


class Lesson(NamedTuple):
    """A task that a model is made for."""

    task: Task
    records: Sequence[Record]
    candidates: int = 1


class Copy(NamedTuple):
    """Starting weights that a run has kept."""

    location: str  # of its checkpoints
    name: str
    frozen_rank: int = 0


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
    copy: Copy | None = None
    beneath: "ModelSource | None" = None  # the base, if it is an adapter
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
            if not ((folder := hugging_face.find_model(name, weights=False)) / peft.CONFIG).exists():
                return cls(name, folder, read_architecture(folder))
            base = cls._under(folder)
            return cls(name, hugging_face.adapted_description(base.folder, folder), base.architecture, beneath=base)
        with Checkpoints(checkpoint_location(folder, run["config"])) as checkpoints:
            number = checkpoints.find(step)
        return cls(name, folder / "model", read_architecture(folder / "model"), run, number, is_transient=True)

    @classmethod
    def _under(cls, adapter: Path) -> "ModelSource":
        """An adapter's base: the one in its folder, or else the one that it names."""
        named = peft.read_config(adapter).get("base_model_name_or_path")
        for folder in (x for x in (adapter / BASE, adapter) if any(x.glob("model*.safetensors"))):
            return cls(str(folder), folder, read_architecture(folder))
        remedy = f"Set base_model_name_or_path in {adapter / peft.CONFIG}"
        try:
            folder = hugging_face.find_model(str(named or adapter / BASE), weights=False)
            return cls(named or "", folder, read_architecture(folder))
        except UserError as error:
            raise UserError(f"The adapter's base is missing. {remedy}. {error}") from error

    @property
    def quantize(self) -> str | None:
        """How a run's frozen weights were stored."""
        return self.run["config"]["quantize"] if self.run else None

    def load(
        self,
        spec: ModelSpec,
        stored_as: str | None = None,
        *,
        thinking: bool = False,
        checksum: int | None = None,
        apart: bool | None = None,
    ) -> Policy:
        """The policy, with any adapters merged, and weights of the dtype `stored_as`: by default its arithmetic's.

        Of a run that has gone on since, it takes the checkpoint with this `checksum`, if there is one. Rounding would
        erase a small adapter, so by default those stay `apart`, frozen, from weights that are not in float32.
        """
        dtype = stored_as or spec.dtype
        apart = dtype != "float32" if apart is None else apart
        if not self.exists:
            raise UserError(f"The model {self.name} is made for a task. Train it first, and name that run.")
        if self.copy:
            with Checkpoints(self.copy.location) as checkpoints:
                spec = dataclasses.replace(spec, frozen_rank=self.copy.frozen_rank)
                policy = Policy(spec, checkpoints.restore_copy(self.copy.name, abstract_params(spec)))
        elif self.run:
            with Checkpoints(checkpoint_location(self.folder.parent, self.run["config"])) as checkpoints:
                for step in [self.step] if checksum is None else checkpoints.steps[::-1]:
                    policy = as_base(self.restore(checkpoints, step, spec), spec.quantize, dtype, apart=apart)
                    if checksum is None or fingerprint(policy) == checksum:
                        break
        elif self.beneath:
            base = self.beneath.load(spec, "float32")
            policy = peft.with_adapter(base, hugging_face.find_model(self.name, weights=True))
        else:
            # A run that has a checksum of these weights has trained with their head tied, and must go on so.
            folder = hugging_face.find_model(self.name, weights=True)
            policy = hugging_face.read_weights(folder, spec, dtype, check_tie=checksum is None)
        for name in not_finite(policy := as_base(policy, spec.quantize, dtype, apart=apart)):
            raise UserError(
                f"The weight {name} of {self.name} holds NaN or infinity. Download or export the model again, or take "
                "an earlier checkpoint with --step."
            )
        lasting = not (self.copy or self.run or self.beneath or self.is_transient)
        origin = Origin(self.folder.resolve(), thinking, resolved(self.name) if lasting else None)
        return dataclasses.replace(policy, origin=origin)

    def restore(self, checkpoints: Checkpoints, step: int | None, spec: ModelSpec) -> Policy:
        """A run's policy. Adapters lie on the base that they were trained on, whatever `spec` says of that."""
        assert self.run
        run, settings, checksum = self.run, self.run["config"], self.run["checksums"]["model"]
        spec = dataclasses.replace(spec, lora_rank=settings["lora_rank"], lora_alpha=settings["lora_alpha"] or 0.0)
        shapes = abstract_params(dataclasses.replace(spec, quantize=None))
        if spec.quantize and not spec.lora_rank:
            return converted(spec, "float32", lambda name: checkpoints.restore_weight(name, shapes[name], step))
        shapes = {name: x for name, x in shapes.items() if is_adapter(name) or not spec.lora_rank}
        params = checkpoints.restore({"params": shapes}, step)["params"]
        if not spec.lora_rank:
            return Policy(spec, params)
        if checkpoints.has_copy("model"):
            source = dataclasses.replace(self, copy=Copy(checkpoints.location, "model", run["frozen_rank"]))
        else:
            source = self.find(run["base"])
        plain = ModelSpec(source.architecture, spec.mesh, quantize=self.quantize)
        base = source.load(plain, checksum=checksum, apart=bool(run["frozen_rank"]))
        if fingerprint(base) != checksum:
            raise UserError(f"The adapters in {self.name} are for {run['base']}, which has changed since. Put it back.")
        spec = dataclasses.replace(spec, quantize=self.quantize, frozen_rank=base.spec.frozen_rank)
        return Policy(spec, base.params | params, Origin(self.folder.resolve(), base=base.origin.base))


@dataclasses.dataclass(frozen=True)
class _Arguments(Checked):
    dtype: Dtype
    step: CheckpointStep | None
    quantize: Quantize | None


def load_policy(
    name_or_folder: Location,
    dtype: str = "float32",
    *,
    mesh: str = "",
    step: CheckpointStep | None = None,
    quantize: Quantize | None = None,
) -> Policy:
    """Loads a model of any family in docs/catalogues/models.md straight into its shards.

    Args:
      name_or_folder: a hub name, a folder of safetensors, a PEFT adapter, or a run folder.
      dtype: "float32" or "bfloat16".
      mesh: such as "fsdp=2,tp=2". By default all devices lie along `fsdp`.
      step: which of a run's checkpoints to take: a step's number, or "best". The default is the last.
      quantize: "int8", "nf4" or "none". The default is a run's own setting, and otherwise none.
    """
    dtype, devices = dtype_name(dtype, step, quantize), make_mesh(mesh)
    source = ModelSource.find(name_or_folder, step)
    thinking = bool(source.run and source.run["config"]["thinking"])
    kind = None if quantize == "none" else quantize or source.quantize
    return source.load(ModelSpec(source.architecture, devices, dtype, quantize=kind), thinking=thinking)


def dtype_name(dtype: Dtype | str, step: CheckpointStep | None, quantize: Quantize | None = None) -> str:
    """It also checks the other arguments."""
    return _Arguments(dtype if isinstance(dtype, str) else jnp.dtype(dtype).name, step, quantize).dtype  # type: ignore[arg-type]
