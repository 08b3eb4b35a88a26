"""The table of methods. A method is how episodes are collected, and how their rewards become advantages."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from vpo_jax.errors import check_choice
from vpo_jax.training import collection, estimators, reves, turn_estimators
from vpo_jax.training.collection import Collected, Step


@dataclasses.dataclass(frozen=True)
class Method:
    estimator: Callable[..., Any]
    collect: Callable[[Step], Collected] = collection.sample
    ask: collection.Asker = collection.ask_plainly
    by_turn: bool = False  # whether the estimator reads an environment's turns
    several: bool = False  # whether a reply holds several candidates
    subsets: bool = False  # whether it credits subsets of k rollouts
    supervised: bool = False  # whether it needs no group to compare with
    goal: str | None = None  # the weights in its prompts when it is evaluated
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)


METHODS = {
    "sft": Method(
        estimators.sft,
        collection.demonstrate,
        collection.ask_every_way,
        several=True,
        supervised=True,
        defaults={"kl_coef": 0.0},
    ),
    "grpo": Method(estimators.grpo),
    "dapo": Method(estimators.dapo, collection.redraw, defaults={"kl_coef": 0.0, "clip_high": 0.28}),
    "gdpo": Method(estimators.gdpo),
    "maxrl": Method(estimators.maxrl),
    "max_at_k": Method(estimators.max_at_k, subsets=True),
    "random_w": Method(estimators.random_w),
    "goal_cond": Method(estimators.grpo, ask=collection.ask_with_goal, goal="deployment"),
    "multi_rlvr": Method(estimators.multi_rlvr, several=True),
    "vpo": Method(estimators.vpo, several=True),
    "vpo_pool": Method(estimators.vpo_pool, subsets=True),
    "outcome": Method(estimators.grpo),
    "vpr": Method(turn_estimators.vpr, by_turn=True),
    "mc_pr": Method(turn_estimators.mc_pr, collection.sample_with_values, by_turn=True),
    "rlvp": Method(turn_estimators.rlvp, collection.sample_with_script, by_turn=True, defaults={"kl_coef": 0.0}),
    "reves": Method(estimators.grpo, reves.collect, defaults={"revisions": 8}),
    "vprm": Method(estimators.grpo),
}


def find_method(name: str) -> Method:
    check_choice("method", name, METHODS)
    return METHODS[name]
