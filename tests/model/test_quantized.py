"""Quantized weights against bitsandbytes and transformers, and adapters against peft."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpo_jax
from tests.model import checkpoints
from tests.model.checkpoints import torch
from tests.support import assert_trees_close, metrics_of, small_policy
from vpo_jax.cli.main import main
from vpo_jax.model import quantized
from vpo_jax.model.adapters import add_adapters, as_base
from vpo_jax.model.policy import Policy, is_adapter, trainable

peft = pytest.importorskip("peft")
IDS = np.random.default_rng(0).integers(32, size=(2, 24))
WEIGHT = np.random.default_rng(0).standard_t(4, size=(48, 192)).astype(np.float32) * (np.arange(48) > 0)[:, None]


def assert_same_logits(policy, model):
    np.testing.assert_allclose(policy.logits(IDS), checkpoints.logits(model, IDS).detach(), rtol=0, atol=3e-4)


def with_random_adapters(policy):
    adapted, rng = add_adapters(policy, 2, 6.0, 0), np.random.default_rng(0)
    drawn = {name: x + np.float32(0.1 * rng.normal(size=x.shape)) for name, x in trainable(adapted).items()}
    return dataclasses.replace(adapted, params=adapted.params | drawn)


def test_nf4_is_that_of_bitsandbytes():
    theirs = pytest.importorskip("bitsandbytes").functional
    expected = theirs.dequantize_4bit(
        *theirs.quantize_4bit(torch.tensor(WEIGHT).float(), blocksize=64, quant_type="nf4")
    )
    stored = quantized.quantize(WEIGHT, "nf4")
    np.testing.assert_allclose(quantized.dequantize(stored, "float32"), expected, rtol=1e-6)
    assert sum(x.nbytes for x in stored) == WEIGHT.size * 4.5 / 8


def test_int8_is_within_half_a_level_of_each_blocks_range():
    error = np.abs(quantized.dequantize(quantized.quantize(WEIGHT, "int8"), "float32") - WEIGHT).reshape(-1, 64)
    assert (error <= 1.001 * np.abs(WEIGHT).reshape(-1, 64).max(1, keepdims=True) / 254).all() and error.any()


def test_adapters_get_the_gradient_that_they_have_on_the_rounded_weights_which_are_not_kept_for_it():
    base = as_base(small_policy(remat="none"), "nf4", "float32")
    ours, plain = (with_random_adapters(x) for x in (base, as_base(base, None, "float32")))

    def loss_of(policy):
        return lambda adapters: jnp.sin(
            Policy(policy.spec, policy.params | adapters).logits(jnp.asarray(IDS) + 0)
        ).sum()

    assert_trees_close(*(jax.jit(jax.grad(loss_of(x)))(trainable(x)) for x in (ours, plain)))
    whole = plain.params["layers.mlp.up_proj.weight"]
    saved = [
        jax.tree.leaves(jax.eval_shape(lambda a, x=x: jax.vjp(loss_of(x), a)[1], trainable(x))) for x in (ours, plain)
    ]
    assert [any((y.shape, y.dtype) == (whole.shape, whole.dtype) for y in x) for x in saved] == [False, True]


@pytest.mark.parametrize(
    ("kind", "quantize", "mesh"), [("phi3", "int8", "fsdp=1"), ("qwen3_5_moe_text", "nf4", "fsdp=2,tp=2")]
)
def test_peft_and_transformers_give_our_logits_and_the_adapter_loads_again(kind, quantize, mesh, tmp_path):
    checkpoints.make(tmp_path / "base", kind, **{"hidden_size": 128} if "moe" in kind else {})
    base, whole = (vpo_jax.load_policy(tmp_path / "base", mesh=mesh, quantize=x) for x in (quantize, None))
    jax.tree.map(np.testing.assert_array_equal, base, as_base(whole, quantize, "float32"))
    assert sum(x.nbytes for x in base.params.values()) < 0.6 * sum(x.nbytes for x in whole.params.values())

    vpo_jax.export(adapted := with_random_adapters(base), tmp_path / "adapter", adapter=True)
    vpo_jax.export(base, tmp_path / "rounded")
    assert_same_logits(
        adapted, peft.PeftModel.from_pretrained(checkpoints.load(tmp_path / "rounded"), tmp_path / "adapter")
    )
    again = vpo_jax.load_policy(tmp_path / "adapter", mesh=mesh, quantize=quantize)
    vpo_jax.export(again, tmp_path / "merged")
    assert_same_logits(adapted, checkpoints.load(tmp_path / "merged"))


def test_in_bfloat16_a_small_adapter_survives_loading_and_peft_finds_a_wrapped_models_layers(tmp_path):
    model = checkpoints.make(tmp_path / "base", "gemma3")
    adapted = with_random_adapters(vpo_jax.load_policy(tmp_path / "base", mesh="fsdp=1"))
    vpo_jax.export(adapted, tmp_path / "adapter", adapter=True)
    assert_same_logits(adapted, peft.PeftModel.from_pretrained(model, tmp_path / "adapter"))

    small = {name: 0.02 * x for name, x in trainable(adapted).items()}
    vpo_jax.export(
        adapted := dataclasses.replace(adapted, params=adapted.params | small), tmp_path / "small", adapter=True
    )
    name = "layers.mlp.up_proj.weight"
    loaded = (vpo_jax.load_policy(tmp_path / x, "bfloat16", mesh="fsdp=1") for x in ("small", "base"))
    found = np.subtract(*(as_base(x, None, "float32").params[name] for x in loaded))
    assert_trees_close(found, as_base(adapted, None, "float32").params[name] - adapted.params[name], 0.02)


def saved_by_peft(folder, **settings):
    model = checkpoints.make(folder / "base", "llama")
    model.name_or_path = str(folder / "base")
    config = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    (adapted := peft.get_peft_model(model, peft.LoraConfig(**config | settings))).save_pretrained(folder / "adapter")
    return adapted.eval()


def test_an_adapter_of_peft_loads_with_its_own_ranks_scales_and_template(tmp_path):
    patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 1}}
    theirs = saved_by_peft(tmp_path, use_rslora=True, **patterns)
    assert_same_logits(policy := vpo_jax.load_policy(tmp_path / "adapter", mesh="fsdp=1"), theirs)
    policy.tokenizer.chat_template = "{{ messages[0].content }}"
    policy.tokenizer.save_pretrained(tmp_path / "adapter")
    assert vpo_jax.load_policy(tmp_path / "adapter").tokenizer.chat_template == "{{ messages[0].content }}"
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(vpo_jax.UserError, match=r"base is missing\. Set base_model_name_or_path"):
        vpo_jax.load_policy(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight, which is no factor"),
        ({"target_modules": ["embed_tokens"]}, "no factor"),
    ],
)
def test_an_adapter_that_is_more_than_lora_on_projections_is_refused(tmp_path, settings, message):
    saved_by_peft(tmp_path, **settings)
    with pytest.raises(vpo_jax.UserError, match=f"{message}.* Merge it"):
        vpo_jax.load_policy(tmp_path / "adapter")


@pytest.mark.slow
def test_a_quantized_run_resumes_is_evaluated_as_trained_and_starts_another(run, config, tmp_path):
    own = {"quantize": "nf4", "lora_rank": 2, "learning_rate": 1e-2, "model": run("full", steps=1)}
    whole = run("whole", **own)
    out = run(steps=1, **own)
    assert metrics_of(run(model=own["model"])) == metrics_of(whole)
    assert all(line["grad_norm"] and line["logprob_gap"] < 1e-5 for line in metrics_of(out))
    vpo_jax.evaluate(vpo_jax.EvalConfig(run=out, prompts=4, pool=8, workers=1, mesh="fsdp=1"))
    assert json.loads((out / "eval/results.json").read_text())["quantize"] == "nf4"

    first = vpo_jax.load_policy(out, mesh="fsdp=1")
    with vpo_jax.Trainer(config("next", **own | {"model": out, "lora_rank": 1})) as trainer:
        np.testing.assert_allclose(trainer.policy.logits(IDS), first.logits(IDS), atol=1e-5)
        assert trainer.step()["kl"] < 1e-9 and not any(map(is_adapter, first.params))
        expected = np.asarray(trainer.policy.logits(IDS))
    assert main(["export", f"--run={tmp_path / 'next'}", "--adapter", f"--out={tmp_path / 'adapter'}"]) == 0
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(checkpoints.logits(theirs, IDS).detach(), expected, atol=3e-4)
    assert_same_logits(vpo_jax.load_policy((tmp_path / "adapter").rename(tmp_path / "moved"), mesh="fsdp=1"), theirs)
    with pytest.raises(vpo_jax.UserError, match="has no adapters"):
        vpo_jax.export(own["model"], tmp_path / "none", adapter=True)
    with pytest.raises(vpo_jax.UserError, match="Pass --lora_rank=16 too"):
        run("refused", quantize="int8")
