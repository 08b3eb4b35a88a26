"""The curriculum `informative`: a prompt source that favours the problems whose groups gave a gradient."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from vpo_jax.rollouts.sources import Epochs
from vpo_jax.types import Group

_PRIOR, _FLOOR = 0.3, 0.05


class Informative(Epochs):
    """Epochs that take each record only with its own chance, as in GRESO (arXiv 2506.02177).

    A record that has not been seen is always taken. Each of its groups moves its chance halfway to 1 if it gave a
    gradient, and otherwise halfway to 0, but never under a floor.
    """

    def observe(self, groups: Sequence[Group], informative: Callable[[], Collection[int]]) -> None:
        chances, useful = dict(self.state.get("chances", {})), informative()
        for index in dict.fromkeys(group.problem.index for group in groups):
            chances[str(index)] = round(max((chances.get(str(index), _PRIOR) + (index in useful)) / 2, _FLOOR), 3)
        self.state = self.state | {"chances": chances}

    def _skips(self, index: int, epoch: int) -> bool:
        chance = self.state.get("chances", {}).get(str(index), 1.0)
        return bool(np.random.default_rng([self._seed, epoch, index, 2]).random() >= chance)
