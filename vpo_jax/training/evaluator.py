"""Evaluation during training, and the choice of the best checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

from vpo_jax.config.plan import Plan
from vpo_jax.config.settings import flag_of
from vpo_jax.errors import check_choice, naming
from vpo_jax.evaluation.evaluate import save_evaluation
from vpo_jax.evaluation.metrics import Summary, summarize
from vpo_jax.evaluation.mixture import combine
from vpo_jax.evaluation.plan import training_label
from vpo_jax.evaluation.pools import TestSet, in_fold, sample_candidates
from vpo_jax.files import differences
from vpo_jax.model.policy import Policy
from vpo_jax.store.description import records_checksum
from vpo_jax.training.mixture import hint_for
from vpo_jax.training.rollout import Actor
from vpo_jax.types import Json, Problem


class Evaluator:
    """It poses its problems when it is made, so that a prompt which does not fit is found before the weights load."""

    def __init__(self, plan: Plan, actor: Actor, out: Path | None, code: Mapping[str, str]) -> None:
        """`code` has the checksums of the user's own code."""
        self._plan, self._actor, self._out, own = plan, actor, out, plan.validation
        self._problems: dict[str, list[Problem]] = {}
        self._labels: dict[str, Json] = {}
        # What two evaluations must have in common to be compared.
        self.measure: Json = dataclasses.asdict(own) | {"best_metric": own.metric}
        for name, part in actor.parts.items():
            tests = TestSet(
                records=part.tests,
                among=in_fold(part.tests, (), own.eval_fold) if own.eval_fold else (),
                prompts=own.eval_prompts,
                candidates=part.test_candidates,
                goal=part.method.goal,
                seed=plan.seed,
                max_prompt_tokens=part.plan.limits.max_prompt_tokens,
            )
            with naming(name, hint_for(name)):
                self._problems[name] = tests.pose(part.setup.task, actor.chat)
            self.measure[flag_of(name, "eval_data")] = records_checksum(part.tests)
            self._labels[name] = training_label(plan.settings(name), tests)
            if checksum := code.get(flag_of(name, "task")):
                self._labels[name]["task_code"] = checksum

    def evaluate(self, policy: Policy, step: int) -> Summary:
        """Also saves each part's candidates in the run's folder."""
        plan, summaries = self._plan, {}
        for name, problems in self._problems.items():
            sampling = dataclasses.replace(plan.parts[name].sampling, temperature=plan.validation.eval_temperature)
            with naming(name):
                collector = self._actor.collector(name, policy, sampling)
                rows = sample_candidates(collector, problems, pool=plan.validation.eval_pool, seed=plan.seed)
            summaries[name] = summarize(rows, seed=plan.seed)
            if self._out:
                label = {"model": str(self._out.resolve()), **self._labels[name], "step": step}
                save_evaluation(self._out / "eval" / name, rows, summaries[name], label)
        summary = combine(summaries, {name: part.share for name, part in plan.parts.items() if name})
        untimed = {name: x for name, x in summary.metrics.items() if "seconds@" not in name}
        intervals = {name: x for name, x in summary.intervals.items() if name in untimed}
        return dataclasses.replace(summary, metrics=untimed, intervals=intervals)

    def best(self, so_far: Json | None, step: int, metrics: Mapping[str, float]) -> Json | None:
        """A tie goes to the better mean score, and then to the earlier step. Step 0 has no checkpoint."""
        name, rival = self._plan.validation.metric, None if differences(so_far or {}, self.measure) else so_far
        if not rival:
            check_choice("best_metric", name, metrics)
        value = [metrics.get(name, -math.inf), metrics["best@1"]]
        return (
            {"step": step, "value": value, **self.measure} if step and (not rival or value > rival["value"]) else so_far
        )
