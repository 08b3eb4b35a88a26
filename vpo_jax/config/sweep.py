"""What a sweep adds to the settings of training."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from vpo_jax.config.fields import Checked, Count, NonNegative, Options
from vpo_jax.config.settings import Data
from vpo_jax.types import Value

Values: TypeAlias = Sequence[Value] | Mapping[str, Options]  # of one setting, or else named groups of settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(Checked):
    """Which runs a sweep makes, and how it chooses among them.

    Sweep:
      vary: A flag of train and its values, as in learning_rate=1e-4,4e-4. Give it once for each flag, and quote a value
        that holds a comma. flagfile=a.flags,b.flags varies several settings together. From Python, give a dict with a
        list of values for each setting, or with a dict of named groups of settings.
      seeds: How many seeds each run gets, counted from seed.
      compare: The varied flags whose values get rows of their own. Validation chooses among the values of the others.
        The default is those that are no numbers, or else the first.
      temperatures: Those that validation chooses among. The default is eval_temperature if given, or else 0.7,1,1.4.
      test_data: The records that the figures come from, which leaves all of eval_data to validation. By default, a
        third of the unseen records are for validation, and the rest for the test.
    """

    vary: Mapping[str, Values] | None = None
    seeds: Count = 3
    compare: Sequence[str] = ()
    temperatures: tuple[NonNegative, ...] = ()
    test_data: Data | None = None
