"""A training run's `Plan`: its settings in small sections, with every default filled in.

It is plain data. It names the user's functions and objects, and holds no secret. A field that has a flag's name has
that flag's meaning.
"""

import dataclasses
from typing import Literal

from vpo_jax.config.fields import defaults_of
from vpo_jax.config.settings import PartConfig, TrainConfig
from vpo_jax.types import Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """The defaults that depend on the size of a task."""

    prompts_per_step: int
    learning_rate: float
    kl_coef: float
    eval_temperature: float
    cpu_micro_batch_tokens: int


STANDARD = Preset(
    prompts_per_step=128, learning_rate=1e-6, kl_coef=1e-3, eval_temperature=0.7, cpu_micro_batch_tokens=2048
)
SMALL = Preset(prompts_per_step=16, learning_rate=2e-4, kl_coef=0.0, eval_temperature=1.0, cpu_micro_batch_tokens=1280)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """How long prompts and replies may be, in tokens."""

    max_prompt_tokens: int
    max_new_tokens: int
    max_context_tokens: int  # of a chat so far and its next reply together
    free_form: bool = True  # Otherwise the sampler writes the tags of several answers, and each gets a share of tokens.
    closing_tags: bool = False  # Otherwise one token ends such an answer, on top of its share.

    def fits(self, context_tokens: int) -> bool:
        return context_tokens + self.max_new_tokens <= self.max_context_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How replies are drawn."""

    temperature: float  # 0 is greedy
    max_new_tokens: int
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    confidence: bool = False  # also measure each reply's confidence
    cache_tokens: int | Literal["auto"] = "auto"  # keys and values held at a time, on each `fsdp` shard
    few_shapes: bool = False  # pad more, where that costs less than compiling
    report_every: int = 0  # tokens, at most, between the yields of `results`, for a stream; 0 leaves it to the sampler
    top_logprobs: int = 0  # also keep this many of the likeliest tokens at each position


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartPlan:
    """One task of a run, with its share of each step."""

    task: str
    task_options: Json | None
    data: str | None
    eval_data: str | None
    share: float
    seed: int
    prompts_per_step: int
    candidates: int
    limits: Limits
    sampling: Sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodPlan:
    method: str
    method_options: Json
    group_size: int
    curriculum: str
    revisions: int
    table: str | None
    table_weights: Json | None
    table_front: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelPlan:
    model: str
    thinking: bool
    lora_rank: int
    lora_alpha: float | None
    warm_start_steps: int | None
    teacher: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """The settings that suit a job to its devices. The first two change its rounding, and all its speed and memory."""

    dtype: str
    quantize: str | None = None
    mesh: str
    cache_tokens: int | Literal["auto"]
    attention: str
    remat: str
    micro_batch_tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
    """How a step's episodes are weighted and cut up."""

    prompts_per_step: int  # of all parts together
    group_size: int
    max_new_tokens: int
    minibatch_prompts: int
    passes: int
    average: str
    mask_truncated: bool
    micro_batch_tokens: int  # on an `fsdp` shard
    few_shapes: bool  # pad chats coarsely, where that costs less than compiling
    compact: bool = False  # merge equal rows and take out padding, at the price of more shapes to compile


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clipping:
    """The default loss's settings."""

    clip_low: float
    clip_high: float
    dual_clip: float  # 0 for none
    ratio: str
    kl_coef: float
    entropy_coef: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossPlan:
    loss: str | None
    loss_options: Json
    clipping: Clipping
    importance_cap: float
    teacher_coef: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamW:
    """The default optimizer's settings."""

    learning_rate: float
    warmup_steps: int
    decay_steps: int
    betas: tuple[float, ...]
    weight_decay: float
    max_grad_norm: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a run saves, evaluates and ends."""

    steps: int
    epochs: float | None
    token_budget: int | None  # None for no limit
    checkpoint_every: int
    checkpoint_minutes: float
    eval_every: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Validation:
    """Evaluation during training."""

    eval_fold: str | None
    eval_prompts: int
    eval_pool: int
    eval_temperature: float
    best_metric: str | None  # None follows `eval_pool`

    @property
    def metric(self) -> str:
        return self.best_metric or f"best@{self.eval_pool}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """Where a run writes."""

    out: str | None
    checkpoint_dir: str | None
    keep_checkpoints: int
    log_to: tuple[str, ...]
    callbacks: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int
    parts: dict[str, PartPlan]  # A run of one task has one part, whose name is empty.
    method: MethodPlan
    model: ModelPlan
    machine: Machine
    staleness: int
    sampler_devices: int
    workers: int | None
    concurrency: int | None
    batching: Batching
    loss: LossPlan
    optimizer: str | None
    adamw: AdamW
    schedule: Schedule
    validation: Validation
    output: Output

    def settings(self, part: str | None = None) -> Json:
        """By their flags' names, as config.json holds them. With `part`, as if the run had only that one."""
        parts = {name: _flat(dataclasses.asdict(own)) for name, own in self.parts.items()}
        values = next(iter(parts.values())) | _flat(dataclasses.asdict(self) | {"parts": None}) | {"mixture": None}
        if (own := parts.get(part or "")) is None:
            values["mixture"] = {name: {x: own[x] for x in defaults_of(PartConfig)} for name, own in parts.items()}
        values |= {name: own and own[name] for name in defaults_of(PartConfig)}
        return {name: values[name] for name in defaults_of(TrainConfig) if name in values}


def _flat(section: Json) -> Json:
    flat: Json = {}
    for name, value in section.items():
        flat |= (
            _flat(value) if isinstance(value, dict) and not name.endswith(("_options", "_weights")) else {name: value}
        )
    return flat
