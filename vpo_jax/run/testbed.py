"""The plan that evaluation and search both start from: a run or a model, a task, test records, and a folder."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import jax

from vpo_jax.credentials import restore
from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError
from vpo_jax.evaluation.pools import TestSet
from vpo_jax.evaluation.saving import check_folder
from vpo_jax.files import differences, require_same, writing
from vpo_jax.model import hosts
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import Limits, check_room
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.run import machine, presets, tiny
from vpo_jax.run.config import TestbedSettings, flag_of
from vpo_jax.run.description import described_part, is_free_form, read_description, records_checksum, shares_of
from vpo_jax.run.edits import task_checksum
from vpo_jax.run.loading import ModelPlan, ModelSource
from vpo_jax.run.plan import fill, part, resolved
from vpo_jax.run.sharing import place_of, share_run
from vpo_jax.run.task_options import inherited_options, label_options, only_access
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Sampler, Sampling
from vpo_jax.sampling.served import Endpoint, ServedChat, connect
from vpo_jax.tasks.adapters.trl import TrlTask
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import make_task, open_task, task_spec
from vpo_jax.training.mixture import naming
from vpo_jax.types import Json, Problem, Record
from vpo_jax.user_file import LABEL

_Select = Callable[[Task, Sequence[Record], Record], Sequence[int]]
_ANY_CONTEXT = 2**30  # Only a server knows its own.
# A folder holds evaluations of one thing. Those that differ in other settings are kept beside each other.
_SUBJECT = "model", "endpoint", "task", "task_options", "data", "split", "temperature", "search"
_LIMITS = "max_new_tokens", "max_prompt_tokens", "max_context_tokens", "free_form", "thinking", "dtype"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Testbed:
    """Complete and checked. No weight has been read."""

    task: Task
    tests: TestSet
    model: ModelPlan | Endpoint
    source: ModelSource | None  # None for a served model, and for the tiny policy, which is yet to be made
    limits: Limits
    sampling: Sampling
    workers: int | None
    concurrency: int | None
    out: Path | None
    label: Json  # what the results are of, and how they are measured

    @classmethod
    def open(
        cls,
        config: TestbedSettings,
        *,
        inside_run: str | None,
        select: _Select = lambda *_: (),
        source: ModelSource | None = None,
    ) -> Self:
        """Resolves a config.

        Args:
          inside_run: where in a run's folder the results go without `out`. With None they go nowhere.
          select: checks the task, the records and their label before the model is sought, and may pick some records.
          source: the config's model, if it has been found already.
        """
        values, run = inherit(vars(config))
        if run and (parts := shares_of(run)) and config.task is None:
            raise UserError(f"The run in {config.run} mixes {', '.join(parts)}. Choose one with --part=NAME.")
        own_task = run and _is_own_task(config.task, run)
        if run and own_task and config.split == "train":
            values = fill(values, data=run["data"])
            if str(values["data"]).startswith(LABEL):
                raise UserError(f"The run in {config.run} was trained on Python objects. Pass the same as `data`.")
        elif run and own_task:
            values = fill(values, data=run["eval_data"] or run["data"])
            if str(values["data"]).startswith(LABEL) or is_training_data(values["data"], run["data"]):
                raise UserError(
                    f"The run in {config.run} was trained on {run['data']}. Pass unseen records with --data. "
                    "To measure on the training records, pass --split=train."
                )
        elif run and inside_run and config.out is None:
            raise UserError("Another task than the run's needs its own folder. Pass --out.")
        name, data = values["model"], values["data"]
        small = config.endpoint is None and presets.is_tiny(name)
        task = open_task(values["task"], restore(values["task_options"], None) or None, small=small)
        records = open_records(task, data, config.split)
        values = fill(values, temperature=presets.preset(task.small)["eval_temperature"])
        data = resolved(data) if isinstance(data, str | None) else LABEL + records_checksum(records)
        label = _label(task_spec(values["task"]), data, values["task_options"], values["temperature"])
        label |= {"split": "train"} if config.split == "train" else {}
        among = select(task, records, label)
        model: ModelPlan | Endpoint
        if config.endpoint is None:
            source = source or presets.find_source(name, config.step)
            values, model = on_this_machine(presets.with_lengths(values, task, presets.context_of(source)), source)
            label = {"model": resolved(name), **label}
        else:
            values, model = presets.with_lengths(values, task, _ANY_CONTEXT), _endpoint(values)
            label = {"model": model.model, "endpoint": model.url, **label}
        check_room(task, values["candidates"], values["max_new_tokens"])
        tests = part(TestSet, values, records=records, among=among)
        label |= _how_posed(tests) | {name: values[name] for name in ("seed", "prompts", "top_k", "top_p", *_LIMITS)}
        step = source.step if source and (run or config.step) else None
        if code := task_checksum(values["task"], values["task_options"]):
            label["task_code"] = code
            trained = source.run if own_task and source and source.run else {}
            then = trained.get("code", {}).get(flag_of(config.part or "", "task"))
            if then and then != task_checksum(values["task"], values["task_options"], trained["format"]):
                _log.warning("The task (%s) has been edited since the run was trained on it.", label["task"])
        if run and inside_run:
            inside_run += "-train" * (config.split == "train") + f"-step-{step}" * bool(config.step)
            values = fill(values, out=Path(name, inside_run, config.part or ""))
        return cls(
            task=task,
            tests=tests,
            model=model,
            source=source,
            limits=part(Limits, values),
            sampling=part(Sampling, values),
            workers=config.workers,
            concurrency=config.concurrency,
            out=values["out"] and Path(values["out"]).expanduser(),
            label=label | {"step": step},
        )

    @classmethod
    def open_parts(cls, config: TestbedSettings, *, inside_run: str | None) -> tuple[dict[str, Self], dict[str, float]]:
        """A testbed for each part of a run's mixture, with their shares. Anything else is one, under the empty name."""
        run, one_task = inherit(vars(config))[1], config.task or config.data or not only_access(config.task_options)
        if not run or not (shares := shares_of(run)) or one_task:
            return {"": cls.open(config, inside_run=inside_run)}, {}
        testbeds, source = {}, None
        for name in shares:
            stored, out = run["mixture"][name]["task_options"] or {}, config.out and Path(config.out, name)
            options = {x: value for x, value in (config.task_options or {}).items() if x in stored}
            own = dataclasses.replace(config, part=name, out=out, task_options=options or None)
            with naming(name, f"Add --part={name} to give flags to this part alone."):
                testbeds[name] = cls.open(own, inside_run=inside_run, source=source)
            source = testbeds[name].source
        return testbeds, shares

    @contextlib.contextmanager
    def load(
        self, *, review: bool = False, weights: dict[str, Policy] | None = None
    ) -> Iterator[tuple[Collector, list[Problem]]]:
        """Poses the problems, and loads the policy or reaches its server.

        Testbeds of one model read it once if they are given the same `weights`.
        """
        chat: Chat
        sampler: Callable[[], contextlib.AbstractContextManager[Sampler]]
        if isinstance(self.model, Endpoint):
            task, chat = self.task, ServedChat()
            sampler = functools.partial(connect, self.model, chat, self.sampling)
        else:
            source = self.source or tiny.make_model(self.task, self.tests.seed, candidates=self.tests.candidates)
            task, chat = (
                with_tokenizer(self.task, source.folder),
                Chat.load(source.folder, thinking=self.model.thinking),
            )
            sampler = functools.partial(self._engine, source, self.model, chat, {} if weights is None else weights)
        problems = self.tests.pose(task, chat, review=review)
        shared = isinstance(self.model, ModelPlan) and self.model.mesh.is_multi_process
        with PoolScorer(task, workers=self.workers, shared=shared, concurrency=self.concurrency) as scorer:
            pool = scorer.pool  # Its workers start while the weights load.
            with sampler() as opened:
                pool.wait_ready()
                yield Collector(task, chat, opened, scorer, self.limits), problems

    @contextlib.contextmanager
    def _engine(
        self, source: ModelSource, model: ModelPlan, chat: Chat, weights: dict[str, Policy]
    ) -> Iterator[Sampler]:
        if source.name not in weights:
            weights[source.name] = source.load(model)
        yield Engine(weights[source.name], chat, self.sampling)

    def claim(self) -> None:
        """Refuses a folder that holds results of something else, or files that saving would meet."""
        hosts.on_first_host(self._claim)

    def _claim(self) -> None:
        if self.out is None:
            return
        usual, model = {"search": None, "endpoint": None, "split": "test"}, Path(self.label["model"])
        if stored := check_folder(self.out):
            if model in self.out.resolve().parents and (description := read_description(model)):
                # A run may have moved, and one of format 1 states only in its config what it evaluated on.
                stored = training_label(description["config"]) | stored | {"model": str(model)}
            stored = usual | stored | {"task_options": label_options(stored.get("task_options"))}
            wanted = {name: x for name, x in (usual | self.label).items() if name in _SUBJECT}
            require_same(self.out, "evaluation", differences(stored, wanted))
        with writing(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
        if jax.process_count() > 1:
            _log.info("The results go to %s.", place_of(self.out))


def inherit(given: Record) -> tuple[Json, Json | None]:
    """The settings with what is unset taken from their run, and the run's own. Lengths hold only on its task."""
    values, run = dict(given), None
    if (given["run"] is None) == (given["model"] is None) and not given.get("endpoint"):
        problem = "Both --run and --model name the policy" if given["run"] else "No policy is given"
        raise UserError(f"{problem}. Pass --run=RUN or --model, the latter with --task.")
    share_run(given["run"] or given["model"] or "")
    if given["run"] is not None:
        if (description := read_description(Path(given["run"]).expanduser())) is None:
            raise UserError(f"{given['run']} holds no run. Give --run the --out of a `vpo train`, or use --model.")
        if given.get("part") is not None:
            description = described_part(description, given["part"])
        run, prompting = description["config"], description["prompting"]
        values = fill(values, model=given["run"], thinking=run["thinking"], dtype=run["dtype"], **prompting)
        values = fill(values, free_form=is_free_form(run))
        if _is_own_task(given["task"], run):
            if values["candidates"] == run["candidates"] or prompting["candidates"] != run["candidates"]:
                values = fill(values, max_new_tokens=run["max_new_tokens"])
            inherited = {name: run[name] for name in ("task", "max_context_tokens")}
            values = fill(values, **inherited, temperature=run["eval_temperature"])
            values["task_options"] = inherited_options(run["task_options"], given["task_options"])
    return fill(values, candidates=1, thinking=False, free_form=bool(given.get("endpoint"))), run


def on_this_machine(values: Record, source: ModelSource | None) -> tuple[Json, ModelPlan]:
    """The settings of a job that only samples, with those that suit its devices, and how it runs its model."""
    values = fill(machine.fit(values, presets.full_size(source), Devices.of(jax.devices())), dtype="float32")
    return values, part(ModelPlan, values, mesh=make_mesh(values["mesh"]))


def _endpoint(values: Record) -> Endpoint:
    if jax.distributed.is_initialized():
        raise UserError("One process suffices to ask a server. Leave out --distributed and --coordinator.")
    limits = {"requests": values["endpoint_requests"], "timeout": values["endpoint_timeout"]}
    url, model = values["endpoint"].rstrip("/"), values["model"] or ""
    return Endpoint(url=url, model=model, thinking=values["thinking"], **limits).named()


def _is_own_task(task: object, run: Record) -> bool:
    return task is None or task_spec(task) == run["task"]


def with_tokenizer(task: Task, model_folder: Path) -> Task:
    """TRL's reward functions may read token ids, which are the policy's unless the task says otherwise."""
    if isinstance(task, TrlTask) and task.tokenizer is None and (model_folder / "tokenizer.json").exists():
        return make_task(task, {"tokenizer": str(model_folder.resolve())})
    return task


def training_label(run: Record, tests: TestSet | None = None) -> Json:
    """What a run with these settings evaluates on during training, and how."""
    label = _label(run["task"], run["eval_data"] or run["data"], run["task_options"], run["eval_temperature"])
    label |= {"seed": run["seed"], "prompts": run["eval_prompts"], "pool": run["eval_pool"], "top_k": 0, "top_p": 1.0}
    label |= {name: run.get(name) for name in _LIMITS} | (_how_posed(tests) if tests else {})
    return label | {"during_training": True}


def _how_posed(tests: TestSet) -> Json:
    return {"data_checksum": records_checksum(tests.records), "candidates": tests.candidates, "goal": tests.goal}


def _label(task: str, data: str | None, options: Record | None, temperature: float) -> Json:
    return {"task": task, "data": data, "task_options": label_options(options), "temperature": temperature}
