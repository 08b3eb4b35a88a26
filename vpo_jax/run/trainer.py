"""`Trainer`: the training step, with all that a config says around it. It loads, resumes, evaluates, logs and saves."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import Self

import jax
from jax.typing import ArrayLike

from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.evaluation.mixture import combine
from vpo_jax.evaluation.pools import sample_candidates
from vpo_jax.evaluation.saving import check_folder
from vpo_jax.files import differences
from vpo_jax.model import hosts
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.policy import add_adapters, fingerprint
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.run import tiny
from vpo_jax.run.checkpoints import CheckpointError
from vpo_jax.run.config import TrainConfig, flag_of
from vpo_jax.run.description import describe, field_of, portable, records_checksum, shares_of, stored_run
from vpo_jax.run.edits import code_checksums
from vpo_jax.run.evaluate import save_evaluation
from vpo_jax.run.folder import RunFolder
from vpo_jax.run.loading import ModelSource
from vpo_jax.run.mixture import hint_for, open_mixture
from vpo_jax.run.plan import Plan, open_plan, resolved, warn_of_unread
from vpo_jax.run.resume import with_stored_settings
from vpo_jax.run.signals import Aborted, StoppableSampler, StoppableScorer, Stopped, StopRequest
from vpo_jax.run.teacher import check_tokenizers, find_teacher
from vpo_jax.run.testbed import training_label, with_tokenizer
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.protocol import Sampling
from vpo_jax.training.advantages import check_estimator
from vpo_jax.training.mixture import interleave, naming
from vpo_jax.training.trainer import BaseTrainer
from vpo_jax.types import Group, Json, Problem

_OWN_TO_A_HOST = (
    "task",
    "model",
    "teacher",
    "table",
    "eval_data",
    "callbacks",
    "workers",
    "concurrency",
    "out",
    "checkpoint_dir",
)
_log = logging.getLogger(__name__)


class Trainer(BaseTrainer):
    """Trains step by step, for a loop of your own. Use it in a `with`, which stops its workers and saves.

    It writes files only if `config.out` is given. It then resumes the run that is there, and each `update` logs,
    evaluates and saves as `train` would.
    """

    def __init__(self, config: TrainConfig) -> None:
        if stored := stored_run(config):
            config = with_stored_settings(config, stored["config"])
        else:
            warn_of_unread(config)
        self._run = plan = open_mixture(config, stored) if config.mixture else open_plan(config, stored)
        self._stop = StopRequest(lambda: f"Stopped and saved after step {self.steps_done}. The same command resumes.")
        setup, model = plan.step.setup, plan.model
        for own in plan.step.by_part.values():
            check_estimator(own.method, own.setup)
        longest = max(own.limits.max_context_tokens for own in plan.step.by_part.values())
        teaching = find_teacher(setup.teacher, longest) if setup.teacher else None
        description = describe(plan.settings, (), plan.evaluation.tests)
        description["checksums"] = {
            flag_of(name, "data"): records_checksum(own.setup.records) for name, own in plan.step.by_part.items()
        }
        self._code = description["code"] = code_checksums(config)
        _check_hosts_agree(description)
        if (output := plan.output) and plan.schedule.eval_every:
            hosts.on_first_host(lambda: [check_folder(output.out / "eval" / name) for name in plan.by_part])
        with contextlib.ExitStack() as stack:
            self._folder = folder = plan.output and RunFolder(plan.output, description, config, stack)
            source = self._from_copy("model", plan.source) or plan.source or _tiny_model(plan)
            chat = Chat.load(source.folder, thinking=model.thinking)
            if teaching:
                check_tokenizers(teaching, chat)
            self._tests, scorers, shared = _pose_tests(plan, chat), [], model.mesh.is_multi_process
            for own in plan.step.by_part.values():
                task = with_tokenizer(own.setup.task, source.folder)
                scorer = PoolScorer(task, workers=plan.workers, shared=shared, concurrency=plan.concurrency)
                scorers.append(stack.enter_context(scorer))
            pools = [x.pool for x in scorers if not plan.step.method.supervised]  # They start while the weights load.
            checksums = folder.stored["checksums"] if folder and folder.stored else {}
            policy = source.load(model, model.dtype if model.lora_rank else "float32", checksums.get("model"))
            description["checksums"]["model"], description["base"] = fingerprint(policy), resolved(source.name)
            # A run rotates its checkpoints, and the tiny policy lies in a cache.
            copies = {"model": policy.params} if not source.copy and (source.run or not plan.source) else {}
            if model.lora_alpha and model.lora_rank:
                policy = add_adapters(policy, model.lora_rank, model.lora_alpha, setup.seed)
            teacher = None
            if teaching := teaching and (self._from_copy("teacher", teaching) or teaching):
                teacher = teaching.load(model, checksum=checksums.get("teacher"))
                description["checksums"]["teacher"] = fingerprint(teacher)
                copies |= {"teacher": teacher.params} if teaching.run and not teaching.copy else {}
            super().__init__(plan.step, chat, policy, *scorers, teacher=teacher)
            description["probes"] = {
                "loss": plan.step.loss.probe,
                "optimizer": plan.step.optimizer.probe(self._learner.state["params"]),
            }
            if folder:
                edited = folder.check()
                folder.keep_copies(copies)
                if folder.saved:
                    self._resume(folder, folder.saved, edited)
            for pool in pools:
                pool.wait_ready()
            self._saved_at = time.monotonic()
            if folder:
                self._catch_up(folder)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        """Saves the last whole step, also after an error, unless the other hosts may not have met that error too."""
        with self._stack:
            together = error is None or isinstance(error, UserError | Stopped) or jax.process_count() == 1
            whole = self._learner.updates == self._updates_at_step_end
            if together and whole and not isinstance(error, Aborted | CheckpointError):
                self._save()

    @property
    def finished(self) -> bool:
        """Whether the config's `steps` or `token_budget` has been reached. Your own loop may go on regardless."""
        schedule = self._run.schedule
        return self.steps_done >= schedule.steps or self._progress["sampled_tokens"] >= (
            schedule.token_budget or math.inf
        )

    def update(self, groups: Sequence[Group], advantages: ArrayLike) -> Json:
        """Trains on the groups with these advantages, and ends the step. Returns its line of metrics.jsonl."""
        steps, drawn, was_finished = self._current_steps(), self._drawn(groups), self.finished
        if self._folder:
            self._folder.begin(self.policy.origin.require(), self.steps_done)
        # A checkpoint that is saved before this line is logged holds it, and a resumed run then ends the step.
        self._progress["unlogged"] = metrics = super().update(groups, advantages)
        if self._folder:
            due = self.steps_done <= 10 or self.steps_done % 10 == 0
            tables = {
                f"mixture/{part}/{path}" if part else path: rows
                for part, step in steps.items()
                for path, rows in step.tables.items()
            }
            self._folder.log_step(metrics, interleave({name: own[:due] for name, own in drawn.items()}), tables)
        return self._end_step(last=self.finished and not was_finished)

    def _end_step(self, *, last: bool) -> Json:
        """Saves before it evaluates, so that no evaluation can cost a step."""
        schedule, metrics = self._run.schedule, dict(self._progress["unlogged"])
        try:
            if (regular := _due(self.steps_done, schedule.eval_every)) or (last and self._tests):
                self._save()
                metrics |= {f"eval/{name}": value for name, value in self._evaluate().items() if regular}
        finally:
            if self._folder:
                self._folder.log_metrics(metrics)
        self._progress["unlogged"] = None
        if self._folder:
            self._folder.end_step(self._progress)
        overdue = 0 < 60 * schedule.checkpoint_minutes <= time.monotonic() - self._saved_at
        if hosts.maximum(overdue) or _due(self.steps_done, schedule.checkpoint_every):
            self._save()
        for callback in self._run.callbacks:
            callback(dict(metrics))
        return metrics

    def _catch_up(self, folder: RunFolder) -> None:
        """Makes the evaluation that is due before the next step: the first one, or one that was cut short."""
        unlogged = bool(self._progress.get("unlogged"))
        if unlogged or not self.finished:
            folder.begin(self.policy.origin.require(), self.steps_done, unlogged=unlogged)
        with self._stop:
            if unlogged:
                self._end_step(last=self.finished)
            elif self._tests and not self.steps_done:
                self._evaluate()
            self._stop.check()

    def _collector(self, part: str, sampling: Sampling) -> Collector:
        plain = super()._collector(part, sampling)
        sampler, scorer = StoppableSampler(plain.sampler, self._stop), StoppableScorer(plain.scorer, self._stop)
        return dataclasses.replace(plain, sampler=sampler, scorer=scorer)

    def _evaluate(self) -> dict[str, float]:
        parts, seed, step, rows = self._run.by_part, self._plan.setup.seed, self.steps_done, {}
        for name, problems in self._tests.items():
            with naming(name):
                collector = self._collector(name, parts[name].evaluation.sampling)
                rows[name] = sample_candidates(collector, problems, pool=self._run.evaluation.eval_pool, seed=seed)
        summaries = {name: summarize(own, seed=seed) for name, own in rows.items()}
        summary = combine(summaries, shares_of(self._run.settings))
        metrics = {name: x for name, x in summary.metrics.items() if not name.rpartition("/")[2].startswith("seconds@")}
        self._note_best(metrics)
        if self._folder:
            self._folder.log_evaluation(
                step, metrics, {x: summary.intervals[x] for x in metrics if x in summary.intervals}
            )
            for name, own in parts.items():
                label = {"model": str(self._folder.path.resolve()), "step": step}
                label |= training_label(own.settings, own.evaluation.tests)
                label |= {"task_code": code} if (code := self._code.get(flag_of(name, "task"))) else {}
                save_evaluation(self._folder.path / "eval" / name, rows[name], summaries[name], label)
        return metrics

    def _note_best(self, metrics: dict[str, float]) -> None:
        """A tie goes to the better mean score, and then to the earlier step."""
        plan, best = self._run.evaluation, self._progress.get("best", {})
        changes = differences(best, self._measure)
        if changes or not best:
            check_choice("best_metric", plan.best_metric, metrics)
        value = [metrics.get(plan.best_metric, -math.inf), metrics["best@1"]]
        if self.steps_done and (changes or not best or value > best["value"]):
            self._progress["best"] = {"step": self.steps_done, "value": value, **self._measure}

    @functools.cached_property
    def _measure(self) -> Json:
        """What two evaluations must have in common to be compared."""
        plan, names = self._run.evaluation, ("eval_prompts", "eval_pool", "eval_temperature")
        measure = {name: self._run.settings[name] for name in names} | {"best_metric": plan.best_metric}
        for name, own in self._run.by_part.items():
            measure[flag_of(name, "eval_data")] = records_checksum(own.evaluation.tests.records)
        return measure

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._folder:
            self._folder.save(self._learner.state, self._progress)

    def _from_copy(self, name: str, source: ModelSource | None) -> ModelSource | None:
        """The starting "model" or "teacher" of a resumed run, if it has a copy and is not given another."""
        folder = self._folder
        if not (folder and folder.stored and folder.stored["config"].get(name) == self._run.settings[name]):
            return None
        if name == "model" and (folder.path / "model" / "config.json").exists():
            source = ModelSource(folder.stored["base"], folder.path / "model", read_architecture(folder.path / "model"))
        has_copy = source and folder.checkpoints.has_copy(name)
        return dataclasses.replace(source, copy=(folder.checkpoints.location, name)) if source and has_copy else None

    def _resume(self, folder: RunFolder, saved: Json, edited: Sequence[Json]) -> None:
        fresh = self._learner.state
        for array in jax.tree.leaves(fresh):
            array.delete()  # Two copies of the state may not fit.
        self._learner.state = folder.checkpoints.restore(fresh)
        self._progress = {name: value for name, value in saved.items() if name != "run"}
        _log.info("Resuming after step %d.", self.steps_done)
        if any(field_of(edit["of"]) == "task" for edit in edited):
            self._progress.pop("best", None)
        if self._tests and (changes := differences(best := self._progress.get("best", {}), self._measure)):
            folder.keep(best["step"])
            _log.info("The evaluation has changed (%s). Its former best, step %d, is kept.", changes[0], best["step"])


def _tiny_model(plan: Plan) -> ModelSource:
    setups = {name: part.setup for name, part in plan.step.by_part.items()}
    lessons = {name: tiny.Lesson(x.task, x.records, x.candidates) for name, x in setups.items()}
    return ModelSource.find(tiny.warm_start_on(lessons, seed=plan.step.setup.seed, steps=plan.model.warm_start_steps))


def _pose_tests(plan: Plan, chat: Chat) -> dict[str, list[Problem]]:
    """Each part's test problems, if the run evaluates. If no prompt fits, it says so before the weights load."""
    tests = {}
    for name, own in plan.by_part.items():
        with naming(name, hint_for(name)):
            own.step.problems(chat).take(1)
            if plan.schedule.eval_every:
                tests[name] = own.evaluation.tests.pose(own.step.setup.task, chat)
    return tests


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _check_hosts_agree(description: Json) -> None:
    """Hosts that run different programs would wait for each other for ever."""
    content = {**description["checksums"], "the code of your own files": description["code"]}
    first, *others = hosts.gather(portable(description["config"]) | content)
    shared = [name for name in first if field_of(name) not in _OWN_TO_A_HOST]
    if names := [name for name in shared if any(other.get(name) != first[name] for other in others)]:
        raise UserError(f"The hosts differ in {', '.join(names)}. Give every host the same flags and files.")
