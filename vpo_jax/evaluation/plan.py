"""The plan that evaluation and search both start from: a run or a model, a task, test records, and a folder."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeVar, cast

import jax
from jax.sharding import Mesh

from vpo_jax import hosts
from vpo_jax.config.evaluation import EvalSettings, ServeConfig
from vpo_jax.config.plan import SMALL, STANDARD, Limits, Machine, Sampling
from vpo_jax.config.settings import Data, flag_of
from vpo_jax.credentials import restore, without_secrets
from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError, naming
from vpo_jax.evaluation.pools import TestSet, in_fold
from vpo_jax.evaluation.saving import check_folder
from vpo_jax.files import differences, require_same, writing
from vpo_jax.model import machine
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import limits_for, sampling_for
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Sampler
from vpo_jax.sampling.served import Endpoint, ServedChat, connect
from vpo_jax.store.description import described_part, read_description, records_checksum, resolved, shares_of
from vpo_jax.store.edits import task_checksum
from vpo_jax.store.loading import Lesson, ModelSource, model_name, takes_small_tasks
from vpo_jax.store.migrations import upgrade_results
from vpo_jax.store.sharing import share_run
from vpo_jax.tasks.adapters.trl import TrlTask
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import make_task, open_task, task_spec
from vpo_jax.types import Json, Problem, Record
from vpo_jax.user_file import LABEL

Inheriting = EvalSettings | ServeConfig
_Config = TypeVar("_Config", bound=Inheriting)
_Select = Callable[[Task, Sequence[Record], Record], Sequence[int]]
_ANY_CONTEXT = 2**30  # Only a server knows its own.
# A folder holds evaluations of one thing. Those that differ in other settings are kept beside each other.
_SUBJECT = "model", "endpoint", "task", "task_options", "data", "split", "temperature", "search"
_MANNER = "free_form", "closing_tags", "thinking", "dtype", "quantize"
INHERITED = "max_new_tokens", "max_prompt_tokens", "max_context_tokens", *_MANNER
_log = logging.getLogger(__name__)


class LocalModel(NamedTuple):
    """A model that is to run here."""

    source: ModelSource
    machine: Machine
    mesh: Mesh
    thinking: bool

    @classmethod
    def of(cls, source: ModelSource, config: Inheriting) -> Self:
        fitted = machine.for_sampling(config, source.architecture, Devices.of(jax.devices()))
        return cls(source, fitted, make_mesh(fitted.mesh), bool(config.thinking))

    def made_for(self, task: Task, candidates: int, seed: int) -> Self:
        """A model that does not exist yet learns from the task's own training records."""
        if self.source.exists:
            return self
        return self._replace(source=self.source.made_for({"": Lesson(task, task.records("train"), candidates)}, seed))

    def load(self) -> Policy:
        spec = machine.spec_on(self.machine, self.source.architecture, self.mesh)
        return self.source.load(spec, thinking=self.thinking)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalPlan:
    """Complete and checked. No weight has been read."""

    task: Task
    tests: TestSet
    model: LocalModel | Endpoint
    limits: Limits
    sampling: Sampling
    workers: int | None
    concurrency: int | None
    out: Path | None
    label: Json  # what the results are of, and how they are measured

    @classmethod
    def open(
        cls,
        config: EvalSettings,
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
        other_task, (config, run) = config.task, inherit(config)
        own_task = run and _is_own_task(other_task, run)
        if run and (parts := shares_of(run)) and other_task is None:
            raise UserError(f"The run in {config.run} mixes {', '.join(parts)}. Choose one with --part=NAME.")
        if run and not own_task and inside_run and config.out is None:
            raise UserError("Another task than the run's needs its own folder. Pass --out.")
        data, name = _data_of(config, run) if run and own_task else config.data, config.model or ""
        small = config.endpoint is None and takes_small_tasks(name)
        task = open_task(config.task, restore(config.task_options, None) or None, small=small)
        records, candidates = open_records(task, data, config.split), config.candidates or 1
        temperature = temperature_of(config, task.small)
        named = resolved(data) if isinstance(data, str | None) else LABEL + records_checksum(records)
        label = _label(task_spec(config.task), named, config.task_options, temperature)
        label |= {"split": "train"} if config.split == "train" else {}
        among = select(task, records, label)
        if config.fold:
            among, label["fold"] = in_fold(records, among, config.fold), config.fold
        model: LocalModel | Endpoint
        if config.endpoint is None:
            model = LocalModel.of(source := source or ModelSource.find(name, config.step), config)
            context, dtype, cache_tokens = source.architecture.context, model.machine.dtype, model.machine.cache_tokens
            label = {"model": model_name(name), **label, "dtype": dtype, "quantize": model.machine.quantize}
        else:
            model, context, cache_tokens = _endpoint(config, config.endpoint), _ANY_CONTEXT, "auto"
            label = {"model": model.model, "endpoint": model.url, **label, "dtype": None}
        lengths = config.max_prompt_tokens, config.max_new_tokens, config.max_context_tokens
        limits = limits_for(task, candidates, context, *lengths, bool(config.free_form), bool(config.closing_tags))
        sampling = sampling_for(task, candidates, limits, temperature, cache_tokens)
        tests = TestSet(
            records=records,
            among=among,
            prompts=config.prompts,
            candidates=candidates,
            goal=config.goal,
            seed=config.seed,
            max_prompt_tokens=limits.max_prompt_tokens,
        )
        step = source.step if source and (run or config.step) else None
        label |= _how_posed(tests) | vars(limits) | {"top_k": config.top_k, "top_p": config.top_p, "step": step}
        label["thinking"] = bool(config.thinking)
        if code := task_checksum(config.task, config.task_options):
            label["task_code"] = code
            trained = source.run if own_task and source else None
            then = trained and trained["code"].get(flag_of(config.part or "", "task"))
            if trained and then and then != task_checksum(config.task, config.task_options, trained["format"]):
                _log.warning("The task (%s) has been edited since the run was trained on it.", label["task"])
        out = Path(config.out).expanduser() if config.out else None
        if run and inside_run and not out:
            inside_run += "-train" * (config.split == "train") + f"-step-{step}" * bool(config.step)
            out = Path(name, inside_run, config.part or "").expanduser()
        return cls(
            task=task,
            tests=tests,
            model=model,
            limits=limits,
            sampling=dataclasses.replace(sampling, top_k=config.top_k, top_p=config.top_p),
            workers=config.workers,
            concurrency=config.concurrency,
            out=out,
            label=label,
        )

    @classmethod
    def open_parts(cls, config: EvalSettings, *, inside_run: str | None) -> tuple[dict[str, Self], dict[str, float]]:
        """A plan for each part of a run's mixture, with their shares. Anything else is one, under the empty name."""
        run, one_task = inherit(config)[1], config.task or config.data or not _only_access(config.task_options)
        if not run or not (shares := shares_of(run)) or one_task:
            return {"": cls.open(config, inside_run=inside_run)}, {}
        plans, source = {}, ModelSource.find(config.run or "", config.step)
        for name in shares:
            stored, out = run["mixture"][name]["task_options"] or {}, config.out and Path(config.out, name)
            options = {x: value for x, value in (config.task_options or {}).items() if x in stored}
            own = dataclasses.replace(config, part=name, out=out, task_options=options or None)
            with naming(name, f"Add --part={name} to give flags to this part alone."):
                plans[name] = cls.open(own, inside_run=inside_run, source=source)
        return plans, shares

    @contextlib.contextmanager
    def load(
        self, *, review: bool = False, weights: dict[str, Policy] | None = None
    ) -> Iterator[tuple[Collector, list[Problem]]]:
        """Poses the problems, and loads the policy or reaches its server.

        Plans of one model read it once if they are given the same `weights`.
        """
        model, task, weights = self.model, self.task, {} if weights is None else weights
        if isinstance(model, LocalModel):
            model = model.made_for(task, self.tests.candidates, self.tests.seed)
            task = with_tokenizer(task, model.source.folder)
            chat = Chat.load(model.source.folder, thinking=model.thinking)
        else:
            chat = ServedChat()
        problems = self.tests.pose(task, chat, review=review)
        shared = isinstance(model, LocalModel) and model.mesh.is_multi_process
        with PoolScorer(task, workers=self.workers, shared=shared, concurrency=self.concurrency) as scorer:
            pool = scorer.pool  # The workers start while the weights load.
            sampler: Sampler
            if isinstance(model, LocalModel):
                weights[model.source.name] = policy = weights.get(model.source.name) or model.load()
                sampler = Engine(policy, chat, self.sampling)
            else:
                sampler = scorer.enter_context(connect(model, cast(ServedChat, chat), self.sampling))
            pool.wait_ready()
            yield Collector(task, chat, sampler, scorer, self.limits), problems

    def claim(self) -> None:
        """Refuses a folder that holds results of something else, or files that saving would meet."""
        hosts.on_first_host(self._claim)

    def _claim(self) -> None:
        if self.out is None:
            return
        usual = {"search": None, "endpoint": None, "task_options": None, "split": "test"}
        model = Path(self.label["model"])
        if stored := check_folder(self.out):
            run = read_description(model) if model in self.out.resolve().parents else None
            stored = usual | upgrade_results(stored, self.out, run and run["config"])
            stored |= {"model": str(model)} if run else {}  # A run may have moved.
            wanted = {name: x for name, x in (usual | self.label).items() if name in _SUBJECT}
            require_same(self.out, "evaluation", differences(stored, wanted))
        with writing(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
        if jax.process_count() > 1:
            _log.info("The results go to %s.", hosts.place_of(self.out))


def inherit(config: _Config) -> tuple[_Config, Json | None]:
    """The config with what is unset taken from its run, and the run's own settings. Lengths hold only on its task."""
    served = bool(getattr(config, "endpoint", None))
    if (config.run is None) == (config.model is None) and not served:
        problem = "Both --run and --model name the policy" if config.run else "No policy is given"
        raise UserError(f"{problem}. Pass --run=RUN or --model, the latter with --task.")
    share_run(config.run or config.model or "")
    if config.run is None:
        return dataclasses.replace(config, free_form=served or config.free_form), None
    if (description := read_description(Path(config.run).expanduser())) is None:
        raise UserError(f"{config.run} holds no run. Give --run the --out of a `vpo train`, or use --model.")
    if (part := getattr(config, "part", None)) is not None:
        description = described_part(description, part)
    run, prompting = description["config"], description["prompting"]
    taken = {"model": config.run, **prompting} | {name: run[name] for name in _MANNER}
    if _is_own_task(config.task, run):
        taken |= {"task": run["task"], "max_context_tokens": run["max_context_tokens"]}
        taken["temperature"] = run["eval_temperature"]
        trained, usual = run["candidates"], prompting["candidates"]
        if usual != trained or (config.candidates or usual) == trained:
            taken["max_new_tokens"] = run["max_new_tokens"]
        config = dataclasses.replace(config, task_options=inherited_options(run["task_options"], config.task_options))
    return dataclasses.replace(config, **{x: v for x, v in taken.items() if getattr(config, x, False) is None}), run


def temperature_of(config: Inheriting, small: bool) -> float:
    return (SMALL if small else STANDARD).eval_temperature if config.temperature is None else config.temperature


def _data_of(config: EvalSettings, run: Record) -> Data | None:
    """The records on which a run is measured."""
    stored = run["data"] if config.split == "train" else run["eval_data"] or run["data"]
    data = stored if config.data is None else config.data
    if config.split == "train" and str(data).startswith(LABEL):
        raise UserError(f"The run in {config.run} was trained on Python objects. Pass the same as `data`.")
    if config.split == "test" and (str(data).startswith(LABEL) or is_training_data(data, run["data"])):
        raise UserError(
            f"The run in {config.run} was trained on {run['data']}. Pass unseen records with --data. "
            "To measure on the training records, pass --split=train."
        )
    return data


def _endpoint(config: EvalSettings, url: str) -> Endpoint:
    if jax.distributed.is_initialized():
        raise UserError("One process suffices to ask a server. Leave out --distributed and --coordinator.")
    return Endpoint(
        url=url.rstrip("/"),
        model=str(config.model or ""),
        thinking=bool(config.thinking),
        requests=config.endpoint_requests,
        timeout=config.endpoint_timeout,
    ).named()


def _is_own_task(task: object, run: Record) -> bool:
    return task is None or task_spec(task) == run["task"]


def with_tokenizer(task: Task, model_folder: Path) -> Task:
    """TRL's reward functions may read token ids, which are the policy's unless the task says otherwise."""
    if isinstance(task, TrlTask) and task.tokenizer is None and (model_folder / "tokenizer.json").exists():
        return make_task(task, {"tokenizer": str(model_folder.resolve())})
    return task


def training_label(run: Record, tests: TestSet) -> Json:
    """What a run with these settings evaluates on during training, and how."""
    label = _label(run["task"], run["eval_data"] or run["data"], run["task_options"], run["eval_temperature"])
    label |= {name: run[name] for name in INHERITED} | _how_posed(tests)
    label |= {"fold": run["eval_fold"]} if run["eval_fold"] else {}
    return label | {"pool": run["eval_pool"], "top_k": 0, "top_p": 1.0, "during_training": True}


def _how_posed(tests: TestSet) -> Json:
    posed = {name: getattr(tests, name) for name in ("candidates", "goal", "seed", "prompts")}
    return {"data_checksum": records_checksum(tests.records), **posed}


def _label(task: str, data: str | None, options: Record | None, temperature: float) -> Json:
    flags = {name: _as_flag(x) for name, x in without_secrets(options or {}).items() if name != "uncontained"}
    return {"task": task, "data": data, "task_options": flags, "temperature": temperature}


def inherited_options(stored: Record | None, given: Record | None) -> Json | None:
    """Given task options replace the stored ones, unless they only supply what is never inherited."""
    kept = {name: x for name, x in (stored or {}).items() if name != "uncontained"}
    return (kept if given is None or (given and _only_access(given)) else {}) | dict(given or {}) or None


def _only_access(options: Record | None) -> bool:
    """Whether each is a secret or `uncontained`, which say nothing about results."""
    hidden = without_secrets(options or {})
    return all(name == "uncontained" or hidden[name] != x for name, x in (options or {}).items())


def _as_flag(value: object) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_as_flag, value))
    return str(value).lower() if str(value) in ("True", "False", "None") else str(value)
