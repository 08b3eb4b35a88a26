"""OpenEvolve's evaluator for circle packing. Each program runs in the task's sandbox, never in this process."""

from pathlib import Path

from openevolve.evaluation_result import EvaluationResult

import vpo_jax

TASK = vpo_jax.task_class("circle_packing")()


def evaluate(program_path):
    review = TASK.review(TASK.public(TASK.records("test")[0]), Path(program_path).read_text(encoding="utf-8"))
    return EvaluationResult({"combined_score": review.score}, {"feedback": review.feedback})
