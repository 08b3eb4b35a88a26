"""Fills in the settings whose defaults depend on the task, the method or the model, and checks them together."""

import dataclasses
import logging
import math
from typing import Any, TypeVar

from jax.sharding import Mesh

from vpo_jax.errors import UserError
from vpo_jax.run.config import TrainConfig
from vpo_jax.settings import Settings
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.builtin.vprm.rob import RiskOfBias
from vpo_jax.tasks.environment import Environment
from vpo_jax.training.methods import find_method

_Config = TypeVar("_Config", bound=Settings)
_log = logging.getLogger(__name__)


def fill(config: _Config, **defaults: Any) -> _Config:
    """The config with these values in place of None."""
    return dataclasses.replace(config, **{name: x for name, x in defaults.items() if getattr(config, name) is None})


def fill_lengths(config: Any, task: Task, context: int) -> Any:
    """Token limits that fit the model's `context`."""
    count = config.candidates
    if count > 1 and not isinstance(task, SingleTurnTask):
        raise UserError(f"Task {task.name!r} takes one action a turn, not several candidates. Use another method.")
    if task.small:
        reply = task.small_reply_tokens if count == 1 else count * (task.small_reply_tokens + 1) + 1
    else:
        reply = min(512 if count == 1 else 1024, context // 2)
    config = fill(config, max_new_tokens=reply, max_context_tokens=context, thinking=False)
    config = fill(config, max_prompt_tokens=max(config.max_context_tokens - config.max_new_tokens, 1))
    if config.max_context_tokens > context:
        raise UserError(f"max_context_tokens is past the model's context. Make it at most {context}.")
    if config.max_prompt_tokens + config.max_new_tokens > config.max_context_tokens:
        raise UserError(
            f"max_prompt_tokens={config.max_prompt_tokens} and max_new_tokens={config.max_new_tokens} "
            f"do not fit a context of {config.max_context_tokens} tokens. Lower one of them."
        )
    return config


def check_method(config: TrainConfig) -> None:
    """The checks that need neither the task nor the model."""
    method, group = find_method(config.method), config.group_size
    if group < 2 and not method.supervised:
        raise UserError(
            f"group_size is 1, but {config.method} compares a prompt's rollouts with each other, so a group of one "
            "has no gradient. Use --group_size=8, or at least 2."
        )
    k = max(2, group // 2) if config.k is None else config.k
    if method.subsets and k >= group:
        raise UserError(
            f"{config.method} needs k under group_size, but k={k} and group_size={group}: every rollout would get "
            "the same credit. Raise --group_size, or lower --k."
        )
    if (config.candidates or 1) > 1 and not method.several:
        raise UserError(f"{config.method} takes one answer a reply. Leave out --candidates, or use --method=vpo.")
    if config.revisions and (method.several or method.by_turn):
        raise UserError(f"{config.method} does not train on revisions. Leave out --revisions, or use reves or outcome.")
    if config.revisions == 0 and "revisions" in method.defaults:
        raise UserError(f"{config.method} learns from revisions. Make --revisions at least 1.")


def check_task(config: TrainConfig, task: Task) -> None:
    """Whether the task gives what the method learns from."""
    method = find_method(config.method)
    if fill(config, **method.defaults).revisions and not isinstance(task, SingleTurnTask):
        raise UserError(
            f"Only a single answer can be revised, and {task.name!r} takes turns. Use vpr, rlvp or outcome."
        )
    _check_step_rewards(config.method, task)
    if not method.by_turn:
        return
    if not isinstance(task, Environment):
        raise UserError(f"{config.method} credits an environment's turns, and {task.name!r} has one. Use grpo or vpo.")
    if config.method == "vpr" and type(task).oracle is Environment.oracle:
        raise UserError(f"vpr learns from an oracle, and {task.name!r} has none. Give it one, or use mc_pr or rlvp.")
    if config.method != "rlvp":
        return
    if config.average != "token":
        raise UserError("rlvp brings its own token weights. Leave out --average.")
    if config.scripted_episode and type(task).script is Environment.script:
        raise UserError(f"rlvp seeds each group with a script, and {task.name!r} has none. Pass --noscripted_episode.")
    if not task.rules:
        _log.warning("Task %r has no rules, so rlvp has no penalties or credits to learn from.", task.name)
    if config.penalty and not config.outcome_reward:
        _log.warning("Penalties without the outcome reward lead into the inaction trap: doing nothing breaks no rule.")


def _check_step_rewards(method: str, task: Task) -> None:
    """vprm is grpo on a task that rewards the steps of a protocol, so the name and the task's options must agree."""
    verdict_only = "--task_options=rewards=verdict"
    if not isinstance(task, RiskOfBias):
        if method == "vprm":
            raise UserError(
                f"vprm rewards the steps of a protocol, and {task.name!r} has none. Use grpo, which weighs any "
                "task's rewards the same way, or --task=rob with --task_options=protocol=FILE."
            )
    elif method == "vprm" and not task.rewards_steps:
        raise UserError(f"vprm rewards steps, and {verdict_only} leaves them out. Use --method=grpo for that baseline.")
    elif method in ("grpo", "outcome") and task.rewards_steps:
        _log.warning("With rob's step rewards, %s is vprm. For the verdict alone, pass %s.", method, verdict_only)


def fill_training(config: TrainConfig, task: Task, context: int, mesh: Mesh) -> Any:
    """A config without None, where the trainer needs a value."""
    method, platform = find_method(config.method), mesh.devices.flat[0].platform
    if config.attention == "splash" and platform == "gpu":
        raise UserError("splash is a TPU kernel, which a GPU could only interpret. Leave out --attention.")
    several = method.several and (isinstance(task, SingleTurnTask) or not method.supervised)
    rate = (2e-4 if task.small else 1e-6) * (10 if method.supervised else 1) * (10 if config.lora_rank else 1)
    filled = fill(
        fill(config, **method.defaults),
        candidates=3 if several else 1,
        prompts_per_step=16 if task.small else 128,
        kl_coef=0.0 if task.small else 1e-3,
        clip_high=0.2,
        revisions=0,
        learning_rate=float(f"{rate:.3g}"),
        lora_alpha=2.0 * config.lora_rank or None,
        eval_temperature=evaluation_temperature(task),
        micro_batch_tokens=8192 if platform != "cpu" else 1280 if task.small else 2048,
    )
    filled = fill_lengths(filled, task, context)
    return fill(filled, overlong_tokens=filled.max_new_tokens // 5 if task.max_turns == 1 else 0)


def fill_steps(config: Any, records: int) -> Any:
    return fill(config, steps=math.ceil(config.epochs * records / config.prompts_per_step) if config.epochs else 100)


def evaluation_temperature(task: Task) -> float:
    return 1.0 if task.small else 0.7
