"""The REVES paper's comparison, on 4×4 Sudokus."""

import dataclasses
import functools
import importlib.util
import logging
from pathlib import Path

from vpo_jax.config.evaluation import EvalConfig, SearchConfig, Strategy
from vpo_jax.evaluation.candidates import by_prompt
from vpo_jax.evaluation.evaluate import Evaluation
from vpo_jax.search.run import run_search
from vpo_jax.training.trials import Pools
from vpo_jax.zoo.studies.study import Study

_TRIES, _FEW_TRIES = 8, 4


def _searched(test: EvalConfig, strategy: Strategy, budget: int) -> Evaluation:
    shared = {name: getattr(test, name) for name in ("run", "model", "task", "task_options", "seed", "prompts")}
    out = str(Path(test.run or str(test.out)) / "search" / f"{strategy}-public")
    width = 1 if strategy == "best_of_n" else None
    return run_search(SearchConfig(**shared, strategy=strategy, width=width, budget=budget, out=out))


def _search(test: EvalConfig) -> dict[str, float]:
    """The share of problems that each strategy solves in `_TRIES` answers."""

    def solved(strategy: Strategy) -> dict[str, float]:
        return _searched(test, strategy, _TRIES).metrics

    revised, others = solved("revise"), dict[str, Strategy](resampled="best_of_n")
    if _has_trees():
        others |= {"mcts": "mcts", "ab_mcts": "ab_mcts"}
    metrics = {f"{name}@{_TRIES}": solved(strategy)[f"solved@{_TRIES}"] for name, strategy in others.items()}
    return metrics | {name: revised[name] for name in ("solved@1", f"solved@{_TRIES}")}


def _revised(test: EvalConfig, pools: Pools) -> dict[str, dict[str, float]]:
    """Whether a chain of revisions solves each problem within k answers."""
    chains = by_prompt(_searched(test, "revise", _FEW_TRIES).candidates)
    ks = range(2, _FEW_TRIES + 1)
    return {x: {f"revised@{k}": float(any(row.solved for row in chains[x][:k])) for k in ks} for x in pools}


@functools.cache
def _has_trees() -> bool:
    if not (found := importlib.util.find_spec("treequest") is not None):
        logging.getLogger(__name__).warning("Tree search is left out of this study. It needs the extra `search`.")
    return found


REVES = Study(
    title="Training to revise, on 4×4 Sudokus",
    description=(
        "grpo trains on first answers. outcome trains on whole chains of up to 8 answers, and rewards a chain that "
        "ends right. reves samples one chain on each problem every 25 steps, and turns those that recover into "
        "revision and verification prompts, a quarter of its prompts each. revision_only has half revision prompts, "
        "and no verification.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 scripted replies: answers, revisions of scripted mistakes, and verdicts.",
        "Each method then trains on 16 prompts × 8 rollouts a step at a rate of 1e-4, without KL, until it has "
        "sampled {token_budget} tokens, those of the chains included. solved@k is the share of {prompts} unseen "
        "puzzles solved within k answers, where each answer sees the last one and a constraint that it broke. "
        "resampled@8 is the same for independent answers, and mcts@8 and ab_mcts@8 for tree search. Temperature 1. "
        "Seed {seed}.",
    ),
    tasks=("mini_sudoku",),
    warm_start_steps=500,
    steps=400,
    token_budget=500_000,
    training={"prompts_per_step": 16, "learning_rate": 1e-4},
    arms={
        "reves": {"method": "reves", "revisions": _TRIES - 1, "rebuild_every": 25},
        "grpo": {"method": "grpo"},
        "outcome": {"method": "outcome", "revisions": _TRIES - 1},
        "revision_only": {
            "method": "reves",
            "revisions": _TRIES - 1,
            "rebuild_every": 25,
            "revision_share": 0.5,
            "verification_share": 0.0,
        },
    },
    prompts=200,
    pool=4,
    metrics=("solved@1", "solved@8", "resampled@8", "mcts@8", "ab_mcts@8"),
    headline="solved@8",
    curves=("reward", "solved/revision", "solved/verification", "no_gradient", "entropy"),
    measure=_search,
)

_MARKED = {"size": 6, "min_blanks": 6, "max_blanks": 12, "feedback": "cells"}

REVISION = dataclasses.replace(
    REVES,
    title="Training to revise, where feedback marks the wrong cells",
    description=(
        "The puzzles are 6×6 Sudokus with 6 to 12 blanks. The feedback on a wrong answer repeats it with its wrong "
        "cells blanked, much as a test suite says which tests failed.",
        "grpo trains on first answers. outcome trains on chains of up to 4 answers, and rewards a chain that ends "
        "right. reves samples one chain on each problem every 25 steps, and turns those that recover into revision "
        "and verification prompts, a quarter of its prompts each. revision_only has half revision prompts, and no "
        "verification.",
        REVES.description[1],
        "Each method then trains on 16 prompts × 8 rollouts a step at a rate of 1e-4, without KL, until it has "
        "sampled {token_budget} tokens, those of the chains included. revised@k is the share of {prompts} unseen "
        "puzzles solved within k answers, each of which revises the last, and pass@k is the same for independent "
        "answers. Temperature 1. Seed {seed}.",
    ),
    warm_start_steps=1200,
    token_budget=750_000,
    training={**REVES.training, "task_options": _MARKED},
    arms={arm: {**own, "revisions": _FEW_TRIES - 1} if "revisions" in own else own for arm, own in REVES.arms.items()},
    prompts=300,
    pool=_FEW_TRIES,
    metrics=("pass@1", "pass@4", "revised@2", "revised@4"),
    warm_start_options=_MARKED,
    test_options=_MARKED | {"test_size": 300},
    headline="revised@4",
    measure=lambda _: {},
    figures=_revised,
)
