"""The weights that are trained, and how a step's mini-batches of rows change them."""

import collections
import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax.config.plan import Batching
from vpo_jax.errors import UserError
from vpo_jax.model.adapters import without_adapters
from vpo_jax.model.decoder import Params
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy, snapshot, trainable
from vpo_jax.model.sharding import on, place
from vpo_jax.training import update
from vpo_jax.training.batching import EpisodeRows, Row, is_trained, kept_positions, pack
from vpo_jax.training.head import new_head
from vpo_jax.training.losses import Loss
from vpo_jax.training.optimizer import Optimizer
from vpo_jax.types import Group, Head, Json, Tokens, Tree


class Learned(NamedTuple):
    """What came of a step's updates."""

    applied: int  # how many changed the weights
    metrics: Json
    own_metrics: dict[str, float]  # those of a user's loss


class Learner:
    """Owns the policy, whose buffers each update reuses, with its optimizer state, the KL reference and any teacher."""

    def __init__(
        self,
        policy: Policy,
        softmax: Softmax,
        loss: Loss,
        optimizer: Optimizer,
        batching: Batching,
        teacher: Policy | None = None,
        teacher_coef: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.policy, self.reference = policy, _starting_policy(policy) if loss.reads_reference else None
        self._softmax, self._loss, self._optimizer, self._batching = softmax, loss, optimizer, batching
        self._teacher, self._teacher_coef = teacher, teacher_coef
        self.updates = 0  # that have begun to change the weights
        self._head = new_head(loss.head, policy.spec, seed) if loss.head else {}
        self._optimizer_state = optimizer.init(trainable(policy) | self._head)
        # The compiler may lay a result out otherwise, and a resumed run would then compute in another order.
        self._layout = jax.tree.map(lambda x: x.sharding, self.state)

    @property
    def state(self) -> dict[str, Tree]:
        """What a checkpoint holds."""
        return {"params": trainable(self.policy), "head": self._head, "optimizer": self._optimizer_state}

    @state.setter
    def state(self, state: dict[str, Tree]) -> None:
        self.policy = dataclasses.replace(self.policy, params=self.policy.params | state["params"])
        self._head, self._optimizer_state = state["head"], state["optimizer"]

    def restore(self, read: Callable[[dict[str, Tree]], dict[str, Tree]]) -> None:
        """`read` takes a state for its shapes. The present one is freed first, since two may not fit."""
        for array in jax.tree.leaves(fresh := self.state):
            array.delete()
        self.state = read(fresh)

    def train(self, minibatches: Sequence[Sequence[Row]], step: int) -> Learned:
        """One update for each mini-batch."""
        rate, before = self._optimizer.rate(step) if self._optimizer.rate else None, self.updates
        taught = self._consult(self._teacher, minibatches) if self._teacher else {}
        if self._loss.importance_cap:
            # The first update finds its own log-probs. By the others, the weights have moved.
            for rows in minibatches[1:]:
                unscored = [row for row in self._with_gradient(rows) if row.own_logprobs is None]
                for row, (logprobs, _) in self._score(self.policy, unscored):
                    row.own_logprobs = logprobs
        found = collections.defaultdict(list)
        for name, value in (item for rows in minibatches for item in self.update(rows, rate, step).items()):
            found[name].append(value)
        skipped = len(found.pop("skipped_updates", ()))
        means = {name: statistics.fmean(values) for name, values in found.items()}
        own = {name.removeprefix(update.OWN): means.pop(name) for name in found if name.startswith(update.OWN)}
        metrics = {"loss": 0.0, "grad_norm": 0.0, "kl": None, "logprob_gap": None} | means | taught
        return Learned(self.updates - before, metrics | {"skipped_updates": skipped, "learning_rate": rate}, own)

    def update(self, rows: Sequence[Row], rate: float | None, step: int = 1) -> dict[str, float]:
        """One update of the optimizer. Returns its metrics; none if there was nothing to train on."""
        if (result := self.gradient(rows, step)) is None:
            return {}
        grads, sums = result
        sums = jax.device_get(sums | {"grad_norm": update.norm(grads)})
        metrics = {name: float(x[0] / x[1] if x.ndim else x) for name, x in sums.items() if not x.ndim or x[1]}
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
            trainable(self.policy) | self._head,
            self._optimizer_state,
            grads,
            np.float32(1 if rate is None else -rate),
            optimizer=self._optimizer.transformation,
        )
        finite, head = update.norm(params), {name: params.pop(name) for name in self._head}
        state = {"params": params, "head": head, "optimizer": state}
        self.state = jax.block_until_ready(jax.device_put(state, self._layout))
        if not math.isfinite(finite):
            raise UserError(
                "An update has made the weights NaN or infinite, so the run stops without saving them. Lower the "
                "learning rate, or look for a NaN in your own optimizer."
            )
        return metrics

    def gradient(self, rows: Sequence[Row], step: int = 1) -> tuple[Params, dict[str, jax.Array]] | None:
        """The gradient over all rows and its metrics, or None if no row has any."""
        mesh, total = self.policy.spec.mesh, None
        for batch, packed, _ in pack(self._with_gradient(rows), self._batching, mesh.shape["fsdp"]):
            inputs = self.policy, self.reference, place(batch, on(mesh, "fsdp")), np.int32(step), self._head
            kept = kept_positions(batch, packed, mesh.shape["fsdp"]) if self._batching.compact else None
            jax.block_until_ready(total)  # One micro-batch's memory at a time.
            more = update.gradient(*inputs, packed=packed, softmax=self._softmax, loss=self._loss, kept=kept)
            total = more if total is None else update.accumulate(total, more)
            del more
        return total

    def tokens(self, groups: Sequence[Group], step: int) -> Tokens:
        """The sampled tokens of each episode, `[B, G, L]`, under the present weights."""
        own = EpisodeRows(groups)
        padded = own.padded

        def scored(policy: Policy | None) -> tuple[Tree, Tree]:
            if policy is None:
                return None, None
            found = {id(row): values for row, values in self._score(policy, own.rows)}
            return padded(lambda row: found[id(row)][0]), padded(lambda row: found[id(row)][1])

        (logprobs, entropy), mask = scored(self.policy), padded(lambda row: row.weights, bool)
        scripted = padded(lambda row: row.weights * row.scripted, bool)
        for at, episode in own.episodes.items():
            mask[at] &= is_trained(episode, self._batching)
        old: Tree = np.where(scripted, logprobs, padded(lambda row: row.old_logprobs))
        return Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            reference_logprobs=scored(self.reference)[0],
            entropy=entropy,
            advantages=np.zeros_like(logprobs),
            mask=mask,
            scripted=scripted,
            ids=padded(lambda row: row.scored_tokens, np.int32),
            step=jnp.int32(step),
            teacher_logprobs=scored(self._teacher)[0],
        )

    def predictions(self, groups: Sequence[Group]) -> np.ndarray | None:
        """Those of the method's head, if it has one, before each sampled token: `[B, G, L]`."""
        if not self._loss.head:
            return None
        own = EpisodeRows(groups)
        found = {id(row): values for row, (values,) in self._score(self.policy, own.rows, self._loss.head)}
        return np.asarray(own.padded(lambda row: found[id(row)]))

    def _consult(self, teacher: Policy, minibatches: Sequence[Sequence[Row]]) -> dict[str, float]:
        """Adds the teacher's log-prob less the sampler's to each sampled token's advantage, times `teacher_coef`.

        The policy gradient of that is the gradient of the reverse KL at each position. Returns the KL's estimate.
        """
        total = count = 0.0
        distinct = {id(row): row for rows in minibatches for row in rows}  # Passes repeat them.
        for row, (logprobs, _) in self._score(teacher, list(distinct.values())):
            row.teacher_logprobs = logprobs if self._loss.reads_teacher else None
            if not row.scripted:
                gain = np.where(row.weights != 0, logprobs - row.old_logprobs, 0)
                row.advantages = row.advantages + self._teacher_coef * gain
                total, count = total - float(row.weights @ gain), count + float(row.weights.sum())
        return {"teacher_kl": total / count} if count else {}

    def _with_gradient(self, rows: Sequence[Row]) -> list[Row]:
        every = self._loss.head or not self._loss.needs_advantages
        return [row for row in rows if every or row.advantages.any()]

    def _score(
        self, policy: Policy, rows: Sequence[Row], head: Head | None = None
    ) -> Iterator[tuple[Row, list[np.ndarray]]]:
        """Each row with its log-probs and entropies under a policy, or else with the head's predictions."""
        mesh, weights = self.policy.spec.mesh, self._head if head else None
        for batch, packed, pieces in pack(rows, self._batching, mesh.shape["fsdp"]):
            inputs = policy, place(batch, on(mesh, "fsdp")), weights
            found = jax.device_get(update.score(*inputs, packed=packed, softmax=self._softmax, head=head))
            for b, piece in enumerate(pieces):
                for g, row in enumerate(piece):
                    yield row, [values[b, g, : len(row.tokens)] for values in found]


def _starting_policy(policy: Policy) -> Policy:
    """The frozen base under any adapters, or else a copy."""
    spec = policy.spec
    return without_adapters(policy) if spec.lora_rank else Policy(spec, snapshot(policy.params, spec))
