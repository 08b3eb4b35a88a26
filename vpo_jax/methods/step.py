"""What a method is given: the run's `Setup`, and a `Step` to collect episodes with."""

import dataclasses
import math
from collections.abc import Sequence

from vpo_jax.rollouts.collector import Collector, Key, check_verifier
from vpo_jax.rollouts.metrics import verdicts
from vpo_jax.rollouts.revision import sample_chains
from vpo_jax.rollouts.sources import PromptSource
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Group, Json, Problem, Prompting, Record, Value
from vpo_jax.verify.failures import Watch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What a method may know of its run. Each setting is the flag of that name, with its default filled in."""

    method: str  # its name, for messages
    task: Task
    records: Sequence[Record] = dataclasses.field(repr=False)
    seed: int
    prompts_per_step: int
    group_size: int
    candidates: int
    revisions: int
    max_new_tokens: int
    average: str
    teacher: str | None = None
    steps: int = 1


class Step:
    """One training step, as a method's `collect` sees it.

    Attributes:
      number: counts from 1.
      setup: the run's settings.
      memory: what `collect` left here on the last step, or None. It must be JSON, since checkpoints hold it.
      metrics: numbers that `collect` adds to this step's metrics.
      tables: rows that `collect` wants saved, by the path of their JSON-lines file within the run's folder.
      drawn: the groups that this step's metrics describe.
      sampled_tokens: all that the policy has written in this step.
    """

    def __init__(
        self,
        number: int,
        setup: Setup,
        memory: Value,
        source: PromptSource,
        collector: Collector,
        watch: Watch,
        draws: int = 0,
    ) -> None:
        self.number, self.setup, self.memory = number, setup, memory
        self.metrics: dict[str, float] = {}
        self.tables: dict[str, Sequence[Record]] = {}
        self.drawn: list[Group] = []
        self.sampled_tokens = 0
        epoch = setup.prompts_per_step / max(len(setup.records), 1)  # of one step
        state: Json = {"global_step": number - 1, "max_steps": setup.steps, "epoch": (number - 1) * epoch}
        state["num_train_epochs"] = math.ceil(setup.steps * epoch)
        self._source, self._collector = source, dataclasses.replace(collector, trainer_state=state)
        self._watch, self._draws = watch, draws

    def problems(self, count: int | None = None) -> list[Problem]:
        """The next problems: by default, `prompts_per_step` of them."""
        return self._source.take(self.setup.prompts_per_step if count is None else count)

    def pose(self, index: int, prompting: Prompting) -> Problem | None:
        """The record of this index, posed in another way. None if the prompt is then too long."""
        return self._source.pose(index, prompting)

    def sample(
        self,
        problems: Sequence[Problem],
        size: int | None = None,
        *,
        revisions: int | None = None,
        draw: int | None = None,
        measured: bool = True,
    ) -> list[Group]:
        """A group of the policy's scored episodes on each problem.

        Args:
          size: episodes in a group. The default is `group_size`.
          revisions: how often a wrong answer is tried again, within its episode. The default is the run's.
          draw: seeds the call, together with the seed and the step. The default is the number of earlier calls.
          measured: whether the step's metrics describe these groups. Their tokens are counted either way.
        """
        key, size = self._key(self._draws if draw is None else draw), size or self.setup.group_size
        if revisions := self.setup.revisions if revisions is None else revisions:
            groups = sample_chains(self._collector, problems, size, key, revisions)
        else:
            groups = self._collector.sample(problems, size, [key])
        self._draws += 1
        self.drawn += groups if measured else []
        self.sampled_tokens += sum(episode.length for group in groups for episode in group.episodes)
        self._watch.add(*verdicts(groups))
        return groups

    def demonstrate(self, problems: Sequence[Problem], episodes: int = 1, **task_options: Value) -> list[Group]:
        """Episodes of the task's script on each problem. A single-turn task's are not scored."""
        task = make_task(self.setup.task, task_options) if task_options else self.setup.task
        groups = dataclasses.replace(self._collector, task=task).demonstrate(problems, self._key(0), episodes)
        check_verifier(groups)
        return groups

    def _key(self, draw: int) -> Key:
        return self.setup.seed, 0, self.number, draw
