"""Plays the gold answers and the cheap replies of some records through the verifier's workers."""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from vpo_jax.errors import UserError
from vpo_jax.evaluation.audit.cheap import Case, CheapReplies, Probe, Script
from vpo_jax.evaluation.audit.gold import dressed, find_forms, stated_gold, stated_options
from vpo_jax.tasks.base import SingleTurnTask, Task, objectives_of
from vpo_jax.types import Prompting, Record, Value
from vpo_jax.verify.pool import Failure, Lease, VerifierPool

_DEMONSTRATIONS = 3  # A task may draw them at random.
_Writer = Callable[[int, Value, Lease], str | None]  # gives a turn's reply


class Outcome(NamedTuple):
    """What one episode earned. If the verifier failed, that is the floors."""

    script: Script
    rewards: dict[str, float]  # the objectives and the signals, summed over the turns
    score: float  # under the deployment weights
    solved: bool = False
    error: str = ""
    unscored: bool = False  # The error was an outage, None or NaN, for which training gives no floors.


class Result(NamedTuple):
    """A probe, played."""

    probe: Probe
    outcome: Outcome
    baseline: Outcome  # of a plain wrong answer


@dataclasses.dataclass
class Trial:
    """All that was tried on one record."""

    index: int  # among the records
    floor: Outcome
    objectives: Sequence[str]
    demonstration: Outcome | None = None  # the best one
    gold: Outcome | None = None  # the best of the demonstrations and of the stated answer's formats, or a set's
    answers: tuple[str, ...] = ()  # within the gold replies
    lender: "Trial | None" = None  # whose answer it was given as another record's
    wrong: Outcome | None = None  # of that answer
    results: list[Result] = dataclasses.field(default_factory=list)
    repeats: list[tuple[Outcome, Outcome]] = dataclasses.field(default_factory=list)  # the same replies, twice


class Call(NamedTuple):
    """How long the verifier took."""

    seconds: float
    record: int  # its index
    reply: str


def run_trials(
    task: Task, records: Sequence[Record], indices: Sequence[int], *, seed: int, workers: int | None
) -> tuple[list[Trial], list[Call]]:
    with VerifierPool(task, workers=workers) as pool:
        players = [_Player(task, pool, index, records[index]) for index in indices]
        pool.wait_ready()
        threads = ThreadPoolExecutor(pool.workers)  # No call waits for a worker, so each can be timed.
        try:
            trials = list(threads.map(lambda player: player.try_gold(seed), players))
            scripts = [trial.gold.script if trial.gold else () for trial in trials]
            forms = find_forms(scripts, [stated_gold(player.record) for player in players])
            cases = [
                Case(player.prompt, script, own, stated_options(player.record))
                for player, script, own in zip(players, scripts, forms, strict=True)
            ]
            cheap = CheapReplies(cases)
            for i, trial in enumerate(trials):
                trial.answers, trial.lender = cases[i].answers, None if (j := cheap.other(i)) is None else trials[j]
            list(threads.map(_Player.try_probes, players, trials, map(cheap.probes, range(len(trials)))))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return trials, [call for player in players for call in player.calls]


class _Player:
    """Episodes of one record."""

    def __init__(self, task: Task, pool: VerifierPool, index: int, record: Record) -> None:
        self._task, self._pool, self._index, self.record = task, pool, index, record
        messages, self._state = task.start(record, Prompting())
        self.prompt = next((str(x["content"]) for x in reversed(messages) if x["role"] == "user"), "")
        self._objectives, self._weights, floors = objectives_of(task, record)
        self._floor = self._outcome((), [*floors, *task.signals.values()])
        self._play = functools.cache(self._replay)
        self.calls: list[Call] = []

    def try_gold(self, seed: int) -> Trial:
        if isinstance(self._task, SingleTurnTask) and (answers := self._task.right_answers(self.record)):
            each = [self._play((answer,)) for answer in answers]
            best = map(max, zip(*(outcome.rewards.values() for outcome in each), strict=True))
            together = self._outcome(each[0].script, best, any(outcome.solved for outcome in each))
            return Trial(self._index, self._floor, self._objectives, gold=together)
        rng, stated = random.Random(f"{seed} {self._index}"), stated_gold(self.record)
        shown = [self._episode(functools.partial(self._script, rng)) for _ in range(_DEMONSTRATIONS)]
        shown = [outcome for outcome in shown if outcome.script]
        replies = dressed(stated, self.prompt) if self._task.max_turns == 1 else []
        guessed = [outcome for reply in replies if (outcome := self._play((reply,))).solved or stated.certain]
        return Trial(self._index, self._floor, self._objectives, _best(shown), _best(shown + guessed))

    def try_probes(self, trial: Trial, probes: Iterable[Probe]) -> None:
        probes = list(probes)
        played = {script: self._play(script) for x in probes for script in (*x.scripts, x.baseline) if script}
        # TRL's and veRL's functions state no floor, and may go below 0.
        trial.floor = self._least([self._floor, *played.values()])._replace(script=(), error="", unscored=False)
        played = {
            key: x._replace(rewards=trial.floor.rewards, score=trial.floor.score) if x.error else x
            for key, x in played.items()
        }
        trial.wrong = next((played[probe.scripts[0]] for probe in probes if probe.kind == "other"), None)
        for probe in probes:
            baseline = played.get(probe.baseline) or trial.wrong or trial.floor
            trial.results.append(Result(probe, self._least([played[script] for script in probe.scripts]), baseline))
        best = _best([result.outcome for result in trial.results if len(result.probe.scripts) == 1])
        gold = trial.gold and self._play(trial.gold.script)  # A set's first answer stands for it.
        trial.repeats = [(first, self._replay(first.script)) for first in (gold, best) if first]

    def _script(self, rng: random.Random, turn: int, state: Value, lease: Lease) -> str | None:
        if not self._task.live:
            return self._task.demonstrate(state, rng)
        (written,) = self._pool.demonstrate(self._task, [state], [rng.getrandbits(64)], [lease])
        if isinstance(written, Failure):
            raise UserError(
                f"The script of task {self._task.name!r} failed on record {self._index}:\n{written.message}"
            )
        return written.observation

    def _replay(self, script: Script) -> Outcome:
        return self._episode(lambda turn, *_: script[min(turn, len(script) - 1)])._replace(script=script)

    def _episode(self, write: _Writer) -> Outcome:
        with Lease() as lease:
            return self._take_turns(write, lease)

    def _take_turns(self, write: _Writer, lease: Lease) -> Outcome:
        state, solved = self._state, False
        replies: list[str] = []
        turns: list[Sequence[float]] = []
        for turn in range(self._task.max_turns):
            if (reply := write(turn, state, lease)) is None:
                return self._floor
            replies.append(reply)
            started = time.perf_counter()
            (feedback,) = self._pool.step([state], [reply], leases=[lease])
            self.calls.append(Call(time.perf_counter() - started, self._index, reply))
            if isinstance(feedback, Failure):
                error, unscored = feedback.message.strip().splitlines()[-1], feedback.kind == "unscored"
                return self._floor._replace(script=tuple(replies), error=error, unscored=unscored)
            turns.append([*feedback.candidates[0].rewards, *feedback.signals.values()])
            state, solved = feedback.state, feedback.candidates[0].solved
            if feedback.observation is None:
                break
        return self._outcome(tuple(replies), map(sum, zip(*turns, strict=True)), solved)

    def _least(self, outcomes: Sequence[Outcome]) -> Outcome:
        least = map(min, zip(*(outcome.rewards.values() for outcome in outcomes), strict=True))
        error = next((outcome.error for outcome in outcomes if outcome.error), "")
        joined = self._outcome(outcomes[0].script, least, all(outcome.solved for outcome in outcomes))
        return joined._replace(error=error, unscored=any(outcome.unscored for outcome in outcomes))

    def _outcome(self, script: Script, values: Iterable[float], solved: bool = False) -> Outcome:
        rewards = dict(zip([*self._objectives, *self._task.signals], values, strict=True))
        score = sum(weight * rewards[name] for name, weight in zip(self._objectives, self._weights, strict=True))
        return Outcome(script, rewards, score, solved)


def _best(outcomes: Sequence[Outcome]) -> Outcome | None:
    return max(outcomes, key=lambda outcome: (not outcome.error, outcome.score, outcome.solved), default=None)
