"""`train`: checks everything, builds the trainer, resumes, and steps."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.evaluation.pools import sample_candidates
from vpo_jax.model import hosts, hugging_face
from vpo_jax.model.policy import fingerprint
from vpo_jax.model.sharding import make_mesh
from vpo_jax.rollouts.episodes import Problem
from vpo_jax.run import assembly, defaults, run_folder, tiny
from vpo_jax.run.checkpoints import Checkpoints
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.evaluate import pose_tests, save_evaluation
from vpo_jax.run.loading import ModelSource, is_tiny
from vpo_jax.run.progress import progress_bar
from vpo_jax.run.signals import Stopped, StopRequest
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import open_task
from vpo_jax.training.methods import find_method
from vpo_jax.training.trainer import Trainer, problem_stream
from vpo_jax.types import Prompting, Record
from vpo_jax.verify.pool import VerifierPool

_log = logging.getLogger(__name__)


def train(config: TrainConfig) -> Path:
    """Trains, or resumes the run that `config.out` holds, and returns that folder.

    SIGTERM and Ctrl-C save the run, and then raise `KeyboardInterrupt`.
    """
    defaults.check_method(config)
    task = open_task(config.task, config.task_options, small=is_tiny(config.model))
    defaults.check_task(config, task)
    if not config.out:
        raise UserError("The run needs a folder. Pass --out=runs/NAME.")
    folder = run_folder.RunFolder(config.out)
    records = open_records(task, config.data, "train")
    tests = _test_records(config, task)
    _check_alpha(config, task, records)
    mesh = make_mesh(config.mesh)
    source = None if config.model == "tiny" else ModelSource.find(config.model)
    filled = defaults.fill_training(config, task, source.architecture.context if source else tiny.CONTEXT, mesh)
    filled = defaults.fill_steps(filled, len(records))
    description = run_folder.describe(filled, assembly.records_checksum(records))
    _check_hosts_agree(description)

    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        hosts.on_first_host(lambda: folder.claim(description))
        location = run_folder.checkpoint_location(folder.path, description["config"])
        checkpoints = stack.enter_context(Checkpoints(location, keep=config.keep_checkpoints))
        saved = None if checkpoints.latest is None else checkpoints.progress()
        if saved:
            run_folder.check_same_run(location, saved["run"], description)

        if source is None:
            source = ModelSource.find(
                str(tiny.warm_start(task, records, seed=config.seed, steps=config.warm_start_steps))
            )
        task = assembly.with_tokenizer(task, source.folder)
        pool = stack.enter_context(VerifierPool(task, workers=config.workers))
        chat = Chat.load(source.folder, thinking=filled.thinking)
        problem_stream(filled, task, chat, records).take(1)  # If no prompt fits, say so before the weights load.
        test_problems = _pose_tests(filled, task, chat, tests)
        policy = source.load(
            mesh,
            config.dtype,
            stored_as=config.dtype if config.lora_rank else "float32",
            remat=config.remat,
            attention=config.attention,
        )
        description["checksums"]["model"] = fingerprint(policy)
        description["base"] = source.name if config.model == "tiny" else description["config"]["model"]
        collector = assembly.make_collector(filled, task, chat, pool, mesh)
        trainer = Trainer(filled, problem_stream(filled, task, chat, records), collector, policy)
        if saved:
            run_folder.check_same_run(location, saved["run"], description)
            trainer.progress = saved
            if trainer.finished:
                _log.info("%s has finished, after %d steps. A larger --steps extends it.", folder.path, saved["step"])
                return folder.path
            _resume(trainer, checkpoints)
        pool.wait_ready()
        hosts.on_first_host(lambda: folder.begin(description, trainer.steps_done))
        hosts.on_first_host(lambda: hugging_face.copy_description(source.folder, folder.path / "model"))
        _Run(trainer, folder, checkpoints, description, test_problems).finish()
    return folder.path


@dataclasses.dataclass
class _Run:
    trainer: Trainer
    folder: run_folder.RunFolder
    checkpoints: Checkpoints
    description: dict[str, Any]
    tests: list[Problem]

    def finish(self) -> None:
        trainer, config = self.trainer, self.trainer.config
        with StopRequest() as stop, progress_bar(config.method, config.steps, done=trainer.steps_done) as bar:
            try:
                while not trainer.finished and not stop.agreed() and (metrics := trainer.step(abandon=stop.agreed)):
                    self._after_step(metrics)
                    bar.set_postfix(reward=metrics["reward"], loss=metrics["loss"], refresh=False)
                    bar.update()
            except UserError:  # such as a broken verifier. The steps before it are sound.
                self._save()
                raise
            self._save()
            self.checkpoints.wait()
        if not trainer.finished:
            raise Stopped(f"Stopped and saved after step {trainer.steps_done}. The same command resumes.", stop.number)
        if self.tests and not stop.agreed() and not _due(trainer.steps_done, config.eval_every):
            self._evaluate()

    def _after_step(self, metrics: dict[str, Any]) -> None:
        step, config = self.trainer.steps_done, self.trainer.config
        try:
            if _due(step, config.eval_every):
                metrics |= self._evaluate()
        finally:
            if hosts.is_first_host():
                self.folder.log(metrics, self.trainer.sample if step <= 10 or step % 10 == 0 else None)
                for name, rows in self.trainer.tables.items():
                    self.folder.write_table(name, rows)
        self.checkpoints.check()
        if _due(step, config.checkpoint_every):
            self._save()

    def _save(self) -> None:
        step = self.trainer.steps_done
        if step and step != self.checkpoints.latest:
            if hosts.is_first_host():
                self.folder.sync()
            self.checkpoints.save(step, self.trainer.learner.state, self.trainer.progress | {"run": self.description})

    def _evaluate(self) -> dict[str, float]:
        trainer, config = self.trainer, self.trainer.config
        sampler = assembly.make_sampler(config, trainer.collector.chat, config.eval_temperature)
        sampler = dataclasses.replace(sampler, few_shapes=trainer.collector.sampler.few_shapes)
        collector = dataclasses.replace(trainer.collector, sampler=sampler)
        rows = sample_candidates(collector, trainer.learner.policy, self.tests, pool=config.eval_pool, seed=config.seed)
        summary = summarize(rows, seed=config.seed)
        if hosts.is_first_host():
            label = {"model": str(self.folder.path.resolve()), "task": self.description["config"]["task"]}
            save_evaluation(self.folder.path / "eval", rows, summary, label)
        return {f"eval/{name}": value for name, value in summary.metrics.items() if not name.startswith("seconds")}


def _check_hosts_agree(description: dict[str, Any]) -> None:
    """Hosts that run different programs would wait for each other for ever."""
    first, *others = hosts.gather(description["config"] | {"data": description["checksums"]["data"]})
    own = (
        "task",
        "model",
        "eval_data",
        "workers",
        "out",
        "checkpoint_dir",
    )  # paths and sizes that may differ from host to host
    if names := [name for name in first if name not in own and any(other[name] != first[name] for other in others)]:
        raise UserError(f"The hosts differ in {', '.join(names)}. Give every host the same flags and files.")


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _resume(trainer: Trainer, checkpoints: Checkpoints) -> None:
    fresh = trainer.learner.state
    for array in jax.tree.leaves(fresh):
        array.delete()  # Two copies of the state may not fit.
    trainer.learner.state = checkpoints.restore(fresh)
    _log.info("Resuming after step %d.", trainer.steps_done)


def _test_records(config: TrainConfig, task: Task) -> Sequence[Record]:
    if not config.eval_every:
        return ()
    data = config.data if config.eval_data is None else config.eval_data
    if is_training_data(data, config.data):
        raise UserError("Evaluation needs records that training does not see. Pass them with --eval_data.")
    return open_records(task, data, "test")


def _pose_tests(config: Any, task: Task, chat: Chat, tests: Sequence[Record]) -> list[Problem]:
    method = find_method(config.method)
    prompting = Prompting(1 if method.supervised else config.candidates)
    return pose_tests(config, task, chat, tests, config.eval_prompts, prompting, method.goal) if tests else []


def _check_alpha(config: TrainConfig, task: Task, records: Sequence[Record]) -> None:
    for name in ("alpha", "final_alpha"):
        if (count := np.size(getattr(config, name))) > 1:
            for dimensions in map(task.dimensions, records):
                if len(dimensions) != count:
                    raise UserError(
                        f"{name} has {count} values, but a record has the dimensions {', '.join(dimensions)}. "
                        "Give one value for each, or one for all."
                    )
