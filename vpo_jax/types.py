"""The types that the modules of the package hand to each other. Importing this loads neither JAX nor NumPy.

In shapes, B counts a step's problems, G the episodes of a group, T an episode's turns, M the candidates in a reply
(on an environment, the attempts in a chat), D the objectives, and L the tokens of a row.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import jax
    import numpy as np

Value: TypeAlias = Any  # the user's own data: a field of a record, an option, or an environment's world or action
Tree: TypeAlias = Any  # a pytree of arrays, such as weights or an optimizer's state

Record: TypeAlias = Mapping[str, Value]
Json: TypeAlias = dict[str, Value]  # a record as it is stored
Message: TypeAlias = dict[str, Value]  # "role" and "content" as text, and perhaps more: see data/messages.py
Split: TypeAlias = Literal["train", "test"]
# Why an episode ended: the task said so, its last reply hit the token limit or held no legal action, it ran out of
# turns or of context, its reply crashed or hung the verifier, or no verdict could be had.
Stop: TypeAlias = Literal["done", "truncated", "unparsed", "turn_limit", "context", "crash", "timeout", "unscored"]

WRONG = "That answer is wrong."  # all the feedback there is where a record has no public checks


@dataclasses.dataclass(frozen=True)
class Attempt:
    """An earlier answer, to be revised or verified."""

    text: str
    feedback: str = ""  # shown when it is revised
    solved: bool = False  # never shown: a verdict on it is scored against this

    @classmethod
    def reviewed(cls, text: str, review: Review | None, solved: bool = False) -> Attempt:
        """An answer with the feedback that it gets if it is wrong: what the public checks found, or a bare "wrong"."""
        return cls(text, review.feedback if review and not review.passed else WRONG, solved)


@dataclasses.dataclass(frozen=True)
class Prompting:
    """What a method asks of the policy, beyond the problem itself."""

    candidates: int = 1  # answers in one reply; on an environment, attempts in one chat
    goal: tuple[float, ...] | None = None  # weights over the objectives, to be written into the prompt
    revise: Attempt | None = None  # answer again, having seen this
    verify: Attempt | None = None  # say whether this is right: the reply is one "True" or "False"
    review: bool = False  # also run the task's public checks on each candidate
    repeats: bool = False  # a demonstration may give one answer twice


@dataclasses.dataclass(frozen=True)
class Review:
    """What can be told of an answer without the private tests or the gold answer."""

    passed: bool
    score: float  # higher is better, and 0 is as bad as no answer; it guides search
    feedback: str = ""  # for the policy's next try


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One answer within a reply."""

    text: str  # as written; empty if the reply lacks it
    answer: str | None  # parsed, equal for equal answers; None if it is missing or did not parse
    rewards: tuple[float, ...]  # one for each objective of its record
    solved: bool
    review: Review | None = None  # if it was asked for, and the record has public checks
    metrics: Mapping[str, float] | None = None  # for the metrics
    classes: tuple[str, str | None] | None = None  # for macro-F1: the gold class, and the one that it names, if any
    error: str = ""  # how it broke the verifier; it then has no answer, and the floors
    span: tuple[int, int] | None = None  # the start and the end of its tokens among the reply's `token_ids`


@dataclasses.dataclass(frozen=True)
class Feedback:
    """A task's response to one reply."""

    candidates: tuple[Candidate, ...]
    observation: str | None = None  # the next user message; None ends the episode
    state: Value = None  # what the next `step` takes
    marks: tuple[str, ...] = ()  # for transcripts: the rules that this turn broke
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of the episode so far, for the metrics
    signals: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of this turn


@dataclasses.dataclass(frozen=True, eq=False)
class Reply:
    """What the policy wrote."""

    text: str  # without the end token and padding
    token_ids: np.ndarray  # [L], as sampled, with the stop token if one was drawn
    logprobs: np.ndarray  # [L], of each token, at the temperature that it was drawn at
    stop: Literal["stop", "length"]  # whether a stop token ended it, or the token limit
    entropy: float = 0.0  # summed over the tokens
    confidence: float | None = None  # over its last tokens, if that was asked for
    routes: np.ndarray | None = None  # [L, layers] in a mixture of experts, a checksum of those chosen for each token
    # [L] if the sampler wrote tags: the policy's draws, which `logprobs` are of, and -1 where it had none. They differ
    # from `token_ids` where a closing tag took the place of a stop token.
    drawn: np.ndarray | None = None
    error: str = ""  # why a served model gave no reply; its episode is then unscored

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote."""
        return len(self.token_ids) if self.drawn is None else int((self.drawn >= 0).sum())

    @property
    def sampled(self) -> np.ndarray:
        """`[L]`, true where the policy wrote the token, and false where the sampler wrote a tag."""
        return (self.token_ids if self.drawn is None else self.drawn) >= 0


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A record, posed."""

    index: int  # among the records
    record: Record
    prompting: Prompting
    messages: list[Message]
    prompt: np.ndarray  # the messages as ids
    state: Value  # what the task's first `step` takes
    objectives: tuple[str, ...]  # [D] their names
    weights: tuple[float, ...]  # [D] the goal if the prompt states one, else the deployment weights
    floors: tuple[float, ...]  # [D] the lowest rewards
    signals: tuple[str, ...] = ()  # the names of the task's signals
    is_environment: bool = False
    turns_taken: int = 0  # if it is posed from the middle of an episode
    restarts: tuple[str, ...] = ()  # in a chat of several attempts, the message that opens each after the first
    part: str = ""  # the name of its part, in a run that mixes several tasks


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """One reply, and the task's response to it."""

    context: np.ndarray  # all the ids that it was sampled after
    reply: Reply
    rewards: np.ndarray  # [M, D]; zeros if it was not scored, and in the rows of other attempts than its own
    feedback: Feedback  # without candidates if it was not scored
    signals: Mapping[str, float] = dataclasses.field(default_factory=dict)  # the task's, and any that a method adds
    attempt: int = 0  # which of its chat's attempts it belongs to
    stop: Stop | None = None  # why that attempt ended here, if another was to follow


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """One rollout. A single-turn task's has one turn, and a chain of revisions has a turn for each answer."""

    turns: tuple[Turn, ...]
    stop: Stop
    scripted: bool = False  # the task's script wrote it, so its log-probs are zeros
    error: str = ""  # why it failed, or is unscored

    @property
    def failed(self) -> bool:
        """Whether a reply crashed or hung the verifier. The answer or attempt that did so has the floors."""
        return bool(self.error) and not self.unscored

    @property
    def unscored(self) -> bool:
        """Whether a service was out, or the reward was None or NaN. It has no candidates, and leaves its group."""
        return self.stop == "unscored"

    @property
    def truncated(self) -> bool:
        """Whether any of its replies hit the token limit."""
        return any(turn.reply.stop == "length" for turn in self.turns)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """The answers in its last reply; none if that was not scored."""
        return self.turns[-1].feedback.candidates

    @property
    def attempts(self) -> list[Attempt]:
        """Each turn's answer, as a prompt for a revision or a verdict takes it."""
        answers = [answer for turn in self.turns for answer in turn.feedback.candidates[:1]]
        return [Attempt.reviewed(answer.text, answer.review, answer.solved) for answer in answers]

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        """`[M, D]`, summed over the turns."""
        return functools.reduce(operator.add, [turn.rewards for turn in self.turns])

    @functools.cached_property
    def length(self) -> int:
        """The number of tokens that the policy wrote."""
        return sum(turn.reply.length for turn in self.turns)


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The episodes of one problem."""

    problem: Problem
    episodes: tuple[Episode, ...]


class Rewards(NamedTuple):
    """What an estimator reads: one step's rewards as arrays. Padding holds 0, and is masked."""

    values: jax.Array  # [B, G, M, D] the objectives of whole episodes; a missing candidate holds the floor
    mask: jax.Array  # [B, G] false for an episode that leaves its group, as when it is unscored
    dim_mask: jax.Array  # [B, D] false where a problem has fewer objectives
    weights: jax.Array  # [B, D] the deployment weights, or the goal if the prompt states one
    floors: jax.Array  # [B, D] the lowest rewards
    lengths: jax.Array  # [B, G] tokens written
    distinct: jax.Array  # [B, G, M] true if it parsed, and no earlier candidate of its reply gave that answer
    scripted: jax.Array  # [B, G] true if the task's script wrote the episode
    turn_values: jax.Array  # [B, G, T, D] the objectives of each turn's first candidate, or of its own attempt
    turn_lengths: jax.Array  # [B, G, T] tokens written; 0 where there is no turn
    signals: dict[str, jax.Array]  # [B, G, T] each; an environment's are oracle, violations, credits and progress
    step: jax.Array  # [] from 1, for schedules
    max_new_tokens: jax.Array  # [] the token limit of a reply
    predictions: jax.Array | None = None  # [B, G, L] if the method has a `Head`: its output before each sampled token


class Advantages(NamedTuple):
    """Advantages that say what each number belongs to. A token gets the sum of those that are given.

    An answer's advantage goes to its own tokens, and reasoning that precedes the answers gets the sum of theirs.
    """

    episodes: jax.Array | np.ndarray | None = None  # [B, G]
    turns: jax.Array | np.ndarray | None = None  # [B, G, T]
    answers: jax.Array | np.ndarray | None = None  # [B, G, M]
    tokens: jax.Array | np.ndarray | None = None  # [B, G, L] an episode's sampled tokens, over all its turns, in order
    metrics: Mapping[str, Value] | None = None  # numbers for the step's line of metrics.jsonl
    targets: jax.Array | np.ndarray | None = None  # [B, G, L] what the method's `Head` should have predicted


class Head(NamedTuple):
    """A learned part of a method, such as a critic. It reads the policy's last hidden state before each token.

    Its weights are trained, sharded and checkpointed with the policy's, and are no part of an export. Its loss
    reaches the policy too, unless `predict` stops the gradient. Keyword-only arguments are options of the method.
    """

    init: Callable[..., Mapping[str, jax.Array]]  # (key, width) → its weights by name
    predict: Callable[..., jax.Array]  # (weights, hidden [..., width]) → [...]
    loss: Callable[..., jax.Array]  # (predictions, targets) → a value for each token


class Tokens(NamedTuple):
    """What a loss reads. Each field but `step` has one row's tokens along its last axis, and 0 where masked."""

    logprobs: jax.Array  # under the policy that is being trained
    old_logprobs: jax.Array  # when the token was sampled; on a scripted token, `logprobs` without its gradient
    reference_logprobs: jax.Array  # under the starting policy
    entropy: jax.Array  # of the policy's distribution at the token
    advantages: jax.Array
    mask: jax.Array  # true on the tokens that are trained on: not on observations or padding
    scripted: jax.Array  # true on tokens that a script wrote
    ids: jax.Array
    step: jax.Array  # [] from 1, for schedules
    teacher_logprobs: jax.Array  # under the policy that `teacher` names
