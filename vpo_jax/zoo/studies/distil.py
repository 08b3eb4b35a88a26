"""Train for diversity, search once, and distil: one answer under weights that are chosen after training."""

import dataclasses
import math
from pathlib import Path

from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.config.settings import TrainConfig
from vpo_jax.evaluation.candidates import read_candidates
from vpo_jax.evaluation.runs import read_metrics
from vpo_jax.training.trials import sample_once
from vpo_jax.zoo.studies.maze_hard import MAZE_HARD
from vpo_jax.zoo.studies.study import Call, Study

_CHOSEN = {"prices": (1, 8, 1)}
_SEARCHED, _POOL = 1000, 12
_DISTILLED = {"method": "sft", "candidates": 1, "prompts_per_step": 32, "group_size": 1, "learning_rate": 1e-3}
_SOURCES = {
    "base_distilled": "base",
    "grpo_distilled": "grpo",
    "vpo_pool_distilled": "vpo_pool",
    "grpo_continued": "grpo",
}


def _prepare(call: Call, config: TrainConfig) -> TrainConfig:
    """An arm that comes after the choice starts from its source. A distilled one first searches with it."""
    source = _SOURCES.get(arm := Path(str(config.out)).name, "base")
    config = config if source == "base" else dataclasses.replace(config, model=str(call.folder / source))
    searched = math.ceil(call.scale * _SEARCHED)
    if arm in ("grpo_continued", "grpo_short"):  # as many routes as a search samples
        routes = (config.prompts_per_step or 1) * config.group_size
        return dataclasses.replace(config, steps=math.ceil(searched * _POOL / routes))
    if config.method != "sft":
        return config
    table = str(_table(call.folder / arm).parent)
    search = EvalConfig(task=call.task, task_options=_CHOSEN, split="train", prompts=searched, pool=_POOL)
    sample_once({"": dataclasses.replace(search, model=str(config.model), seed=call.seed, out=table)})
    return dataclasses.replace(config, table=table, decay_steps=config.steps or 0)


def _table(run: Path) -> Path:
    return run.parent / "searches" / run.name / "candidates.jsonl"


def _cost(test: EvalConfig) -> dict[str, float]:
    """The tokens that were sampled and scored for a policy, before the weights were chosen and after."""
    if test.run is None:
        return {}
    run = Path(test.run)

    def sampled(arm: str) -> float:
        return 0.0 if arm == "base" else float(read_metrics(run.with_name(arm))[-1]["sampled_tokens"])

    if run.name in ("grpo", "vpo_pool"):
        return {"tokens_before": sampled(run.name), "tokens_after": 0.0}
    after = sum(x.tokens or 0 for x in read_candidates(_table(run))) if _table(run).exists() else sampled(run.name)
    return {"tokens_before": sampled(_SOURCES.get(run.name, "base")), "tokens_after": after}


DISTIL = Study(
    title="Search, distilled back into one answer",
    description=(
        "grpo and vpo_pool train as in the study maze_hard: {steps} steps of 8 mazes × 24 routes, from a warm start "
        "(base) of {warm_start_steps} steps. Only then are the weights chosen: 0.8 for diamonds, and 0.1 each for gold "
        "and bonuses.",
        "An arm that ends in _distilled samples 12 routes on each of 1,000 training mazes, at scale 1, and takes "
        "{steps} steps of sft on the best under the chosen weights. grpo_continued and grpo_short spend as many routes "
        "on grpo under those weights, starting from grpo and from the warm start. grpo_retrained spends a whole run.",
        "best@1 is the score of one route under the chosen weights, on {prompts} unseen mazes, at the temperature that "
        "was best on other mazes. tokens_before and tokens_after count the tokens sampled before and after the choice. "
        "Seed {seed}.",
    ),
    tasks=MAZE_HARD.tasks,
    warm_start_steps=MAZE_HARD.warm_start_steps,
    steps=MAZE_HARD.steps,
    training=MAZE_HARD.training,
    arms={
        **{name: MAZE_HARD.arms[name] for name in ("grpo", "vpo_pool")},
        **{f"grpo_{x}": {"method": "grpo", "task_options": _CHOSEN} for x in ("continued", "short", "retrained")},
        **{f"{x}_distilled": _DISTILLED for x in ("base", "grpo", "vpo_pool")},
    },
    prompts=200,
    pool=4,
    metrics=("best@1", "temperature", "tokens_before", "tokens_after"),
    headline="best@1",
    measure=_cost,
    prepare=_prepare,
    test_options={**MAZE_HARD.test_options, **_CHOSEN},
    temperatures=(0.0, 1.0),
    validation_prompts=100,
)
