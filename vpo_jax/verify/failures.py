"""Whose fault a verifier's failure is: the reply's, a service's, or the verifier's own."""

import dataclasses
import logging
import socket
import traceback
from collections.abc import Iterable, Sequence

from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.types import Candidate
from vpo_jax.verify.jobs import Failure

_BUSY = 429, 502, 503, 504  # HTTP statuses that say nothing about the request
_ALARM, _HEAD_START = 64, 48


def failure_of(error: BaseException) -> Failure:
    """An error is the reply's doing, unless it is an outage."""
    return Failure("unscored" if is_outage(error) else "crash", "".join(traceback.format_exception(error)))


def is_outage(error: BaseException) -> bool:
    """Whether a verifier gave no verdict, or could not reach a service. HTTP clients wrap the socket's error."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return isinstance(error, NoVerdictError) or any(map(_is_unreachable, chain))


def _is_unreachable(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | socket.gaierror):
        return not isinstance(error, BrokenPipeError)  # A reply breaks a pipe by ending the program that reads it.
    response = getattr(error, "response", error)
    return getattr(response, "status_code", getattr(response, "status", None)) in _BUSY


def lowest(floors: Sequence[float], answers: Iterable[Candidate]) -> tuple[float, ...]:
    """TRL's and veRL's functions state no floors, so those are lowered to any reward that is under them."""
    return tuple(map(min, zip(floors, *(x.rewards for x in answers), strict=True)))


@dataclasses.dataclass
class Watch:
    """Stops work whose verifier fails on over 90% of the answers, or leaves over half of them unscored.

    The evidence for each is a cumulative sum (CUSUM), so a small batch stops nothing by chance. A verifier that has
    never worked is stopped after 16 answers, and one that breaks later after 64.
    """

    warn: bool = True  # of the first answer that fails, and the first that is unscored
    _broken: int = _HEAD_START
    _out: int = _HEAD_START
    _shown: set[str] = dataclasses.field(default_factory=set)

    def add(self, scored: int, failed: Sequence[str], unscored: Sequence[str]) -> None:
        """Takes a batch: the number of answers that got a verdict, and the error of each that did not."""
        self._broken = max(0, self._broken + len(failed) - 9 * scored)
        self._out = max(0, self._out + len(unscored) - len(failed) - scored)
        total = scored + len(failed) + len(unscored)
        if failed and self._broken >= _ALARM:
            raise UserError(
                f"The verifier failed on {len(failed)} of {total} answers. Fix it and run the command again. If the "
                f"answers are at fault, have it give them its lowest reward. The first failure:\n{failed[0]}"
            )
        if unscored and self._out >= _ALARM:
            raise out_of_service(unscored, total)
        for fate, errors in [("broke the verifier, and get the floors", failed), ("are unscored", unscored)]:
            if self.warn and errors and fate not in self._shown:
                self._shown.add(fate)
                message = "%d of %d answers %s. Later ones are only counted. The first:\n%s"
                logging.getLogger(__name__).warning(message, len(errors), total, fate, errors[0].rstrip())


def out_of_service(unscored: Sequence[str], total: int) -> UserError:
    return UserError(
        f"{len(unscored)} of {total} answers could not be scored. Fix the cause and run the command again. "
        f"The first:\n{unscored[0]}"
    )
