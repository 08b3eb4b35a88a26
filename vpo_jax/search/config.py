"""The frozen config of `search`. Each field is the flag of the same name."""

import dataclasses
from typing import Literal

from vpo_jax.config.evaluation import EvalSettings
from vpo_jax.config.fields import Count, Location
from vpo_jax.errors import UserError

Strategy = Literal["best_of_n", "revise", "mcts", "ab_mcts", "evolve"]

_OWN_SETTINGS = {"width": "best_of_n", "branching": "mcts", "evolutions": "evolve"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig(EvalSettings):
    """A search, with a run or any model. With `run`, what is None is taken from the run.

    Search:
      strategy: How the next try is chosen.
      stop: The rule that says when to stop, and which answer to return.
      budget: The most candidates for each problem.
      unsolved_in: An evaluation's folder. Only the problems that it never solved are searched.
      width: How many replies best_of_n draws before it consults the rule. The default is the whole budget.
      branching: How many replies mcts draws at each node that it expands. The default is 2.
      evolutions: How many problems evolve works on at a time, with two processes each. The default is 8.
    """

    strategy: Strategy = "revise"
    stop: Literal["oracle", "public", "confidence", "vote", "verdict"] = "public"
    budget: Count = 8
    unsolved_in: Location | None = None
    width: Count | None = None
    branching: Count | None = None
    evolutions: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, strategy in _OWN_SETTINGS.items():
            if getattr(self, name) is not None and self.strategy != strategy:
                raise UserError(f"{name} is a setting of {strategy}. Leave it out, or pass --strategy={strategy}.")
