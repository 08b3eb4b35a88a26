"""Where a run stands. With the learner's arrays, that is all it takes to go on after the last whole step."""

import base64
import dataclasses
import io
import math
import pickle

import cloudpickle
import jax

from vpo_jax import hosts
from vpo_jax.config.plan import Schedule
from vpo_jax.errors import UserError
from vpo_jax.types import Feedback, Json, Problem, Value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progress:
    """It is JSON."""

    step: int = 0
    sampled_tokens: int = 0
    sources: Json = dataclasses.field(default_factory=dict)  # the state of each part's prompt source
    memory: Json = dataclasses.field(default_factory=dict)  # what the method remembers of each part
    skips_left: int = 0  # further steps in a row that may lack a finite gradient
    best: Json | None = None  # the best evaluated `step`, its `value`, and how that was measured
    unlogged: Json | None = None  # the step's metrics, until its evaluation has ended
    state: str = ""  # `trainer.state`, as `dump_state` gives it
    waiting: str = ""  # likewise the rollouts that were sampled ahead, by their steps

    def has_reached(self, schedule: Schedule) -> bool:
        return self.step >= schedule.steps or self.sampled_tokens >= (schedule.token_budget or math.inf)


def dump_state(state: dict[str, Value]) -> str:
    if not state:
        return ""
    try:
        _Pickler(file := io.BytesIO()).dump(state)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(f"trainer.state is saved in checkpoints, and {error}. Take that out of it.") from error
    return base64.b64encode(file.getvalue()).decode()


def load_state(text: str) -> dict[str, Value]:
    return dict(pickle.loads(base64.b64decode(text))) if text else {}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, Problem | Feedback):  # A task's states are of its own classes, which may be edited.
            return type(value), tuple(vars(dataclasses.replace(value, state=None)).values())
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            return jax.numpy.asarray, (hosts.to_host(value),)
        return super().reducer_override(value)
