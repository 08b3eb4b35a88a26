"""VPRM (arXiv 2601.17223): GRPO on a task that rewards each step of a protocol, as `rob` does."""

from vpo_jax import Setup, UserError, method
from vpo_jax.methods.grpo import grpo


def _check(setup: Setup) -> None:
    if (rewards_steps := getattr(setup.task, "rewards_steps", None)) is None:
        raise UserError(
            f"vprm rewards the steps of a protocol, and {setup.task.name!r} has none. Use grpo, which weighs any "
            "task's rewards the same way, or --task=rob with --task_options=protocol=FILE."
        )
    if not rewards_steps:
        raise UserError(
            "vprm rewards steps, and --task_options=rewards=verdict leaves them out. "
            "Use --method=grpo for that baseline."
        )


vprm = method(grpo, check=_check, turn_rewards=False)
