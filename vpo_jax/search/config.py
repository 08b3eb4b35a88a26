"""The frozen configs of `search` and `serve`. Each field is the flag of the same name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vpo_jax.errors import UserError
from vpo_jax.run.config import TestbedSettings
from vpo_jax.settings import Settings, setting

STRATEGIES = "best_of_n", "revise", "mcts", "ab_mcts", "evolve"
STOPS = "oracle", "public", "confidence", "vote", "verdict"

_OWN_SETTINGS = {"width": "best_of_n", "branching": "mcts", "evolutions": "evolve"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig(TestbedSettings):
    """A search, with a run or any model. With `run`, what is None is taken from the run."""

    strategy: str = setting("Search", "revise", "what is tried next", choices=STRATEGIES)
    stop: str = setting("Search", "public", "when to stop, and which answer to return", choices=STOPS)
    budget: int = setting("Search", 8, "candidates for each problem, at most", minimum=1)
    unsolved_in: str | None = setting("Search", None, "an evaluation's folder: take only the problems it never solved")
    width: int | None = setting("Search", None, "best_of_n: replies drawn before the rule is asked (all)", minimum=1)
    branching: int | None = setting("Search", None, "mcts: replies at each node that is expanded (2)", minimum=1)
    evolutions: int | None = setting("Search", None, "evolve: problems at a time, two processes each (8)", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, strategy in _OWN_SETTINGS.items():
            if getattr(self, name) is not None and self.strategy != strategy:
                raise UserError(f"{name} is a setting of {strategy}. Leave it out, or pass --strategy={strategy}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """A chat-completions endpoint for a run or any model. With `run`, what is None is taken from the run."""

    run: str | None = setting("What", None, "a run folder: its last checkpoint")
    model: str | None = setting("What", None, "a hub name, a model folder, or tiny")
    task: Any = setting("What", None, "needed for tiny, and for its way of asking for several answers")
    task_options: Mapping[str, Any] | None = setting("What", None, "the task's settings, as in size=7")
    seed: int = setting("What", 0, "of requests that bring none", minimum=0, maximum=2**31 - 1)

    candidates: int | None = setting("Sampling", None, "answers in one reply, each a choice of its own (1)", minimum=1)
    temperature: float | None = setting("Sampling", None, "of requests that state none (0.7)", minimum=0, maximum=2)
    max_new_tokens: int | None = setting("Sampling", None, "of requests that state no max_tokens (512)", minimum=1)
    thinking: bool | None = setting("Sampling", None, "let the chat template turn on thinking (default: off)")

    host: str = setting("Server", "127.0.0.1", "the address to listen on; there is no authentication")
    port: int = setting("Server", 8000, "0 takes a free one", minimum=0, maximum=65535)
    max_request_bytes: int = setting("Server", 1 << 20, "a larger body gets status 413", minimum=1)
    max_context_tokens: int | None = setting("Server", None, "of prompt and reply (default: the model's)", minimum=2)
    max_choices: int = setting("Server", 32, "the largest n", minimum=1)
    max_waiting: int = setting("Server", 256, "requests in the queue; the next gets status 429", minimum=1)

    mesh: str = setting("Machine", "", "as in fsdp=2,tp=2 (default: all devices on fsdp)")
    dtype: str | None = setting("Machine", None, "default: the run's, or float32", choices=("float32", "bfloat16"))
    cache_tokens: int = setting("Machine", 65536, "the sampler's cache on an fsdp shard", minimum=1)

    def __post_init__(self) -> None:
        Settings.__post_init__(self)  # type: ignore[arg-type]
