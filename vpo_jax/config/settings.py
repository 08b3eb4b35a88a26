"""The frozen config of `train`. Each field is the flag of the same name, with the same help."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

from vpo_jax.config.fields import (
    Checked,
    Count,
    Dtype,
    Location,
    NonNegative,
    Options,
    Positive,
    Quantize,
    Range,
    Seed,
    Share,
    Whole,
    defaults_of,
)
from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Json, Record, Value

TaskSpec: TypeAlias = Location | object  # a name or a file, or else a task, its class, or reward functions
Data: TypeAlias = Location | Iterable[Record]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    """What training, evaluation and search share.

    What to run:
      task: The task: a built-in one's name, or path/to/file.py:name. From Python, also the function or the object.
        sft needs none if the records are chats.
      task_options: The task's own settings, as in size=7,squared_reward=true.
      model: The policy: a hub name, a model folder, a PEFT adapter, a run folder, or tiny.
      data: The records: a file or a hub data set. The default is the task's own.
      out: The folder for the results.
      seed: All randomness derives from this number.

    Sampling:
      candidates: How many answers one reply holds, or on an environment how many attempts one chat holds. The default
        is 3 for vpo and multi_rlvr, and for sft on a single-turn task, and otherwise 1. vpo_pool takes any number.
      free_form: Let the policy write the tags around several answers, as in the VPO paper. By default the sampler
        writes them, and each answer gets an even share of max_new_tokens. A stored run keeps its own setting.
      closing_tags: Count the end of such an answer in its share, and let sft teach the whole tags. By default one token
        on top of the share ends it. A stored run keeps its own setting.
      max_new_tokens: The most tokens in a reply. The default is 512, or 1024 if a reply holds several answers.
      max_prompt_tokens: A longer prompt is dropped and counted. The default leaves room for a reply in the context.
      max_context_tokens: A chat that grows past this many tokens ends. The default is the model's context.
      thinking: Let the chat template turn on the model's thinking. It is off by default.

    Machine:
      mesh: How the devices are arranged, as in fsdp=2,tp=2. By default all are on fsdp, but for what the model needs
        on tp to fit an accelerator.
      quantize: Store the projections in 8 or 4 bits. Training then needs lora_rank. A stored run keeps its own setting.
      cache_tokens: How many tokens the sampler's cache holds on each fsdp shard. auto fills the free memory, and is
        the default on an accelerator. On a CPU that is 65536.
      workers: How many processes run the verifier. The default is the number of CPUs, up to 16.
      concurrency: The most replies that are being scored at once. An async reward, such as a judge, reaches it with few
        workers. The default is 64, or the number of workers if that is more.
    """

    task: TaskSpec | None = None
    task_options: Options | None = None
    model: Location | None = None
    data: Data | None = None
    out: Location | None = None
    seed: Seed = 0
    candidates: Count | None = None
    free_form: bool | None = None
    closing_tags: bool | None = None
    max_new_tokens: Count | None = None
    max_prompt_tokens: Count | None = None
    max_context_tokens: Annotated[int, Range(2)] | None = None
    thinking: bool | None = None
    mesh: str | None = None
    quantize: Quantize | None = None
    cache_tokens: Count | Literal["auto"] | None = None
    workers: Count | None = None
    concurrency: Count | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartConfig(Checked):
    """One entry of a mixture. But for its share, each field stands in for the run's setting of that name."""

    task: TaskSpec | None = None
    task_options: Options | None = None
    data: Data | None = None
    eval_data: Data | None = None
    share: NonNegative = 1.0
    candidates: Count | None = None
    max_new_tokens: Count | None = None
    max_prompt_tokens: Count | None = None


def flag_of(part: str, name: str) -> str:
    """The full name of a part's setting. A run of one task has one part, whose name is empty."""
    return f"mixture.{part}.{name}" if part else name


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """A training run. None stands for a default that depends on the task, the method or the model.

    If `out` holds a run, each setting that is left out is that run's. `dataclasses.replace` with a default's own value
    changes nothing, so that setting stays left out.

    What to run:
      method: How rewards become advantages: a built-in method's name, or path/to/file.py:name for your own.
      method_options: The method's options, as in power=2. Each is also short for itself, as in --k=3.
      mixture: Train on several tasks or data files. Write --mixture.NAME.FLAG=VALUE for each part, where FLAG is share,
        task, task_options, data, eval_data, candidates, max_new_tokens or max_prompt_tokens. From Python, give a dict
        of those for each name. Shares are relative, and 1 by default.
      steps: How many steps to train. The default is 100, and a larger number extends a finished run.
      epochs: How many passes to make over the records, if steps is not given.
      token_budget: Also stop once the run has sampled this many tokens.

    Sampling:
      prompts_per_step: How many problems a step takes. The default is 128, or 16 for the tiny policy.
      group_size: How many episodes are sampled on each problem.
      curriculum: How problems are drawn. From the second epoch, informative favours those that gave a gradient.
      temperature: The sampler's temperature, which also enters all log-probs.
      revisions: How often a wrong answer is tried again with feedback. The default is 8 for reves, and otherwise 0.
      staleness: Sample and score this many steps ahead of the update, with weights that are as many steps old.

    Loss:
      loss: cispo takes the place of PPO's clipped term. Your own loss, as path/to/file.py:name, also replaces the KL
        and entropy terms.
      loss_options: Your own loss's options, as in power=2.
      kl_coef: The weight of the KL penalty to the starting policy. The default is 0.001, or 0 for the tiny policy, sft,
        dapo and rlvp.
      clip_low: The probability ratio is clipped below 1 - clip_low.
      clip_high: The ratio is clipped above 1 + clip_high. The default is 0.2, or 0.28 for dapo, or else 4 under cispo.
      dual_clip: The ratio's cap where the advantage is negative. 0 turns it off.
      ratio: Whether each token has its own ratio, or shares its sequence's, as in GSPO.
      entropy_coef: The weight of the entropy bonus.
      average: Whether the loss is a mean over tokens, over sequences, or has a constant divisor, as in Dr. GRPO.
      mask_truncated: Do not train on episodes in which a reply hit max_new_tokens.
      importance_cap: Weigh each sampled token by the trainer's probability of it over the sampler's, up to this cap.
        That corrects for stale weights, rounding and routing. 0 turns it off. The default is 2 with staleness, or 0.

    Distillation:
      table: sft learns from this candidate table, or from the folder of a search or an eval that holds one. It takes
        each prompt's best candidate. The task and the data are by default those that the table was made on.
      table_weights: The weights under which that candidate is the best, as in gold=2,diamond=1. An objective that is
        left out weighs 0. The default is the table's own score.
      table_front: Take every candidate on a prompt's trade-off front instead.
      teacher: A model or a run with the same tokenizer. Each sampled token's advantage gains the teacher's log-prob
        less the sampler's, which lowers the reverse KL to the teacher. The method distill has no other advantage.
      teacher_coef: The weight of that term.

    Optimizer:
      optimizer: Your own optax optimizer, as path/to/file.py:name. No rate, decay or clipping is added to it.
      learning_rate: AdamW's rate. The default is 1e-6, or 2e-4 for the tiny policy. sft and LoRA each raise it tenfold.
      warmup_steps: The rate rises from 0 over this many steps.
      decay_steps: The rate falls to 0 along a cosine over this many steps. With 0 it stays constant.
      weight_decay: AdamW's weight decay.
      betas: AdamW's two decay rates for its moments.
      max_grad_norm: The gradient is clipped to this norm.
      minibatch_prompts: How many prompts go into one update. A step with more makes several updates.
      passes: How many times each step's episodes are trained on.
      lora_rank: Train LoRA adapters of this rank. With 0, all weights are trained.
      lora_alpha: The adapters are scaled by this over their rank. The default is twice the rank.
      warm_start_steps: The steps of the tiny policy's supervised warm start. The default depends on the task.

    Checkpoints and logs:
      checkpoint_every: Save after every so many steps, or with 0 never for that reason. A run also saves before each
        evaluation, when it is stopped, and at its end.
      checkpoint_minutes: Also save after a step, once so many minutes have passed since the last save. 0 turns that
        off. The default is 15, or 0 if checkpoint_every is 0.
      keep_checkpoints: How many of the latest checkpoints are kept. The best evaluated one is kept as well.
      checkpoint_dir: A folder or a gs:// URL for the checkpoints. The default is OUT/checkpoints.
      accept_edits: Resume although your task, method, loss or optimizer has been edited. The checkpoints that the old
        code trained are then kept for good.
      log_to: Where curves and samples go, besides the run's own files.
      callbacks: Functions that are called with each step's metrics, each as path/to/file.py:name.

    Evaluation during training:
      eval_every: Evaluate before the first step, after every so many steps, and at the end. With 0 it never does.
      eval_data: Records that training does not see. The default is the task's test split.
      eval_fold: Take only the third of those that is for validation, and leave the rest for `vpo eval --fold=test`.
      eval_prompts: The most problems in an evaluation.
      eval_pool: How many candidates are sampled for each of them.
      eval_temperature: The sampler's temperature there. The default is 0.7, or 1 for the tiny policy.
      best_metric: The checkpoint with the highest value of this metric is kept. The default is best@EVAL_POOL.

    Machine:
      dtype: The dtype of the arithmetic. The default is bfloat16 on an accelerator, and else float32.
        Trained weights and the optimizer's state stay in float32.
      micro_batch_tokens: How many tokens go through a backward pass at once, on each fsdp shard. The default is 8192,
        less if that would not fit, or about 2048 on a CPU. It changes the memory needed, and not the gradient.
      remat: What the backward pass computes again, to save memory. The default is attention, or layer where
        that would not fit.
      attention: How attention is computed. auto takes an accelerator's fused kernels, and is the default there. xla is
        the plain path, and splash is JAX's TPU kernel.
      sampler_devices: How many devices only sample, equally many of each host. The mesh then arranges the others.
        With staleness, decoding overlaps the update there.
    """

    model: Location = "tiny"
    method: str | Callable[..., object] = "vpo"
    method_options: Options | None = None
    mixture: Mapping[str, Options] | None = None
    steps: Count | None = None
    epochs: Positive | None = None
    token_budget: Count | None = None

    prompts_per_step: Count | None = None
    group_size: Count = 8
    curriculum: Literal["uniform", "informative"] = "uniform"
    temperature: NonNegative = 1.0
    revisions: Whole | None = None
    staleness: Whole = 0

    loss: str | Callable[..., object] | None = None
    loss_options: Options | None = None
    kl_coef: NonNegative | None = None
    clip_low: Share = 0.2
    clip_high: NonNegative | None = None
    dual_clip: NonNegative = 3.0
    ratio: Literal["token", "sequence"] = "token"
    entropy_coef: NonNegative = 0.0
    average: Literal["token", "sequence", "constant"] = "token"
    mask_truncated: bool = False
    importance_cap: NonNegative | None = None

    table: Location | None = None
    table_weights: Options | None = None
    table_front: bool = False
    teacher: Location | None = None
    teacher_coef: NonNegative = 1.0

    optimizer: str | Sequence[Callable[..., object]] | None = None  # optax's transformation is a pair of functions
    learning_rate: Positive | None = None
    warmup_steps: Whole = 0
    decay_steps: Whole = 0
    weight_decay: NonNegative = 0.01
    betas: tuple[Annotated[float, Range(0, 0.999999)], ...] = (0.9, 0.999)
    max_grad_norm: Positive = 1.0
    minibatch_prompts: Count = 64
    passes: Count = 1
    lora_rank: Whole = 0
    lora_alpha: Positive | None = None
    warm_start_steps: Whole | None = None

    checkpoint_every: Whole = 50
    checkpoint_minutes: NonNegative | None = None
    keep_checkpoints: Count = 3
    checkpoint_dir: Location | None = None
    accept_edits: bool = False
    log_to: Sequence[Literal["tensorboard", "wandb"]] = ("tensorboard",)
    callbacks: Sequence[str | Callable[[Json], object]] = ()

    eval_every: Whole = 0
    eval_data: Data | None = None
    eval_fold: Literal["validation"] | None = None
    eval_prompts: Count = 100
    eval_pool: Count = 30
    eval_temperature: NonNegative | None = None
    best_metric: str | None = None

    dtype: Dtype | None = None
    micro_batch_tokens: Count | None = None
    remat: Literal["none", "attention", "layer"] | None = None
    attention: Literal["xla", "splash", "auto"] | None = None
    sampler_devices: Whole = 0

    _left_out: dataclasses.InitVar[tuple[str, ...]] = ()  # `replace` hands it on

    def __post_init__(self, _left_out: tuple[str, ...]) -> None:
        object.__setattr__(self, "_left_out", _left_out)
        super().__post_init__()
        if self.temperature == 0:
            raise UserError("Temperature 0 makes a group's rollouts all alike, so nothing is learnt. Use about 1.")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UserError(f"betas is {self.betas}. Give two numbers, as in --betas=0.9,0.95.")
        if 0 < self.dual_clip <= 1:
            raise UserError(f"dual_clip is {self.dual_clip}. Make it more than 1, or 0 to turn it off.")
        if 0 < (self.importance_cap or 0) < 1:
            raise UserError(f"importance_cap is {self.importance_cap}. Make it at least 1, or 0 to turn it off.")
        for name in ("log_to", "callbacks"):
            if not isinstance(value := getattr(self, name), tuple | list):
                raise UserError(f"{name} must be a list, not {value!r}. Write [...] around a single one.")
        if self.table_front and self.table_weights:
            raise UserError("The front holds the best under all weights. Leave out --table_front or --table_weights.")
        if self.table is not None and self.mixture:
            raise UserError("A table belongs to one task. Leave out --table or --mixture.")
        if "://" in str(self.out):
            raise UserError(
                f"--out must be a folder, since logs are appended to. Pass --checkpoint_dir={self.out} too."
            )
        if not self.parts:
            raise UserError("Every part of the mixture has a share of 0. Give one of them more.")

    @property
    def given(self) -> Json:
        """The settings that were not left out."""
        return {name: getattr(self, name) for name in defaults_of(TrainConfig) if name not in vars(self)["_left_out"]}

    @property
    def parts(self) -> dict[str, PartConfig]:
        """The mixture's parts that have a share, with what they leave out taken from the run.

        A run of one task has one part, whose name is empty.
        """
        if not self.mixture:
            return {
                "": PartConfig(**{name: getattr(self, name) for name in defaults_of(PartConfig) if name != "share"})
            }
        if not isinstance(self.mixture, Mapping) or not all(isinstance(x, Mapping) for x in self.mixture.values()):
            raise UserError(
                "A mixture names its parts, and gives each its settings. Write flags such as --mixture.math.task=math "
                '--mixture.math.share=2, or from Python mixture={"math": {"task": "math", "share": 2}, ...}.'
            )
        if all(given.get("task") is not None for given in self.mixture.values()):
            for name in (x for x in ("data", "eval_data") if getattr(self, x) is not None):
                raise UserError(f"--{name} is for parts that name no task, and all do. Write --mixture.NAME.{name}.")
        parts = {name: self._part(name, given) for name, given in self.mixture.items()}
        return {name: part for name, part in parts.items() if part.share}

    def _part(self, name: str, given: Options) -> PartConfig:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII) or name == "eval":
            raise UserError(
                f"A part's name goes into folders and metrics, so it cannot be {name!r}. "
                "Use up to 64 letters, digits, _ and -, and not the word eval."
            )
        own = {key: value for key, value in given.items() if value is not None}
        shared = ["candidates", "max_new_tokens", "max_prompt_tokens"]
        if "task" not in own:
            shared += ["task", "data", "eval_data"]
            own["task_options"] = {**(self.task_options or {}), **own.get("task_options", {})} or None
        try:
            for key in given:
                check_choice("setting", key, defaults_of(PartConfig))
            return PartConfig(**{key: getattr(self, key) for key in shared} | own)
        except UserError as error:
            raise UserError(f"In the part {name!r}: {error}") from None


def _with_short_options(init: Callable[..., None]) -> Callable[..., None]:
    """Takes each keyword that is no field as an option of the method, and notes which fields are left out."""

    @functools.wraps(init)
    def taking(self: TrainConfig, _left_out: tuple[str, ...] = (), **given: Value) -> None:
        defaults = defaults_of(TrainConfig)
        if options := {name: given.pop(name) for name in [*given] if name not in defaults}:
            given["method_options"] = {**(given.get("method_options") or {}), **options}
        # None stands for a default, but for these two, which a resumed run can drop that way.
        stated = {x: v for x, v in given.items() if v is not None or x in ("token_budget", "best_metric")}
        left_out = [x for x, usual in defaults.items() if x not in stated or (x in _left_out and _is(stated[x], usual))]
        init(self, **given, _left_out=tuple(left_out))

    return taking


def _is(value: object, default: object) -> bool:
    return value is default or (isinstance(value, str | int | float | tuple) and value == default)


if not TYPE_CHECKING:
    TrainConfig.__init__ = _with_short_options(TrainConfig.__init__)

# These do not alter what a step computes, so a run resumes under any value of them.
_MAY_CHANGE = """out steps epochs token_budget checkpoint_every checkpoint_minutes keep_checkpoints log_to callbacks
    eval_every eval_data eval_fold eval_prompts eval_pool eval_temperature best_metric mesh cache_tokens workers
    concurrency micro_batch_tokens remat attention sampler_devices"""
MAY_CHANGE = frozenset(_MAY_CHANGE.split())
