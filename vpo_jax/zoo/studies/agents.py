"""The comparisons of the VPR and RLVP papers, on small environments."""

import dataclasses

from vpo_jax.zoo.studies.study import Study

_CURVES = ("success", "violation_free", "productive_actions", "completion", "no_gradient", "entropy")

VPR = Study(
    title="Per-turn oracle rewards on {task}",
    description=(
        "vpr rewards each action that the game's oracle approves. outcome rewards only a won game. mc_pr rewards an "
        "action by the change in the chance of winning, estimated from 2 further rollouts from each state, which it "
        "gets on top of the others' budget. vpr_weak's oracle is wrong on 40% of actions.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 scripted games, whose moves are a fixed mix of the oracle's and random legal "
        "ones.",
        "Each method then takes {steps} steps of 8 games × 8 episodes at a rate of 1e-3, without KL. The metrics are "
        "for {prompts} unseen games, 4 episodes each, at temperature 1. Seed {seed}.",
    ),
    tasks=("sudoku", "minesweeper", "tictactoe"),
    warm_start_steps=600,
    steps=140,
    training={"prompts_per_step": 8, "learning_rate": 1e-3},
    arms={
        "vpr": {"method": "vpr"},
        "outcome": {"method": "outcome"},
        "mc_pr": {"method": "mc_pr", "value_rollouts": 2},
        "vpr_weak": {"method": "vpr", "task_options": {"oracle_flip": 0.4}},
    },
    prompts=256,
    pool=4,
    metrics=("success", "completion"),
    headline="success",
    curves=_CURVES,
)

# At the paper's β of 0.25, the credit for testing can outweigh finishing the job first: see docs/results.md.
_RLVP = {"method": "rlvp", "bonus": 0.05, "shaping_steps": 80}

RLVP = Study(
    title="Path penalties on {task}",
    description=(
        "outcome and dapo reward only success. For the first two thirds of its steps, rlvp also charges 0.25 for each "
        "broken rule and pays 0.05 for each met obligation. One of its 8 episodes is a scripted compliant one. "
        "penalty_only has the penalties throughout, and nothing else.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 scripted episodes, which skip each obligation at random and sometimes fail.",
        "Each method then takes {steps} steps of 8 problems × 8 episodes at a rate of 5e-4, without KL. The metrics "
        "are for {prompts} unseen problems, 4 episodes each, at temperature 1. no_gradient is the share of training "
        "groups that gave no gradient, and idle_steps the share of steps. Seed {seed}.",
    ),
    tasks=("fileops", "csops"),
    warm_start_steps=600,
    steps=120,
    training={"prompts_per_step": 8, "learning_rate": 5e-4},
    arms={
        "rlvp": _RLVP,
        "outcome": {"method": "outcome"},
        "dapo": {"method": "dapo"},
        "penalty_only": {"method": "rlvp", "outcome_reward": False, "bonus": 0.0, "scripted_episode": False},
    },
    prompts=200,
    pool=4,
    metrics=("success", "violation_free", "productive_actions", "no_gradient", "idle_steps"),
    headline="success",
    curves=_CURVES,
)

RLVP_ABLATIONS = dataclasses.replace(
    RLVP,
    title="RLVP's switches on {task}",
    description=(
        "Each arm is the rlvp of the main study with one change: no scripted episode; no credits; the paper's credit "
        "of 0.25 in place of 0.05; penalties and credits that never end; or a reward for each new high of progress.",
        *RLVP.description[1:],
    ),
    arms={
        "no_script": _RLVP | {"scripted_episode": False},
        "no_credits": _RLVP | {"bonus": 0.0},
        "paper_credits": _RLVP | {"bonus": 0.25},
        "no_annealing": _RLVP | {"shaping_steps": 0},
        "potential": _RLVP | {"potential": True},
    },
)
