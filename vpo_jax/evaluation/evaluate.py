"""`evaluate`: a pool of candidates from a run or any model, and what it is worth to a search."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from vpo_jax import hosts
from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.errors import naming
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import Summary, summarize
from vpo_jax.evaluation.mixture import combine
from vpo_jax.evaluation.plan import EvalPlan
from vpo_jax.evaluation.pools import sample_candidates
from vpo_jax.evaluation.saving import save_results
from vpo_jax.model.policy import Policy
from vpo_jax.progress_bar import progress_bar
from vpo_jax.types import Record


@dataclasses.dataclass(frozen=True)
class Evaluation(Summary):
    """Metrics by name, their 95% bootstrap intervals, and the candidate table that they come from."""

    candidates: list[CandidateRow] = dataclasses.field(repr=False)


def evaluate(config: EvalConfig) -> Evaluation:
    """Samples a pool of candidates for each test problem, and measures it.

    It saves candidates.jsonl and results.json in `out`. For a run, that is RUN/eval by default, or RUN/eval-step-N.
    An earlier evaluation that is there moves to earlier/N/ within it.
    Each part of a mixture gets a folder there, and its metrics and prompt ids start with its name, as in `math/best@1`.
    """
    plans, shares = EvalPlan.open_parts(config, inside_run="eval")
    parts = measure_parts(plans, config.pool)
    if not shares:
        return parts[""]
    return Evaluation(**vars(combine(parts, shares)), candidates=joined({x: parts[x].candidates for x in parts}))


def joined(parts: Mapping[str, Sequence[CandidateRow]]) -> list[CandidateRow]:
    """The tables of a mixture as one, in which each prompt id starts with its part's name."""
    return [
        dataclasses.replace(x, prompt_id=f"{name}/{x.prompt_id}") if name else x for name in parts for x in parts[name]
    ]


def measure_parts(plans: Mapping[str, EvalPlan], pool: int) -> dict[str, Evaluation]:
    """The plans are of one model. All their folders are claimed before any is sampled for."""
    for plan in plans.values():
        plan.claim()
    weights: dict[str, Policy] = {}
    return {name: _measure(name, plan, pool, weights) for name, plan in plans.items()}


def _measure(part: str, plan: EvalPlan, pool: int, weights: dict[str, Policy]) -> Evaluation:
    seed, label = plan.tests.seed, plan.label | {"pool": pool}

    def salvage(rows: Sequence[CandidateRow]) -> None:
        if plan.out:
            save_evaluation(folder := plan.out / "unfinished", rows, summarize(rows, seed=seed), label)
            logging.getLogger(__name__).info("The %d candidates that are finished are kept in %s.", len(rows), folder)

    with (
        naming(part),
        plan.load(weights=weights) as (collector, problems),
        progress_bar(f"eval {part}".strip(), len(problems), unit="prompt") as advance,
    ):
        rows = sample_candidates(collector, problems, pool=pool, seed=seed, advance=advance, salvage=salvage)
    save_evaluation(plan.out, rows, summary := summarize(rows, seed=seed), label)
    return Evaluation(**vars(summary), candidates=rows)


def save_evaluation(folder: Path | None, rows: Sequence[CandidateRow], summary: Summary, label: Record) -> None:
    if folder and hosts.is_first_host():
        counts = {"replies": vars(summary.replies)} if summary.replies else {}
        save_results(folder, rows, {**label, **counts, "metrics": summary.metrics, "intervals": summary.intervals})
