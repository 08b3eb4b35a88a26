"""Supervised fine-tuning on a task's demonstrations. It is also the tiny policy's warm start."""

import random
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax import Attempt, Environment, Group, Prompting, Record, Rewards, Setup, SingleTurnTask, Step, method
from vpo_jax.config.fields import Count
from vpo_jax.methods.vpo import Alpha, check_goal, draw_goal


def _demonstrate(step: Step, *, demonstrations: Count = 1) -> list[Group]:
    """The task's script answers each problem.

    Options of sft:
      demonstrations: How many demonstrations sft draws for each problem of a step. They share one pass over the
        prompt, so raise it where a task has many right answers.
    """
    return step.demonstrate(step.problems(), demonstrations)


def _every_format(
    setup: Setup,
    record: Record,
    seed: Sequence[int] | np.random.Generator,
    *,
    alpha: Alpha = 1.0,
    repeats: bool = False,
) -> Prompting:
    """Teaches the formats that the other methods use: half of the prompts ask for one answer, and half for several.

    A small task's policy also has to learn to read past a goal. A user's own demonstration is one answer. Where a task
    scripts mistakes, a quarter of the prompts ask for a revision and a quarter for a verdict. No reward is computed:
    the task's example is taken to be right, and its mistake to be wrong. On an environment, several answers are
    several attempts in one chat.

    Options of sft:
      repeats: Draw the answers of a demonstrated set independently. By default they differ, if the task has enough.
    """
    task, generator = setup.task, np.random.default_rng(seed)
    if isinstance(task, Environment) and setup.candidates > 1:
        return Prompting(setup.candidates if generator.integers(2) else 1)
    if "completion" in record or not isinstance(task, SingleTurnTask):
        return Prompting()
    eighth = generator.integers(8)
    if eighth == 0 and task.small:
        return draw_goal(setup, record, seed, alpha=alpha)
    script = random.Random(int(generator.spawn(1)[0].integers(2**63)))
    if eighth < 3 or (wrong := task.mistake(record, script)) is None:
        return Prompting(1 if eighth < 4 else setup.candidates, repeats=repeats)
    if eighth == 3:
        return Prompting(setup.candidates, repeats=repeats)
    if eighth >= 6:
        right = task.example(record, script) if eighth == 7 else None
        return Prompting(verify=Attempt(right or wrong, solved=bool(right)))
    public, answer = task.public(record), task.parse(record, wrong)
    review = None if public is None or answer is None else task.review(public, answer)
    return Prompting(revise=Attempt.reviewed(wrong, review))


@method(
    collect=_demonstrate,
    prompting=_every_format,
    check=check_goal,
    candidates=3,
    supervised=True,
    defaults={"kl_coef": 0.0},
)
def sft(key: jax.Array, rewards: Rewards) -> jax.Array:
    """1 for every episode, which makes the policy gradient that of cross-entropy."""
    return rewards.mask.astype(jnp.float32)
