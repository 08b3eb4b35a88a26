"""What evaluation and search both start from: a run or a model, a task, test records, and a folder for results."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError
from vpo_jax.model import hosts
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import make_mesh
from vpo_jax.rollouts.collector import Collector
from vpo_jax.run import assembly, defaults, run_folder, tiny
from vpo_jax.run.config import TestbedSettings
from vpo_jax.run.loading import ModelSource, is_tiny
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import open_task, task_spec
from vpo_jax.training.methods import find_method
from vpo_jax.types import Record
from vpo_jax.verify.pool import VerifierPool


@dataclasses.dataclass(frozen=True)
class Testbed:
    """A config with its defaults filled in, and its task and records, checked. No model has been touched."""

    config: Any
    task: Task
    records: Sequence[Record]

    @classmethod
    def open(cls, config: TestbedSettings, *, inside_run: str | None) -> Self:
        """`inside_run` is where in a run's folder the results go without `out`. With None they go nowhere."""
        filled: Any = config if config.run is None else _with_run(config, inside_run)
        if filled.model is None:
            raise UserError("No policy is given. Pass --run=RUN, or --model with --task.")
        task = open_task(filled.task, filled.task_options, small=is_tiny(filled.model))
        records = open_records(task, filled.data, "test")
        filled = defaults.fill(filled, candidates=1, dtype="float32", temperature=defaults.evaluation_temperature(task))
        make_mesh(filled.mesh)
        return cls(filled, task, records)

    def label(self) -> dict[str, Any]:
        """What the results are of."""
        config, data = self.config, self.config.data
        if not isinstance(data, str | None):
            data = f"python:{assembly.records_checksum(self.records)}"
        model = config.model if config.model == "tiny" else _resolved(config.model)
        return _label(model, task_spec(config.task), _resolved(data), config.task_options, config.temperature)

    def claim_out(self, label: Mapping[str, Any]) -> None:
        """Results may replace only earlier ones with the same label."""
        if self.config.out is not None:
            hosts.on_first_host(lambda: _claim(Path(self.config.out).expanduser(), label))

    def find_model(self) -> "Subject":
        source = find_source(self.config.model, self.task, self.config.seed)
        config = defaults.fill_lengths(self.config, self.task, source.architecture.context)
        task = assembly.with_tokenizer(self.task, source.folder)
        return Subject(config, task, Chat.load(source.folder, thinking=config.thinking), source)


@dataclasses.dataclass(frozen=True)
class Subject:
    """The model under test, with its token limits settled. Its weights have not been read."""

    config: Any
    task: Task
    chat: Chat
    source: ModelSource

    @contextlib.contextmanager
    def load(self) -> Iterator[tuple[Collector, Policy]]:
        mesh = make_mesh(self.config.mesh)
        with VerifierPool(self.task, workers=self.config.workers) as pool:
            policy = self.source.load(mesh, self.config.dtype)
            yield assembly.make_collector(self.config, self.task, self.chat, pool, mesh), policy


def find_source(model: str, task: Task | None, seed: int) -> ModelSource:
    """The model of this name. The tiny policy is warm-started on the task first."""
    if model == "tiny" and task is not None:
        model = str(tiny.warm_start(task, task.records("train"), seed=seed))
    return ModelSource.find(model)


def inherit(config: Any) -> tuple[Any, dict[str, Any]]:
    """The config with what is unset taken from its run, and the run's settings. Lengths hold only on its task."""
    if config.model is not None:
        raise UserError("Both --run and --model name the policy. Pass one of them.")
    if (description := run_folder.read_description(Path(config.run).expanduser())) is None:
        raise UserError(f"{config.run} holds no run. Give --run the --out of a `vpo train`, or use --model.")
    run, method = description["config"], find_method(description["config"]["method"])
    candidates = 1 if method.supervised else run["candidates"]
    config = defaults.fill(
        config, model=config.run, candidates=candidates, thinking=run["thinking"], dtype=run["dtype"]
    )
    if _on_another_task(config, run):
        return config, run
    if config.candidates == run["candidates"] or method.supervised:
        config = defaults.fill(config, max_new_tokens=run["max_new_tokens"])
    inherited = {name: run[name] for name in ("task", "task_options", "max_context_tokens")}
    return defaults.fill(config, **inherited, temperature=run["eval_temperature"]), run


def _on_another_task(config: Any, run: Mapping[str, Any]) -> bool:
    return config.task is not None and task_spec(config.task) != run["task"]


def _with_run(given: TestbedSettings, inside_run: str | None) -> TestbedSettings:
    config, run = inherit(given)
    config = defaults.fill(config, goal=find_method(run["method"]).goal)
    if _on_another_task(given, run):
        if inside_run and config.out is None:
            raise UserError("Another task than the run's needs its own folder. Pass --out.")
        return config
    config = defaults.fill(config, data=run["eval_data"] or run["data"])
    if str(config.data).startswith("python:") or is_training_data(config.data, run["data"]):
        raise UserError(
            f"The run in {config.run} was trained on {run['data']}. Pass unseen records with --data. "
            "To measure on the training records, name the run with --model and --task."
        )
    return defaults.fill(config, out=inside_run and os.path.join(config.run, inside_run))


def _resolved(name: str | None) -> str | None:
    return str(Path(name).expanduser().resolve()) if name and Path(name).expanduser().exists() else name


def _label(model: Any, task: str, data: Any, options: Mapping[str, Any] | None, temperature: float) -> dict[str, Any]:
    spelt = {name: _as_flag(value) for name, value in (options or {}).items()}
    return {"model": model, "task": task, "data": data, "task_options": spelt, "temperature": temperature}


def _as_flag(value: Any) -> str:
    """An option as the command line has it, so that 7 and "7" are the same."""
    if isinstance(value, list | tuple):
        return "+".join(map(_as_flag, value))
    return str(value).lower() if str(value) in ("True", "False", "None") else str(value)


def _claim(folder: Path, label: Mapping[str, Any]) -> None:
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if (folder / "results.json").exists():
        stored = {"task": None, "search": None} | run_folder.read_json(folder / "results.json")
        model = Path(label["model"])
        if model in folder.resolve().parents and (description := run_folder.read_description(model)):
            run = description["config"]  # What training evaluated on is in its config, and a run may have moved.
            own = _label(
                None, run["task"], run["eval_data"] or run["data"], run["task_options"], run["eval_temperature"]
            )
            stored = own | stored | {"model": label["model"]}
        wanted = {"search": None, **label}
        if changes := [
            f"{k} is {stored[k]!r} there and {v!r} here" for k, v in wanted.items() if stored.get(k, v) != v
        ]:
            raise UserError(
                f"{folder} holds the results of something else: {'; '.join(changes)}. Choose another --out."
            )
    folder.mkdir(parents=True, exist_ok=True)
