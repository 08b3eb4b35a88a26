"""Evaluation of a run or any model: `vpo eval`, and the evaluations during training."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, write_candidates
from vpo_jax.evaluation.metrics import Summary, summarize
from vpo_jax.evaluation.pools import sample_candidates
from vpo_jax.model import hosts
from vpo_jax.rollouts.episodes import Problem
from vpo_jax.rollouts.problems import pose
from vpo_jax.run import run_folder
from vpo_jax.run.config import EvalConfig
from vpo_jax.run.progress import progress_bar
from vpo_jax.run.testbed import Testbed
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.types import Prompting, Record

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation(Summary):
    """Figures by name, their 95% bootstrap intervals, and the candidate table that they come from."""

    candidates: list[CandidateRow] = dataclasses.field(repr=False)


def evaluate(config: EvalConfig) -> Evaluation:
    """Samples a pool of candidates for each test problem. With `out`, saves candidates.jsonl and results.json."""
    return measure(Testbed.open(config, inside_run="eval"))


def measure(testbed: Testbed) -> Evaluation:
    label = testbed.label()
    testbed.claim_out(label)
    subject = testbed.find_model()
    config, prompting = subject.config, Prompting(subject.config.candidates)
    problems = pose_tests(config, subject.task, subject.chat, testbed.records, config.prompts, prompting, config.goal)
    with subject.load() as (collector, policy), progress_bar("eval", len(problems), unit="prompt") as bar:
        rows = sample_candidates(collector, policy, problems, pool=config.pool, seed=config.seed, advance=bar.update)
    summary = summarize(rows, seed=config.seed)
    if config.out and hosts.is_first_host():
        save_evaluation(Path(config.out).expanduser(), rows, summary, label)
    return Evaluation(**vars(summary), candidates=rows)


def pose_tests(
    config: Any,
    task: Task,
    chat: Chat,
    records: Sequence[Record],
    count: int,
    prompting: Prompting,
    goal: str | None,
    among: Sequence[int] = (),
) -> list[Problem]:
    """At most `count` problems, spread evenly over the records, or over those `among` them.

    Prompts over the limit are dropped and counted.
    """
    among = among or range(len(records))
    chosen = [among[i] for i in np.linspace(0, len(among) - 1, min(count, len(among))).round().astype(int)]
    if len(chosen) < len(among):
        _log.info("Taking %d of the %d records.", len(chosen), len(among))
    problems = []
    for index in chosen:
        weights = task.weights(records[index]) if goal else None
        if goal == "drawn" and weights:
            weights = tuple(np.random.default_rng([config.seed, index]).dirichlet(np.ones(len(weights))).tolist())
        problems.append(pose(task, chat, index, records[index], dataclasses.replace(prompting, goal=weights)))
    kept = [problem for problem in problems if len(problem.prompt) <= config.max_prompt_tokens]
    if not kept:
        raise UserError(f"Every test prompt is over {config.max_prompt_tokens} tokens. Raise --max_prompt_tokens.")
    if dropped := len(problems) - len(kept):
        _log.warning("%d test prompts are over %d tokens, and are left out.", dropped, config.max_prompt_tokens)
    return kept


def save_evaluation(folder: Path, rows: Sequence[CandidateRow], summary: Summary, label: dict[str, Any]) -> None:
    write_candidates(rows, folder / "candidates.jsonl")
    results = {"format": 1, **label, "metrics": summary.metrics, "intervals": summary.intervals}
    run_folder.write_json(folder / "results.json", results)
