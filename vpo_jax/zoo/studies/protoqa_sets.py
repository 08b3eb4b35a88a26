"""The ProtoQA study with three answers in every reply: does it pay to credit what the other replies miss?"""

import dataclasses

import jax

from vpo_jax import kernels
from vpo_jax.methods.base import method
from vpo_jax.methods.grpo import multi_axis, normalize
from vpo_jax.types import Json, Rewards
from vpo_jax.zoo.studies.protoqa import PROTOQA
from vpo_jax.zoo.studies.study import Call, Start

_THREE: Json = {"candidates": 3, "max_new_tokens": 18}


@method(candidates=3)
def _vpo_pool_sets(key: jax.Array, rewards: Rewards, *, k: int = 3) -> jax.Array:
    """`vpo_pool`, where a reply scores as its best answer under each w. With k = 1 it is `vpo`."""
    weights = kernels.dirichlet_weights(key, 100, rewards.dim_mask.shape[1], dim_mask=rewards.dim_mask)
    best = kernels.set_reward(rewards.values[:, None], weights[:, :, None, None])  # [B, weights, G]
    return normalize(kernels.max_at_k_rewards(best, k, mask=rewards.mask[:, None]).mean(1), rewards, ddof=0)


@method(candidates=3)
def _multi_axis_sets(key: jax.Array, rewards: Rewards, *, k: int = 3) -> jax.Array:
    """`multi_axis`, where a reply scores as its best answer on each objective."""
    return multi_axis(key, rewards._replace(values=rewards.values.max(2, keepdims=True)), k=k)


def _start(call: Call) -> Start:
    return dataclasses.replace(PROTOQA.start(call), bases={"base": _THREE})


PROTOQA_SETS = dataclasses.replace(
    PROTOQA,
    title="Three answers in every reply, on ProtoQA",
    description=(
        *PROTOQA.description[:2],
        "Every policy writes three answers in a reply, and so does the warm start (base), which is the same under "
        "every seed: {model}, after {warm_start_steps} steps of sft on the answers of random people. Each method then "
        "takes {steps} steps of 4 questions × 5 replies, without KL. vpo and multi_rlvr reward a reply alone. "
        "vpo_pool_sets and multi_axis_sets credit it for the best of three replies, which is nine answers.",
        PROTOQA.description[-1],
    ),
    steps=50,
    training={**PROTOQA.training, **_THREE, "group_size": 5},
    arms={
        "multi_rlvr": {"method": "multi_rlvr"},
        "multi_axis_sets": {"method": _multi_axis_sets},
        "vpo": {"method": "vpo"},
        "vpo_pool_sets": {"method": _vpo_pool_sets},
    },
    start=_start,
    temperatures=(0.6, 0.8, 1.0),
)
