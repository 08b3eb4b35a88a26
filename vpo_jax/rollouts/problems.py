"""Records posed as problems, and the token limits that suit a task."""

from collections.abc import Sequence
from typing import Literal

from vpo_jax.config.plan import Limits, Sampling
from vpo_jax.data.messages import with_request
from vpo_jax.errors import UserError
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.attempts import open_chat
from vpo_jax.tasks.base import SingleTurnTask, Task, objectives_of
from vpo_jax.tasks.calls import CALL_FORMAT
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Message, Problem, Prompting, Record


def limits_for(
    task: Task,
    candidates: int,
    context: int,
    max_prompt_tokens: int | None,
    max_new_tokens: int | None,
    max_context_tokens: int | None,
    free_form: bool,
    closing_tags: bool = False,
) -> Limits:
    """The given limits, and in place of None those that fit the task and the model's `context`."""
    count = 1 if isinstance(task, Environment) else candidates  # An environment's are attempts, with their own replies.
    if count > 1 and not isinstance(task, SingleTurnTask):
        raise UserError(f"Only a SingleTurnTask or an Environment gives several candidates. Use grpo on {task.name!r}.")
    if task.small:
        usual = task.small_reply_tokens if count == 1 else count * (task.small_reply_tokens + 1) + 1
    else:
        usual = min(reply_tokens(count), context // 2)
    reply, chat = max_new_tokens or usual, chat_limit(max_context_tokens, context)
    prompt = max_prompt_tokens or max(chat - reply, 1)
    if prompt + reply > chat:
        raise UserError(
            f"max_prompt_tokens={prompt} and max_new_tokens={reply} do not fit a context of {chat} tokens. "
            "Lower one of them."
        )
    if (
        count > 1
        and isinstance(task, SingleTurnTask)
        and (needed := count * (task.answer_form.count("</") or 1)) > reply
    ):
        raise UserError(
            f"A reply of {reply} tokens cannot hold {count} answers, which take at least {needed}. "
            "Lower --candidates, or raise --max_new_tokens."
        )
    return Limits(
        max_prompt_tokens=prompt,
        max_new_tokens=reply,
        max_context_tokens=chat,
        free_form=free_form,
        closing_tags=closing_tags,
    )


def reply_tokens(candidates: int) -> int:
    return 512 if candidates == 1 else 1024


def chat_limit(max_context_tokens: int | None, context: int) -> int:
    if (max_context_tokens or 0) > context:
        raise UserError(f"max_context_tokens is past the model's context. Make it at most {context}.")
    return max_context_tokens or context


def sampling_for(
    task: Task, candidates: int, limits: Limits, temperature: float, cache_tokens: int | Literal["auto"]
) -> Sampling:
    turns = task.max_turns * (candidates if isinstance(task, Environment) else 1)
    return Sampling(
        temperature=temperature,
        max_new_tokens=limits.max_new_tokens,
        cache_tokens=cache_tokens,
        few_shapes=task.small and turns > 1,
    )


def pose(task: Task, chat: Chat, index: int, record: Record, prompting: Prompting) -> Problem:
    posed = {**record, CALL_FORMAT: chat.call_format} if CALL_FORMAT in record else record
    messages, state, restarts = open_chat(task, posed, prompting)
    try:
        prompt = chat.prompt_ids(messages)
    except UserError as error:
        raise UserError(f"Record {index}: {error}") from error
    if not len(prompt):
        raise UserError(f"The prompt of record {index} is empty. Give the record some text, or remove it.")
    signals, turns = tuple(task.signals), isinstance(task, Environment)
    names, weights, floors = objectives_of(task, record)
    weights = prompting.goal or weights
    return Problem(
        index, record, prompting, messages, prompt, state, names, weights, floors, signals, turns, 0, restarts
    )


def asking_for(count: int, task: Task | None, messages: Sequence[Message]) -> list[Message]:
    """Someone else's messages, with the task's request for `count` answers in one reply."""
    if count == 1 or not isinstance(task, SingleTurnTask):
        return list(messages)
    return with_request(messages, task.ask_for_several(count))
