"""The frozen configs of `train` and `evaluate`. Each field is the flag of the same name."""

import dataclasses

from vpo_jax.errors import UserError
from vpo_jax.settings import Settings, setting

_METHODS = "sft grpo dapo gdpo maxrl max_at_k random_w goal_cond multi_rlvr vpo vpo_pool outcome vpr mc_pr rlvp"
_METHODS += " reves vprm"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """A training run. None means a default that depends on the task, the method or the model."""

    model: str = setting("What", "tiny", "a hub name, a model folder, a run folder, or tiny")
    method: str = setting("What", "vpo", _METHODS)
    steps: int | None = setting("What", None, "default: 100; more extends a finished run", minimum=1, may_change=True)
    epochs: float | None = setting(
        "What", None, "passes over the records, if steps is not given", above=0, may_change=True
    )
    token_budget: int | None = setting(
        "What", None, "also stop after sampling this many tokens", minimum=1, may_change=True
    )

    prompts_per_step: int | None = setting("Sampling", None, "default: 128; tiny: 16", minimum=1)
    group_size: int = setting("Sampling", 8, "rollouts on each prompt", minimum=1)
    temperature: float = setting("Sampling", 1.0, "of the sampler and of all log-probs", minimum=0)

    alpha: float | tuple[float, ...] = setting("Method", 1.0, "Dirichlet α: one, or one per dimension", above=0)
    final_alpha: float | tuple[float, ...] | None = setting("Method", None, "α at the end of its schedule", above=0)
    alpha_steps: int = setting("Method", 0, "steps over which α moves, geometrically, to final_alpha", minimum=0)
    num_weights: int = setting("Method", 100, "weight vectors drawn for each group", minimum=1)
    sobol: bool = setting("Method", False, "draw them from a scrambled Sobol sequence")
    k: int | None = setting("Method", None, "subset size of max_at_k and vpo_pool (default: half the group)", minimum=1)
    ddof: int = setting("Method", 0, "0 for the population std, 1 for the sample std", minimum=0, maximum=1)
    overlong_tokens: int | None = setting("Method", None, "dapo's penalty zone (default: the last fifth)", minimum=0)

    turn_baseline: str = setting("Agents", "batch", "vpr compares a turn within it", choices=("batch", "group"))
    value_rollouts: int = setting("Agents", 100, "mc_pr's rollouts from each state", minimum=1)
    penalty: float = setting("Agents", 0.25, "rlvp's λ, for each violation", minimum=0)
    bonus: float = setting("Agents", 0.25, "rlvp's β, for each credit", minimum=0)
    shaping_steps: int = setting("Agents", 0, "λ and β drop to 0 after this step; 0 for never", minimum=0)
    scripted_episode: bool = setting("Agents", True, "rlvp: one episode of each group is the task's script")
    potential: bool = setting("Agents", False, "rlvp: also pay β at each new high of progress")
    outcome_reward: bool = setting("Agents", True, "rlvp: reward success; off only for the ablation")

    revisions: int | None = setting("Revision", None, "of a wrong answer, at most (reves: 8; others: 0)", minimum=0)
    rebuild_every: int | None = setting(
        "Revision", None, "steps in an epoch of reves (a pass over the data)", minimum=1
    )
    revision_share: float = setting("Revision", 0.25, "of reves's prompts", minimum=0, maximum=1)
    verification_share: float = setting("Revision", 0.25, "of reves's prompts", minimum=0, maximum=1)
    balance_verdicts: bool = setting("Revision", True, "verify right and wrong answers equally often")

    kl_coef: float | None = setting(
        "Loss", None, "KL to the starting policy (1e-3; tiny, sft, dapo, rlvp: 0)", minimum=0
    )
    clip_low: float = setting("Loss", 0.2, "the ratio's lower clip", minimum=0, maximum=1)
    clip_high: float | None = setting("Loss", None, "its upper clip (0.2; dapo: 0.28)", minimum=0)
    dual_clip: float = setting("Loss", 3.0, "its cap under a negative advantage; 0 for none", minimum=0)
    ratio: str = setting("Loss", "token", "sequence is GSPO", choices=("token", "sequence"))
    average: str = setting("Loss", "token", "constant is Dr. GRPO", choices=("token", "sequence", "constant"))
    entropy_coef: float = setting("Loss", 0.0, "the entropy bonus", minimum=0)
    mask_truncated: bool = setting("Loss", False, "do not train on rollouts that hit max_new_tokens")

    learning_rate: float | None = setting("Optimizer", None, "1e-6; sft: 1e-5; LoRA: 10 times; tiny: 2e-4", above=0)
    warmup_steps: int = setting("Optimizer", 0, "steps over which the rate rises from 0", minimum=0)
    decay_steps: int = setting("Optimizer", 0, "steps of cosine decay to 0; 0 for a constant rate", minimum=0)
    weight_decay: float = setting("Optimizer", 0.01, "AdamW's", minimum=0)
    betas: tuple[float, ...] = setting("Optimizer", (0.9, 0.999), "AdamW's", minimum=0, maximum=0.999999)
    max_grad_norm: float = setting("Optimizer", 1.0, "the gradient's clip", above=0)
    minibatch_prompts: int = setting("Optimizer", 64, "prompts in one update", minimum=1)
    passes: int = setting("Optimizer", 1, "over each step's rollouts", minimum=1)
    lora_rank: int = setting("Optimizer", 0, "train adapters of this rank; 0 trains all weights", minimum=0)
    lora_alpha: float | None = setting("Optimizer", None, "adapters are scaled by this / rank (2 × rank)", above=0)
    warm_start_steps: int | None = setting("Optimizer", None, "of --model=tiny (default: the task's)", minimum=0)

    checkpoint_every: int = setting("Checkpoints", 50, "steps; 0 saves only at the end", minimum=0, may_change=True)
    keep_checkpoints: int = setting("Checkpoints", 3, "how many of the last are kept", minimum=1, may_change=True)
    checkpoint_dir: str | None = setting("Checkpoints", None, "a folder or gs:// URL (default: OUT/checkpoints)")

    eval_every: int = setting("Evaluation", 0, "steps between evaluations; 0 for none", minimum=0, may_change=True)
    eval_data: object = setting("Evaluation", None, "unseen records (default: the task's test split)", may_change=True)
    eval_prompts: int = setting("Evaluation", 100, "at most this many", minimum=1, may_change=True)
    eval_pool: int = setting("Evaluation", 30, "candidates for each prompt", minimum=1, may_change=True)
    eval_temperature: float | None = setting("Evaluation", None, "0.7; tiny: 1", minimum=0, may_change=True)

    micro_batch_tokens: int | None = setting(
        "Machine",
        None,
        "tokens in a backward pass on an fsdp shard (8192; CPU: about 2048)",
        minimum=1,
        may_change=True,
    )
    remat: str = setting(
        "Machine",
        "attention",
        "what the backward pass recomputes",
        choices=("none", "attention", "layer"),
        may_change=True,
    )
    attention: str = setting("Machine", "xla", "splash is JAX's TPU kernel", choices=("xla", "splash"), may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0:
            raise UserError("Temperature 0 makes a group's rollouts all alike, so nothing is learnt. Use about 1.")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UserError(f"betas is {self.betas}. Give two numbers, as in --betas=0.9,0.95.")
        if self.revision_share + self.verification_share > 1:
            raise UserError("revision_share and verification_share add up to more than 1. Lower one of them.")
        if 0 < self.dual_clip <= 1:
            raise UserError(f"dual_clip is {self.dual_clip}. Make it more than 1, or 0 to turn it off.")
        if (self.final_alpha is None) != (self.alpha_steps == 0):
            raise UserError("A schedule for α needs both final_alpha and alpha_steps. Give both, or neither.")
        if 0 < self.decay_steps < (self.steps or 0):
            raise UserError(
                f"The learning rate reaches 0 after decay_steps={self.decay_steps}, short of steps={self.steps}. "
                "Lower steps, or start a new run from this one with --model=RUN."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestbedSettings(Settings):
    """A run or any model, on test problems. With `run`, what is None is taken from the run."""

    run: str | None = setting("What", None, "a run folder: its last checkpoint, on its task")
    prompts: int = setting("Sampling", 100, "at most this many problems", minimum=1)
    temperature: float | None = setting("Sampling", None, "0.7; tiny: 1; 0 is greedy", minimum=0)
    top_k: int = setting("Sampling", 0, "draw among the k likeliest tokens; 0 for all", minimum=0)
    top_p: float = setting("Sampling", 1.0, "draw among the likeliest tokens that hold this mass", above=0, maximum=1)
    goal: str | None = setting(
        "Sampling", None, "weights written into the prompt (goal_cond: deployment)", choices=("deployment", "drawn")
    )
    dtype: str | None = setting(  # type: ignore[assignment]
        "Machine", None, "of the arithmetic (default: the run's, or float32)", choices=("float32", "bfloat16")
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(TestbedSettings):
    """An evaluation, of a run or of any model. With `run`, what is None is taken from the run."""

    pool: int = setting("Sampling", 30, "candidates for each prompt", minimum=1)
