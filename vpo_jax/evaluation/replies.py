"""How many of an evaluation's replies were cut off, broke the verifier or got no score, and what that does to it."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.types import Episode

HEADINGS = {
    "sampled": "replies",
    "truncated": "hit the token limit",
    "failed": "broke the verifier",
    "unscored": "went unscored",
}
SHARES = {"truncated": "truncated", "failed": "verifier_failures", "unscored": "unscored"}  # as metrics


@dataclasses.dataclass(frozen=True)
class Replies:
    """Counts of replies. On an environment, a whole episode is one."""

    sampled: int
    truncated: int
    failed: int  # Failed replies score the floors.
    unscored: int  # Unscored replies have no row in the table.

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Replies":
        truncated, failed = sum(x.truncated for x in episodes), sum(x.failed for x in episodes)
        return cls(len(episodes), truncated, failed, sum(x.unscored for x in episodes))

    def __str__(self) -> str:
        return " ".join(f"{HEADINGS[name].capitalize()}: {count}." for name, count in vars(self).items())

    @property
    def mostly_truncated(self) -> bool:
        return 2 * self.truncated > self.sampled

    def notes(self) -> Iterator[str]:
        """What a reader of the metrics must know first."""
        if self.mostly_truncated:
            yield (
                f"{self._share(self.truncated)} hit the token limit, so the figures measure that limit more than the "
                "policy. Raise --max_new_tokens."
            )
        if self.failed:
            yield f"{self._share(self.failed)} broke the verifier, and score the floors."
        if self.unscored:
            yield (
                f"{self._share(self.unscored)} went unscored, by an outage or by the reward's None. The figures "
                "lack them, and so understate the largest k or budget. A prompt that has no others has no pool."
            )

    def warn(self, episodes: Sequence[Episode] = ()) -> None:
        """Logs the notes, with what the verifier said of the first reply of each kind that it did not score."""
        errors = {"failure" if x.failed else "unscored reply": x.error for x in reversed(episodes) if x.error}
        if lines := [*self.notes(), *(f"The first {kind}:\n{error}" for kind, error in errors.items())]:
            logging.getLogger(__name__).warning("%s", "\n".join(lines))

    def _share(self, count: int) -> str:
        return f"{count} of {self.sampled} replies ({count / self.sampled:.1%})"


class Sampled(list[CandidateRow]):
    """A table that has just been sampled, and so also knows of the replies that have no row."""

    replies: Replies | None = None


def replies_of(rows: Sequence[CandidateRow]) -> Replies | None:
    return rows.replies if isinstance(rows, Sampled) else None
