import dataclasses
import json
import re

import jax
import pytest

from tests.support import SMALL, plan_of
from vpo_jax import TrainConfig
from vpo_jax.hardware.dry_run import dry_run, programs
from vpo_jax.model import backends
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.sharding import bytes_per_device

SHAPES = {"task": "maze", "prompts_per_step": 4, "max_prompt_tokens": 200, "max_new_tokens": 32, "dtype": "bfloat16"}


@pytest.mark.parametrize(("platform", "attention"), [("tpu", "xla"), ("cuda", "xla"), ("tpu", "splash")])
def test_the_sampler_and_the_update_lower_for_accelerators(monkeypatch, platform, attention):
    monkeypatch.setattr(ModelSpec, "on_cpu", False)
    jax.clear_caches()
    plan = plan_of(**SHAPES, mesh="fsdp=2,tp=2", attention=attention)
    text = {}
    for name, program in programs(plan, SMALL, 200).items():
        leaves, tree = jax.tree.flatten(program.arguments)

        def flat(*leaves, program=program, tree=tree):
            return jax.tree.leaves(program.function(*tree.unflatten(leaves), **program.options))

        exported = jax.export.export(jax.jit(flat), platforms=[platform])(*leaves)
        assert exported.platforms == (platform,) and exported.nr_devices == 4
        text[name] = exported.mlir_module()
    jax.clear_caches()
    for name in ("prefill", "decode", "gradient"):
        assert ("tpu_custom_call" in text[name]) == (attention == "splash")


def test_a_dry_run_needs_only_the_config_and_sees_the_state_split(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "num_attention_heads": 32, **sizes}))
    table = dry_run(TrainConfig(**SHAPES, model=str(tmp_path), mesh="fsdp=2,tp=2", kl_coef=0.0, out=tmp_path / "run"))
    weights = 16 * (3 * 2048 * 8192 + 4 * 2048 * 4096) * 4 / 2**30
    needed = float(re.search(r"optimizer +([\d.]+) GiB", table)[1])
    assert weights <= needed < 1.3 * weights  # weights, gradient and two moments, over four devices
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(("head_dim", "padded"), [(64, 128), (96, 128), (128, 128), (160, 256)])
def test_a_tpus_cache_is_counted_with_its_heads_padded_to_128(monkeypatch, head_dim, padded):
    plan, memory = plan_of(**SHAPES | {"prompts_per_step": 512}, mesh="fsdp=1", cache_tokens="auto"), 2**26
    monkeypatch.setattr(backends, "fused", lambda *_: None)

    def counted(platform, head_dim):
        monkeypatch.setattr(ModelSpec, "platform", platform)
        own = programs(plan, dataclasses.replace(SMALL, head_dim=head_dim), 200, memory)
        held = sum(x.size // head_dim for x in jax.tree.leaves(own["decode"].arguments[1:3]))
        return held, bytes_per_device(own["prefill"].beside[-1])

    held, size = counted("tpu", head_dim)
    assert memory / 2 < size == held * padded * 2 < memory
    held, size = counted("gpu", head_dim)
    assert memory / 2 < size == held * head_dim * 2 < memory
