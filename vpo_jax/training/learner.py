"""The weights that are trained, and how a mini-batch of rows changes them."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.model.decoder import Params, used_as
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy, without_adapters
from vpo_jax.model.sharding import on, place
from vpo_jax.training import update
from vpo_jax.training.batching import Batching, Row, kept_places, pack, pack_with_rows
from vpo_jax.training.losses import Loss
from vpo_jax.training.optimizer import Optimizer
from vpo_jax.types import Tree


class Learner:
    """Owns the policy, whose buffers each update reuses, with its optimizer state and the KL reference."""

    def __init__(self, policy: Policy, softmax: Softmax, loss: Loss, optimizer: Optimizer, batching: Batching) -> None:
        self.policy, self.reference = policy, _starting_policy(policy) if loss.reads_reference else None
        self._softmax, self._loss, self._optimizer, self._batching = softmax, loss, optimizer, batching
        self.updates = 0  # that have begun to change the weights
        self._optimizer_state = optimizer.init(update.trainable(policy))
        # The compiler may lay a result out otherwise, and a resumed run would then compute in another order.
        self._layout = jax.tree.map(lambda x: x.sharding, self.state)

    @property
    def state(self) -> dict[str, Tree]:
        """What a checkpoint holds."""
        return {"params": update.trainable(self.policy), "optimizer": self._optimizer_state}

    @state.setter
    def state(self, state: dict[str, Tree]) -> None:
        self.policy = dataclasses.replace(self.policy, params=self.policy.params | state["params"])
        self._optimizer_state = state["optimizer"]

    def train(self, minibatches: Sequence[Sequence[Row]], rate: float | None) -> list[dict[str, float]]:
        """A step's updates, one for each mini-batch. Returns their metrics."""
        if self._loss.importance_cap:
            # The first update finds its own log-probs. By the others, the weights have moved.
            for rows in minibatches[1:]:
                unscored = [row for row in self._with_gradient(rows) if row.own_logprobs is None]
                for row, logprobs in self._score(self.policy, unscored):
                    row.own_logprobs = logprobs
        return [self.update(rows, rate) for rows in minibatches]

    def consult(self, teacher: Policy, minibatches: Sequence[Sequence[Row]], weight: float) -> dict[str, float]:
        """Adds `weight` times the teacher's log-prob less the sampler's to each sampled token's advantage.

        The policy gradient of that is the gradient of the reverse KL at each place. Returns the KL's estimate.
        """
        total = count = 0.0
        sampled = {id(row): row for rows in minibatches for row in rows if not row.scripted}  # Passes repeat them.
        for row, logprobs in self._score(teacher, list(sampled.values())):
            gain = np.where(row.weights != 0, logprobs - row.old_logprobs, 0)
            row.advantages = row.advantages + weight * gain
            total, count = total - float(row.weights @ gain), count + float(row.weights.sum())
        return {"teacher_kl": total / count} if count else {}

    def update(self, rows: Sequence[Row], rate: float | None) -> dict[str, float]:
        """One update of the optimizer. Returns its metrics; none if there was nothing to train on."""
        if (result := self.gradient(rows)) is None:
            return {}
        grads, sums = result
        shares = {name: np.asarray(sums.pop(name)) for name in update.SHARES if name in sums}
        metrics = {name: float(x) for name, x in (sums | {"grad_norm": update.gradient_norm(grads)}).items()}
        metrics |= {name: float(total / count) for name, (total, count) in shares.items() if count}
        if not math.isfinite(metrics["grad_norm"]):
            logging.getLogger(__name__).warning(
                "The gradient is not finite, so this update is skipped. Try a lower learning rate, or look for a NaN "
                "in your own estimator or loss."
            )
            return {"skipped_updates": 1}
        if self._loss.given and not metrics["grad_norm"]:
            return {}
        self.updates += 1
        params, state = update.apply(
            update.trainable(self.policy),
            self._optimizer_state,
            grads,
            np.float32(1 if rate is None else -rate),
            optimizer=self._optimizer.transformation,
        )
        self.state = jax.block_until_ready(jax.device_put({"params": params, "optimizer": state}, self._layout))
        if not math.isfinite(update.gradient_norm(params)):
            raise UserError(
                "An update has made the weights NaN or infinite, so the run stops without saving them. Lower the "
                "learning rate, or look for a NaN in your own optimizer."
            )
        return metrics

    def gradient(self, rows: Sequence[Row]) -> tuple[Params, dict[str, jax.Array]] | None:
        """The gradient over all rows and its metrics, or None if no row has any."""
        mesh, total = self.policy.spec.mesh, None
        for batch, packed in pack(self._with_gradient(rows), self._batching, mesh.shape["fsdp"]):
            placed = place(batch, on(mesh, "fsdp"))
            kept = kept_places(batch, packed, mesh.shape["fsdp"]) if self._batching.compact else None
            jax.block_until_ready(total)  # One micro-batch's memory at a time.
            part = update.gradient(
                self.policy, self.reference, placed, packed=packed, softmax=self._softmax, loss=self._loss, kept=kept
            )
            total = part if total is None else update.accumulate(total, part)
            del part
        return total

    def _with_gradient(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if not self._loss.needs_advantages or row.advantages.any()]

    def _score(self, policy: Policy, rows: Sequence[Row]) -> Iterator[tuple[Row, np.ndarray]]:
        """Each row with its log-probs under a policy."""
        mesh = self.policy.spec.mesh
        for batch, packed, pieces in pack_with_rows(rows, self._batching, mesh.shape["fsdp"]):
            placed = place(batch, on(mesh, "fsdp"))
            logprobs = np.asarray(update.score(policy, placed, packed=packed, softmax=self._softmax))
            for b, piece in enumerate(pieces):
                for g, row in enumerate(piece):
                    yield row, logprobs[b, g, : len(row.tokens)]


def _starting_policy(policy: Policy) -> Policy:
    """The frozen base under any adapters, or else a copy."""
    if (spec := policy.spec).lora_rank:
        return without_adapters(policy)
    return Policy(spec, {name: jnp.array(x, used_as(name, spec), copy=True) for name, x in policy.params.items()})
