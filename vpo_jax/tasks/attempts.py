"""How any environment is played several times in one chat. Each attempt is one of the chat's candidates.

The environment itself knows nothing of this: every attempt steps it from its first state.
"""

import dataclasses

from vpo_jax.data.messages import with_request
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Message, Prompting, Record, Value


def open_chat(task: Task, record: Record, prompting: Prompting) -> tuple[list[Message], Value, tuple[str, ...]]:
    """What `task.start` gives, and the user's message that opens each attempt after the first."""
    if (count := prompting.candidates) == 1 or not isinstance(task, Environment):
        return *task.start(record, prompting), ()
    messages, state = task.start(record, dataclasses.replace(prompting, candidates=1))
    first, later = messages[-1]["content"], range(2, count + 1)
    if task.small:
        return with_request(messages, f"x{count}"), state, tuple(f"{first} try{n}" for n in later)
    request = (
        f"You will get {count} attempts at this, one after another. Only the best of them counts, and you are not "
        "told how they will be weighed, so make them good in different ways. Begin attempt 1."
    )
    restarts = (f"That attempt is over, and all is as it was at first. Begin attempt {n}.\n\n{first}" for n in later)
    return with_request(messages, request), state, tuple(restarts)
