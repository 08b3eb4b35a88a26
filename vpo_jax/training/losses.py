"""Loss functions: `Tokens` in, a value for each token out. The update applies the loss weights, and sums."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax import kernels, user_file
from vpo_jax.config.options import options_in, read_options
from vpo_jax.config.plan import Clipping
from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Head, Json, Record, Tokens, Tree

CISPO = "cispo"
_PerToken = tuple[jax.Array, dict[str, jax.Array]]  # the loss, and its metrics


@dataclasses.dataclass(frozen=True)
class _Clipped:
    """PPO's clipped term or CISPO's, with a KL penalty and an entropy bonus. Scripted tokens get cross-entropy."""

    settings: Clipping
    cispo: bool

    def __call__(self, tokens: Tokens) -> _PerToken:
        own, sampled = self.settings, tokens.mask & ~tokens.scripted
        arrays = tokens.logprobs, tokens.old_logprobs, tokens.advantages
        if self.cispo:
            clipped = kernels.cispo_loss(*arrays, mask=sampled, clip_high=own.clip_high)
        else:
            bounds: Json = {"clip_low": own.clip_low, "clip_high": own.clip_high, "dual_clip": own.dual_clip or None}
            clipped = kernels.policy_loss(*arrays, mask=sampled, ratio=own.ratio, **bounds)
        loss = jnp.where(tokens.scripted, -tokens.advantages * tokens.logprobs, clipped)
        if own.kl_coef:
            loss += own.kl_coef * kernels.kl_penalty(tokens.logprobs, tokens.reference_logprobs)
        return loss - own.entropy_coef * tokens.entropy if own.entropy_coef else loss, {}


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss function, and what is known of it. Compiled updates are keyed on this."""

    function: Callable[[Tokens], _PerToken]  # of `[B, G, L]` fields
    reads_reference: bool
    reads_teacher: bool = False
    needs_advantages: bool = False  # It is 0 on a row without any, which can then be skipped.
    probe: tuple[float, ...] = ()  # A user's has its values on made-up tokens here, which tell one from another.
    options: Record = dataclasses.field(default_factory=dict, compare=False)
    importance_cap: float = 0.0  # of the weights that correct for the sampler's gap to the trainer; 0 for none
    head: Head | None = None  # the method's, whose own loss is added

    @property
    def given(self) -> bool:
        return bool(self.probe)

    @classmethod
    def clipped(cls, settings: Clipping, *, cispo: bool = False) -> "Loss":
        needs_advantages = not (settings.kl_coef or settings.entropy_coef)
        return cls(_Clipped(settings, cispo), bool(settings.kl_coef), needs_advantages=needs_advantages)

    @classmethod
    def of(cls, spec: object, given: Record) -> "Loss":
        """A user's loss. It is applied to one row at a time, so how a step is split cannot change its gradient."""
        if isinstance(spec, str) and not user_file.split_reference(spec, "loss"):
            check_choice("loss", spec, [CISPO], listed=[f"--loss={CISPO}", "--loss=path/to/file.py:name"])
        own = user_file.load_function(spec, "loss")
        options = read_options("The loss", "loss_options", options_in([own]), given)

        def direct(tokens: Tokens) -> _PerToken:
            result = own(tokens, **options)
            values, metrics = result if isinstance(result, tuple) else (result, {})
            if (shape := getattr(values, "shape", type(values))) != tokens.mask.shape:
                raise UserError(
                    f"For tokens of shape {tokens.mask.shape}, it returned {shape}. Return a value for each token, "
                    "without a sum or a mean: the trainer applies the loss weights."
                )
            return values, {name: jnp.broadcast_to(jnp.float32(x), tokens.mask.shape) for name, x in metrics.items()}

        axes = Tokens._make(None if name == "step" else 0 for name in Tokens._fields)
        by_row, tokens = jax.vmap(jax.vmap(direct, (axes,)), (axes,)), _made_up()
        with user_file.explained("The loss"):
            traced, whole = jax.make_jaxpr(by_row)(tokens), direct(tokens)[0]
            alike = all(_rows_stand_alone(direct, by_row, tokens._replace(step=jnp.int32(x))) for x in (1, 10**6))
        if not alike:
            raise UserError(
                "The loss of a token, or a metric, depends on other episodes or on padding, and so on how a step is "
                "split. Return a value for each token, from its own row with `tokens.mask` and `axis=-1`. For a "
                "statistic over the whole step, take `trainer.tokens(groups)` in a loop of your own."
            )
        used = [*traced.jaxpr.outvars, *(x for equation in traced.jaxpr.eqns for x in equation.invars)]
        reads = Tokens._make(any(x is field for x in used) for field in traced.jaxpr.invars)
        probe = tuple(np.nan_to_num(whole).sum(-1).ravel().tolist())
        return cls(by_row, bool(reads.reference_logprobs), bool(reads.teacher_logprobs), probe=probe, options=options)


def _made_up() -> Tokens:
    """Stored runs hold their loss's values on these, so they must stay as they are."""
    spread: Tree = np.sin(np.arange(6 * 24, dtype=np.float32) ** 2).reshape(6, 2, 3, 4)
    ids = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    fields = *(spread[:3] - 1), spread[3] + 1, spread[4], spread[0] < 2, spread[0] > 2
    return Tokens._make(map(jnp.asarray, [*fields, ids, np.ones((), np.int32), spread[5] - 1]))


def _rows_stand_alone(direct: Callable[[Tokens], Tree], by_row: Callable[[Tokens], Tree], tokens: Tokens) -> bool:
    """Whether the loss and its metrics are the same for all rows at once as for each alone, with padding."""
    padded = by_row(jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, 3)]) if x.ndim else x, tokens))
    pairs = zip(jax.tree.leaves(direct(tokens)), jax.tree.leaves(padded), strict=True)
    return all(np.allclose(whole, alone[..., :-3], rtol=1e-3, atol=1e-5, equal_nan=True) for whole, alone in pairs)
