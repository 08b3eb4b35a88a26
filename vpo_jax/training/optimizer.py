"""The optimizer: AdamW on a schedule, or a user's own."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import optax

from vpo_jax.config.plan import AdamW
from vpo_jax.errors import UserError
from vpo_jax.model.sharding import on
from vpo_jax.types import Tree
from vpo_jax.user_file import explained, load


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """With `rate`, a function of the step, the transformation gives a direction. Without, it is used as it is."""

    transformation: optax.GradientTransformation
    rate: Callable[[int], float] | None = None

    @classmethod
    def adamw(cls, settings: AdamW) -> "Optimizer":
        """The default. Its schedule counts steps, however many updates each makes, and so is not in its state."""
        direction = _direction(*settings.betas, settings.weight_decay, settings.max_grad_norm)
        return cls(direction, functools.partial(_rate, settings))

    @classmethod
    def of(cls, spec: object) -> "Optimizer":
        given = load(spec, "optimizer")
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise UserError(f"The optimizer is {given!r:.80}. Give one from optax, such as `optax.sgd(1e-2)`.")
        return cls(optax.GradientTransformation(given.init, given.update))

    def abstract_state(self, params: Tree) -> Tree:
        """The state's shapes. What has a weight's name and shape lies on the mesh as that weight does."""
        everywhere = on(next(iter(params.values())).sharding.mesh)

        def lay(path: Tree, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weights = [params[x.key] for x in path if getattr(x, "key", None) in params]
            sharding = weights[0].sharding if weights and weights[0].shape == like.shape else everywhere
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

        with explained("The optimizer"):
            state = jax.eval_shape(self.transformation.init, params)
            jax.eval_shape(self.transformation.update, params, state, params)
        return jax.tree.map_with_path(lay, state)

    def probe(self, params: Tree) -> list[float]:
        """The sizes of its first updates on small made-up weights, and of its state. They tell one from another."""
        if self.rate:  # Its flags say what it is.
            return []
        weights = {name: np.arange(1.0, 1 + 2**x.ndim).reshape((2,) * x.ndim) for name, x in params.items()}
        update, state, sizes = (
            jax.jit(self.transformation.update),
            self.transformation.init(jax.device_put(weights)),
            [],
        )
        for scale in (1.0, 0.5, 0.01, 2.0):
            changes, state = update({name: scale * x for name, x in weights.items()}, state, weights)
            sizes.append(sum(float(np.abs(np.nan_to_num(x)).sum()) for x in changes.values()))
        return [*sizes, len(jax.tree.leaves(state))]

    def init(self, params: Tree) -> Tree:
        shardings = jax.tree.map(lambda like: like.sharding, self.abstract_state(params))
        return jax.jit(self.transformation.init, out_shardings=shardings)(params)


def _rate(settings: AdamW, step: int) -> float:
    """A linear warm-up times a cosine decay. Steps count from 1."""
    rising, falling = settings.warmup_steps, settings.decay_steps
    with jax.enable_x64(True):
        warmup = optax.linear_schedule(0.0, 1.0, rising)(float(step)) if rising else 1
        decay = optax.cosine_decay_schedule(1.0, falling)(step - 1.0) if falling else 1
        return float(settings.learning_rate * warmup * decay)


@functools.cache  # Equal settings share their compiled update.
def _direction(b1: float, b2: float, weight_decay: float, max_grad_norm: float) -> optax.GradientTransformation:
    clip, decay = optax.clip_by_global_norm(max_grad_norm), optax.add_decayed_weights(weight_decay)
    return optax.chain(clip, optax.scale_by_adam(b1, b2), decay)
