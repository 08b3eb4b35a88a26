import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from vpo_jax import kernels

ROOT = Path(__file__).parents[2]


def every_kernel(rewards):
    """`rewards` is one group, `[G, M, D]`."""
    key, scores = jax.random.key(0), rewards[:, 0, 0]
    own_key = jax.random.fold_in(key, scores.argmax())
    tokens, mask = rewards[..., 0], rewards[..., 1] > 0.3
    return (
        kernels.vpo_advantages(key, rewards, num_samples=4, alpha=scores[:2], dim_mask=rewards[0, 0] > 0.1),
        kernels.answer_advantages(own_key, rewards, k=2 * rewards.shape[1], num_samples=4),
        kernels.pool_advantages(own_key, rewards[:, 0], k=2, num_samples=4, sobol=True),
        kernels.turn_advantages(tokens, mask, min_count=2),
        kernels.best_at_k(scores, 2),
        kernels.pass_at_k(scores > 0.5, 2),
        kernels.merge_ties(scores, scores > 0.2),
        kernels.reward_diversity(tokens),
        kernels.policy_loss(tokens, tokens / 2, scores[:, None], mask=mask),
        kernels.kl_penalty(tokens, tokens / 2, mask=mask),
        kernels.loss_weights(mask),
        kernels.cispo_loss(tokens, tokens / 2, scores[:, None], mask=mask),
        kernels.gae(tokens, tokens / 2, mask=mask),
    )


def test_kernels_agree_under_vmap_pmap_and_shard_map():
    count = jax.local_device_count()
    rewards = np.random.default_rng(0).random((count, 4, 3, 2), np.float32)
    mesh = jax.make_mesh((count,), ("rows",), axis_types=(AxisType.Auto,))
    rows = PartitionSpec("rows")
    sharded = jax.shard_map(jax.vmap(every_kernel), mesh=mesh, in_specs=rows, out_specs=rows)
    expected = jax.jit(jax.vmap(every_kernel))(rewards)
    for mapped in (jax.pmap(every_kernel), jax.jit(sharded)):
        for result, wanted in zip(mapped(rewards), expected, strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-4, equal_nan=False)


def test_groups_sharded_on_an_explicit_mesh_axis_equal_one_device():
    count = jax.local_device_count()
    rewards = np.random.default_rng(0).random((count, 4, 3, 2), np.float32)
    mesh = jax.make_mesh((count,), ("rows",), axis_types=(AxisType.Explicit,))

    @jax.jit
    def advantages(rewards):
        key, masks = jax.random.key(0), {"mask": rewards[..., 0, 0] > 0.1, "dim_mask": rewards[:, 0, 0] > 0.1}
        pool = kernels.pool_advantages(key, rewards[:, :, 0], k=2, **masks)
        return kernels.vpo_advantages(key, rewards, **masks), pool

    with jax.set_mesh(mesh):
        sharded = advantages(jax.device_put(rewards, PartitionSpec("rows")))
    np.testing.assert_allclose(sharded, advantages(rewards), atol=1e-4, equal_nan=False)


def test_importing_the_kernels_loads_no_heavy_library():
    code = "import sys, vpo_jax.kernels; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "jax" in loaded.split()
    assert not {"flax", "transformers", "datasets", "orbax", "torch"} & set(loaded.split())


def test_the_manual_names_every_kernel_and_its_first_example_runs():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert all(f"### kernels.{name}\n" in reference for name in kernels.__all__)
    manual = (ROOT / "docs/guides/extend.md").read_text(encoding="utf-8").partition("## The kernels")[2]
    names = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0], names)
    assert names["advantages"].argmax() == 0
    assert names["advantages"].sum() == pytest.approx(0, abs=1e-5)
