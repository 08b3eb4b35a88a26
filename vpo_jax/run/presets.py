"""The defaults that depend on the model. The tiny policy's are a preset, so no later code asks whether it is tiny."""

from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.model.hugging_face import TINY_MARKER
from vpo_jax.run.config import TaskSpec
from vpo_jax.run.loading import ModelSource
from vpo_jax.settings import Location, Options
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.registry import open_task
from vpo_jax.types import Json, Record

TINY, TINY_CONTEXT = "tiny", 8192

FOR_GPUS = {"dtype": "bfloat16", "attention": "auto", "cache_tokens": "auto"}
_STANDARD = {"prompts_per_step": 128, "learning_rate": 1e-6, "kl_coef": 1e-3, "eval_temperature": 0.7}
_SMALL = {"prompts_per_step": 16, "learning_rate": 2e-4, "kl_coef": 0.0, "eval_temperature": 1.0}


def is_tiny(model: Location) -> bool:
    """Whether a model is a tiny policy, or comes from one."""
    folder = Path(model).expanduser()
    return model == TINY or any((place / TINY_MARKER).exists() for place in (folder, folder / "model"))


def task_for(model: Location, task: TaskSpec | None, options: Options | None) -> Task:
    """The task in the form that suits the model: a tiny policy gets short prompts and small problems."""
    return open_task(task, options, small=is_tiny(model))


def context_of(model: Location) -> int:
    return TINY_CONTEXT if model == TINY else ModelSource.find(model).architecture.context


def preset(small: bool, platform: str = "cpu") -> Json:
    micro_batch_tokens = 8192 if platform != "cpu" else 1280 if small else 2048
    return (_SMALL if small else _STANDARD) | {"micro_batch_tokens": micro_batch_tokens, "thinking": False}


def with_lengths(values: Record, task: Task, context: int) -> Json:
    """The settings, with token limits that fit the task and the model's `context` in place of None."""
    count = values["candidates"]
    if count > 1 and not isinstance(task, SingleTurnTask):
        raise UserError(f"Task {task.name!r} takes one action a turn, not several candidates. Use another method.")
    if task.small:
        usual = task.small_reply_tokens if count == 1 else count * (task.small_reply_tokens + 1) + 1
    else:
        usual = min(512 if count == 1 else 1024, context // 2)
    reply, chat = values["max_new_tokens"] or usual, values["max_context_tokens"] or context
    prompt = values["max_prompt_tokens"] or max(chat - reply, 1)
    if chat > context:
        raise UserError(f"max_context_tokens is past the model's context. Make it at most {context}.")
    if prompt + reply > chat:
        raise UserError(
            f"max_prompt_tokens={prompt} and max_new_tokens={reply} do not fit a context of {chat} tokens. "
            "Lower one of them."
        )
    lengths = {"max_new_tokens": reply, "max_context_tokens": chat, "max_prompt_tokens": prompt}
    return {**values, **lengths, "few_shapes": task.small and task.max_turns > 1}
