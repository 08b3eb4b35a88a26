"""What a study is made of."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.config.settings import TrainConfig
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.page import Block
from vpo_jax.evaluation.verdict_page import CURVES
from vpo_jax.store.loading import Lesson
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.trials import Figures
from vpo_jax.types import Record
from vpo_jax.zoo import tiny

Results = dict[str, dict[str, float]]  # by arm, then by metric; the warm start is "base"
Tables = Mapping[str, Sequence[CandidateRow]]  # by arm
Splits = Mapping[str, Sequence[Record]]


@dataclasses.dataclass(frozen=True)
class Call:
    """A study under one seed."""

    study: "Study"
    folder: Path
    task: str
    seed: int
    scale: float
    sizes: Mapping[str, int]  # the study's steps, warm_start_steps, token_budget and prompts, after scaling
    model: str
    splits: Splits  # of a study that takes data


@dataclasses.dataclass(frozen=True)
class Start:
    """The model that all arms start from, and further settings of their training, tests and choice of temperature."""

    model: Path
    training: Record = dataclasses.field(default_factory=dict)
    test: Record = dataclasses.field(default_factory=dict)
    validation: Record = dataclasses.field(default_factory=lambda: {"split": "train"})
    # The model's own rows of the table, each with the settings that an arm's test would take from its run.
    bases: Mapping[str, Record] = dataclasses.field(default_factory=lambda: {"base": {}})


def tiny_start(call: Call) -> Start:
    small = make_task(call.task, call.study.warm_start_options, small=True)
    steps, attempts = call.sizes["warm_start_steps"], call.study.warm_start_attempts
    return Start(tiny.warm_start({"": Lesson(small, small.records("train"), attempts)}, seed=call.seed, steps=steps))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    title: str
    description: Sequence[str]  # paragraphs, with {task}, {seed}, {model} and the sizes filled in
    tasks: Sequence[str]  # the first is the default
    warm_start_steps: int
    steps: int
    token_budget: int = 0  # if not 0, an arm ends once it has sampled as many, and `steps` is only a cap
    training: Record  # settings that all arms share
    arms: Mapping[str, Record]
    prompts: int
    pool: int
    metrics: Sequence[str]
    headline: str  # the metric that names the leader, and chooses temperatures
    curves: Sequence[str] = CURVES  # the logged metrics that its page draws
    families: Sequence[str] = ()  # and those that it draws over k
    pictures: Callable[[Tables, Mapping[str, Estimates]], Iterable[Block]] = lambda *_: ()
    warm_start_options: Record | None = None  # task options of the warm start alone
    warm_start_attempts: int = 1  # in half of its chats, on an environment
    measure: Callable[[EvalConfig], Mapping[str, float]] = lambda _: {}  # further metrics of the policy in a config
    figures: Figures | None = None  # the same by problem, for intervals
    references: Callable[[Call], Results] = lambda _: {}  # further rows of the table, which need no model
    model: str = ""  # the default of a study on a real model
    split: Callable[[Sequence[Record], Sequence[Record] | None], Splits] | None = None  # of its data and eval_data
    start: Callable[[Call], Start] = tiny_start
    prepare: Callable[[Call, TrainConfig], TrainConfig] = lambda _, config: config  # what an arm needs before it trains
    test_options: Record = dataclasses.field(default_factory=dict)  # task options of the evaluation
    temperatures: Sequence[float] = ()  # each policy is tested at the one that does best on validation problems
    also_tuned: Sequence[str] = ()  # further metrics that each get their own temperature, as "tuned/METRIC"
    validation_prompts: int = 0
    tested_at: Mapping[str, float] = dataclasses.field(default_factory=dict)  # temperatures that another study chose
