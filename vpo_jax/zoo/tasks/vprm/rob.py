"""Risk of bias, or any other judgement that a protocol describes, with VPRM's rewards (arXiv 2601.17223)."""

import dataclasses
import json
import logging
import math
import random
import statistics
from collections.abc import Sequence
from typing import Literal

from vpo_jax.config.fields import Count, Share
from vpo_jax.errors import FieldError, UserError, check_choice
from vpo_jax.tasks.base import Question, SingleTurnTask
from vpo_jax.types import Candidate, Feedback, Record, Split
from vpo_jax.zoo.tasks.vprm import cases, synthetic
from vpo_jax.zoo.tasks.vprm.protocol import Protocol, canonical
from vpo_jax.zoo.tasks.vprm.protocol_file import built_in_protocols, read_protocol
from vpo_jax.zoo.tasks.vprm.trace import Trace, read_trace, restore_lines, write_trace

_PARTS = ("names", "labels", "verdict")
_SMALL_NOISE = 0.3  # so that the tiny policy's warm start leaves something to learn


@dataclasses.dataclass(frozen=True, kw_only=True)
class RiskOfBias(SingleTurnTask):
    """The dimensions are each step's name, each step's label where the record has it, and the verdict."""

    name = "rob"

    protocol: tuple[str, ...] = ()  # files, in place of the built-in protocols
    rewards: tuple[Literal["names", "labels", "verdict"], ...] = ("names", "labels", "verdict")  # what is scored
    name_weight: float | None = None  # of one step's name, beside the verdict's 1; by default 1 / steps
    label_weight: float | None = None  # of one step's label, beside the verdict's 1; by default 1 / steps
    domains: tuple[
        str, ...
    ] = ()  # the protocols that synthetic reports follow; by default all that can, or A when small
    train_size: Count = 5000
    test_size: Count = 500
    script_noise: Share | None = None  # how often a demonstration's label or verdict is drawn at random
    _protocols: tuple[Protocol, ...] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        protocols = tuple(map(read_protocol, self.protocol)) or built_in_protocols()
        if len({canonical(protocol.name) for protocol in protocols}) < len(protocols):
            raise UserError(f"Two of the protocols {', '.join(self.protocol)} have the same name. Rename one.")
        object.__setattr__(self, "_protocols", protocols)
        # 7 words for each step, 7 around them, and the end.
        object.__setattr__(self, "small_reply_tokens", 7 * max(len(x.steps) for x in protocols) + 8)
        for part in self.rewards or ("",):
            check_choice("part of the rewards", part, _PARTS)
        for domain in self.domains:
            check_choice(
                "domain of synthetic reports", domain, [x.name for x in protocols if synthetic.can_generate(x)]
            )
        for option in ("name_weight", "label_weight"):
            if (value := getattr(self, option)) is not None and not 0 < value < math.inf:
                fix = "To leave a part out, set rewards, as in rewards=names+verdict."
                raise UserError(f"The task option {option!r} is {value}. Make it more than 0. {fix}")

    @property
    def rewards_steps(self) -> bool:
        return set(self.rewards) != {"verdict"}

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(self._weights(record))

    def weights(self, record: Record) -> tuple[float, ...]:
        weights = self._weights(record).values()
        return tuple(weight / sum(weights) for weight in weights)

    def prepare(self, record: Record) -> Record:
        case = cases.read_case(self._protocols, record)
        if not self._weights(case):
            raise FieldError("steps", f"gives nothing to score under rewards={'+'.join(self.rewards)}. Add +verdict.")
        return case

    def notices_on(self, records: Sequence[Record]) -> list[str]:
        return cases.describe_gaps(self._protocols, records)

    def records(self, split: Split) -> Sequence[Record]:
        chosen = [protocol for protocol in self._protocols if synthetic.can_generate(protocol)]
        if domains := self.domains or (("A",) if self.small and not self.protocol else ()):
            chosen = [protocol for protocol in chosen if protocol.name in domains]
        if not chosen:
            raise UserError(
                "Synthetic reports need a protocol with rules, and `wording` in each step. Pass --data=FILE."
            )
        logging.getLogger(__name__).info("Using synthetic reports of: %s.", ", ".join(x.name for x in chosen))
        count = self.test_size if split == "test" else self.train_size
        return synthetic.synthetic_reports(chosen, split, count, small=self.small)

    def prompt(self, record: Record) -> str:
        protocol = self._protocol(record)
        if self.small:
            return f"{protocol.name} : {record['text']}"
        steps = [
            f"{i}. {step.name} ({' | '.join(step.labels)}) {step.question}".rstrip()
            for i, step in enumerate(protocol.steps, 1)
        ]
        method = ["Work through these steps in order, and give each one of its labels:", *steps, ""] if steps else []
        block = ["Step 1: the step's name", "what the text says about it", "Answer: the label", "Step 2: ..."]
        return "\n".join(
            [
                *(record["text"], "", protocol.question, "", *method),
                *("Reply in this form:", "<think>", *(block if steps else ["your reasoning"]), "</think>"),
                f"<answer>{protocol.answer_key}: VERDICT</answer>",
                f"VERDICT is one of: {', '.join(protocol.verdicts)}.",
            ]
        )

    def parse(self, record: Record, text: str) -> str | None:
        """The trace as JSON, unless it has neither a step nor a verdict."""
        trace = read_trace(self._protocol(record), restore_lines(text) if self.small else text)
        return json.dumps(trace) if trace.verdict or any(trace.named) or any(trace.labels) else None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        trace = Trace(*json.loads(answer))
        right = {"verdict": trace.verdict == record["verdict"]}
        for i, (named, label, gold) in enumerate(zip(trace.named, trace.labels, record["steps"], strict=True), 1):
            right |= {f"name_{i}": named, f"label_{i}": label == gold}
        return [float(right[name]) for name in self._weights(record)]

    def step(self, state: Question, reply: str) -> Feedback:
        feedback = super().step(state, reply)
        if state.prompting.verify is not None:
            return feedback
        return Feedback(tuple(self._measure(state.record, candidate) for candidate in feedback.candidates))

    def example(self, record: Record, rng: random.Random) -> str:
        """The record's labels. With noise, the verdict follows the changed labels, and may then change itself."""
        protocol = self._protocol(record)
        noise = (_SMALL_NOISE if self.small else 0) if self.script_noise is None else self.script_noise

        def blur(choice: str, choices: Sequence[str]) -> str:
            return rng.choice(choices) if rng.random() < noise else choice

        labels = [
            label and blur(label, step.labels) for label, step in zip(record["steps"], protocol.steps, strict=True)
        ]
        verdict = (labels != record["steps"] and protocol.decide(labels)) or record["verdict"]
        return write_trace(protocol, labels, blur(verdict, protocol.verdicts), record.get("notes", ()))

    def _protocol(self, record: Record) -> Protocol:
        return cases.find_protocol(self._protocols, record["domain"])

    def _weights(self, record: Record) -> dict[str, float]:
        """By dimension, on the paper's scale."""
        golds = dict(enumerate(record["steps"], 1))
        parts = {
            "names": {f"name_{i}": self.name_weight or 1 / len(golds) for i in golds},
            "labels": {f"label_{i}": self.label_weight or 1 / len(golds) for i, gold in golds.items() if gold},
            "verdict": {"verdict": 1.0},
        }
        return {name: weight for part in _PARTS if part in self.rewards for name, weight in parts[part].items()}

    def _measure(self, record: Record, candidate: Candidate) -> Candidate:
        """Adds what is measured whichever parts are rewarded. A candidate is solved if its verdict is right."""
        protocol, golds = self._protocol(record), record["steps"]
        trace = Trace(*json.loads(candidate.answer)) if candidate.answer else read_trace(protocol, "")
        right = trace.verdict == record["verdict"]
        metrics = {"accuracy": float(right)}
        if protocol.rules:
            coherent = trace.verdict is not None and trace.verdict == protocol.decide(trace.labels)
            metrics |= {"coherence": float(coherent), "coherent_accuracy": float(coherent and right)}
        if any(golds):
            metrics["label_accuracy"] = statistics.fmean(x == y for x, y in zip(trace.labels, golds, strict=True) if y)
        return dataclasses.replace(candidate, solved=right, metrics=metrics, classes=(record["verdict"], trace.verdict))
