"""Loss functions: `Tokens` in, a value for each token out. The update applies the loss weights, and sums."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from vpo_jax import kernels
from vpo_jax.errors import UserError
from vpo_jax.types import Tokens
from vpo_jax.user_file import explained


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClippedLoss:
    """The default: PPO's clipped term, with a KL penalty and an entropy bonus. Scripted tokens get cross-entropy."""

    clip_low: float
    clip_high: float
    dual_clip: float  # 0 for none
    ratio: str
    kl_coef: float
    entropy_coef: float

    def __call__(self, tokens: Tokens) -> jax.Array:
        clipped = kernels.policy_loss(
            tokens.logprobs,
            tokens.old_logprobs,
            tokens.advantages,
            mask=tokens.mask & ~tokens.scripted,
            clip_low=self.clip_low,
            clip_high=self.clip_high,
            dual_clip=self.dual_clip or None,
            ratio=self.ratio,
        )
        loss = jnp.where(tokens.scripted, -tokens.advantages * tokens.logprobs, clipped)
        if self.kl_coef:
            loss += self.kl_coef * kernels.kl_penalty(tokens.logprobs, tokens.reference_logprobs)
        return loss - self.entropy_coef * tokens.entropy if self.entropy_coef else loss


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss function, and what is known of it. Compiled updates are keyed on this."""

    function: Callable[[Tokens], jax.Array]
    reads_reference: bool
    needs_advantages: bool = False  # It is 0 on a row without any, which can then be skipped.
    given: bool = False

    @classmethod
    def clipped(cls, function: ClippedLoss) -> "Loss":
        return cls(function, bool(function.kl_coef), not (function.kl_coef or function.entropy_coef))

    @classmethod
    def inspect(cls, function: Callable[[Tokens], jax.Array]) -> "Loss":
        """Traces a user's loss, to check it and to see whether the starting policy has to be kept."""
        floats, flags = (jax.ShapeDtypeStruct((2, 3, 5), dtype) for dtype in (jnp.float32, jnp.bool_))
        function = functools.partial(function)  # hashable, whatever it is
        with explained("The loss"):
            traced, result = jax.make_jaxpr(function, return_shape=True)(Tokens._make([floats] * 5 + [flags] * 2))
        if getattr(result, "shape", None) != floats.shape:
            raise UserError(
                f"For tokens of shape {floats.shape}, the loss returned {result}. Return a value for each token, "
                "without a sum or a mean: the trainer applies the loss weights."
            )
        reference = traced.jaxpr.invars[Tokens._fields.index("reference_logprobs")]
        read = [*traced.jaxpr.outvars, *(x for equation in traced.jaxpr.eqns for x in equation.invars)]
        return cls(function, any(x is reference for x in read), given=True)
