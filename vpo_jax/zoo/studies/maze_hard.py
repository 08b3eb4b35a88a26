"""Set rewards against the strongest baselines, on a maze with room to gain and under weights that no method knows."""

import functools

import numpy as np

from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.evaluation.metrics import objective_matrix
from vpo_jax.kernels.subsets import expected_maxima
from vpo_jax.tasks.registry import make_task
from vpo_jax.zoo.studies.page import write_coverage_page
from vpo_jax.zoo.studies.study import Pools, Study
from vpo_jax.zoo.tasks.vpo.maze_hard import reachable_rewards

# vpo draws its weights from Dirichlet(1), multi_axis trains the corners, and the other methods train the centre.
_UNSEEN = np.random.default_rng(0).dirichlet([0.5] * 3, 1000)
_KS = 10, 30


def against_the_ceiling(test: EvalConfig, pools: Pools) -> dict[str, dict[str, float]]:
    """For each maze, the best of k routes and the best possible one, under unseen weights and under the task's."""
    task = make_task(test.task, test.task_options, small=True)
    records, figures = task.records(test.split), {}
    for prompt, pool in pools.items():
        record, (_, rewards) = records[int(prompt)], objective_matrix(pool)
        possible = np.array(reachable_rewards(record))
        figures[prompt] = {
            "ceiling": float((_UNSEEN @ possible.T).max(1).mean()),
            "fixed_ceiling": float((possible @ task.weights(record)).max()),
        }
        for family, weights in ("unseen_best", _UNSEEN), ("corner_best", np.eye(3)):
            bests = expected_maxima(np.sort(weights @ rewards.T).mean(0), _KS)  # best@k is linear in sorted scores.
            figures[prompt] |= {f"{family}@{k}": float(best) for k, best in zip(_KS, bests, strict=True)}
    return figures


MAZE_HARD = Study(
    title="Set rewards and the strongest baselines, on a maze with room to gain",
    description=(
        "A 5×5 maze holds four each of gold, diamonds and bonuses, in three regions. Twelve moves can sweep one. A "
        "route earns the share of each kind that it brings to the exit. best@k is the expected best of k routes under "
        "equal weights. unseen_best@k is that under weights from Dirichlet(0.5), which no method trains on, and "
        "corner_best@k is that for one kind alone. ceiling and fixed_ceiling are the best possible routes' scores, "
        "under the unseen weights and the equal ones.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 mazes on scripted routes, each a shortest path through a random cell.",
        "Each method then takes {steps} steps of 8 mazes × 24 routes, without KL. vpo and multi_rlvr write the 24 as 8 "
        "replies of 3. max_at_k, multi_axis and vpo_pool train the best of 10. grpo_entropy is grpo with an entropy "
        "bonus. vpo_pool_k3 has vpo's objective, the best of 3, but credits each route by itself.",
        "The metrics are for {prompts} unseen mazes, 30 routes each, at the temperature that gave that policy the "
        "highest unseen_best@10 on other mazes. Seed {seed}.",
    ),
    tasks=("maze_hard",),
    warm_start_steps=1500,
    steps=250,
    training={"prompts_per_step": 8, "group_size": 24, "learning_rate": 4e-4, "kl_coef": 0.0},
    arms={
        "grpo": {"method": "grpo"},
        "grpo_entropy": {"method": "grpo", "entropy_coef": 0.03},
        **{name: {"method": name, "k": 10} for name in ("max_at_k", "multi_axis")},
        **{name: {"method": name, "group_size": 8} for name in ("multi_rlvr", "vpo")},
        "vpo_pool": {"method": "vpo_pool", "k": 10},
        "vpo_pool_k3": {"method": "vpo_pool", "k": 3},
    },
    prompts=200,
    pool=30,
    metrics=(
        *("unseen_best@10", "unseen_best@30", "ceiling", "best@1", "best@10", "best@30", "fixed_ceiling"),
        *("corner_best@10", "diversity", "temperature"),
    ),
    write_page=functools.partial(
        write_coverage_page,
        families=("weighted_best", "best"),
        caption="The best of k routes, under weights from Dirichlet(1) and under equal ones.",
        metric="unseen_best@10",
    ),
    figures=against_the_ceiling,
    test_options={"test_size": 200},
    temperatures=(0.7, 1.0, 1.4, 2.0, 2.8),
    chosen_by="unseen_best@10",
    validation_prompts=50,
)
