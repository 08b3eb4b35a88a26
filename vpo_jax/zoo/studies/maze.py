"""The VPO paper's comparison, on 5×5 mazes."""

import dataclasses
from collections.abc import Iterator, Mapping

from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.page import Block
from vpo_jax.zoo.studies.maze_figure import maze_blocks
from vpo_jax.zoo.studies.study import Study, Tables
from vpo_jax.zoo.tasks.vpo.maze import Maze


def _pictures(tables: Tables, figures: Mapping[str, Estimates]) -> Iterator[Block]:
    mazes = {str(index): record for index, record in enumerate(Maze(small=True).records("test"))}
    return maze_blocks(tables, figures, mazes)


MAZE = Study(
    title="VPO and GRPO on 5×5 mazes",
    description=(
        "A route earns four rewards: reaching the exit, gold, diamonds and avoiding lava. Ten moves cannot get them "
        "all. The score is their mean, and best@k is the expected best score among k sampled routes.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 mazes on scripted routes, each a shortest path through a random cell. Half of "
        "the demonstrations hold one route and half hold three.",
        "Each method then takes {steps} steps of 16 mazes × 8 rollouts at a rate of 2e-4, without KL. The metrics "
        "are for {prompts} unseen mazes, 30 routes each, at temperature 1. Seed {seed}.",
    ),
    tasks=("maze",),
    warm_start_steps=1500,
    steps=200,
    training={"prompts_per_step": 16, "learning_rate": 2e-4, "kl_coef": 0.0, "free_form": True},
    arms={name: {"method": name} for name in ("grpo", "vpo", "vpo_pool")},
    prompts=100,
    pool=30,
    metrics=("best@1", "best@3", "best@10", "best@30", "diversity"),
    headline="best@30",
    curves=("diversity", "reward"),
    families=("weighted_best",),
    pictures=_pictures,
)

_OTHERS = ("sft", "dapo", "gdpo", "maxrl", "max_at_k", "random_w", "goal_cond", "multi_rlvr")

BASELINES = dataclasses.replace(
    MAZE,
    title="Every single-turn method on 5×5 mazes",
    description=(
        *MAZE.description,
        "The arms that end in _3x have 24 rollouts on each maze: as many routes as vpo writes. dapo draws up to six "
        "times the mazes. sft goes on with the demonstrations.",
    ),
    arms={
        **MAZE.arms,
        **{name: {"method": name} for name in _OTHERS},
        **{f"{name}_3x": {"method": name, "group_size": 24} for name in ("grpo", "gdpo")},
    },
)
