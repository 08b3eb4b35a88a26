"""Every family against transformers.

The costly checks run on two models that have every kind of block between them, and with VPO_TEST_FAMILIES=all on all.
"""

import dataclasses
import functools
import json
import os
import types

import jax
import numpy as np
import pytest
import safetensors.numpy

import vpo_jax
from tests.model import checkpoints
from tests.model.checkpoints import FULL, LINEAR, SLIDING, TEXT_MODELS, WRAPPED
from tests.model.test_hugging_face import edit_config
from tests.sampling.test_engine import PROMPTS as SHORT_PROMPTS, SEEDS, chat, sample, tokens_of, with_prompts
from tests.support import SMALL, assert_trees_close, metrics_of, plan_of, repeated
from vpo_jax.errors import UserError
from vpo_jax.hardware.dry_run import programs
from vpo_jax.model import families
from vpo_jax.model.architecture import Block, read_architecture
from vpo_jax.model.logprobs import Softmax, continuation_routes
from vpo_jax.model.policy import decoder_of
from vpo_jax.sampling import engine, layout
from vpo_jax.sampling.padding import pad_prompts

ALL = [*TEXT_MODELS, *WRAPPED]
EVERYTHING = os.environ.get("VPO_TEST_FAMILIES") == "all"
every_block = pytest.mark.parametrize("kind", ALL if EVERYTHING else ["qwen3_5_moe", "gemma3_text"])
with_states = pytest.mark.parametrize("kind", ALL if EVERYTHING else ["qwen3_5_moe"])

RNG = np.random.default_rng(0)
IDS = RNG.integers(90, size=(2, 150))
# Continuations begin within chunks and at their edges. Some, and some prompts, are shorter than the convolution.
PROMPTS = [RNG.integers(44, size=length) for length in (90, 1, 3, 65)]
LENGTHS = np.array([[70, 2, 70], [1, 0, 40], [64, 63, 5], [0, 1, 30]], np.int32)
TOKENS = RNG.integers(44, size=(4, 3, 70)).astype(np.int32)
VALID = np.arange(70) < LENGTHS[..., None]
SIGNS = RNG.normal(size=TOKENS.shape).astype(np.float32)
SOFTMAX = Softmax(1.3, 44)  # as in the sampler's tests


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        theirs = checkpoints.make(folder, kind)
        return types.SimpleNamespace(folder=folder, theirs=theirs, ours=vpo_jax.load_policy(folder, mesh="fsdp=1"))

    return make


def assert_same_logits(policy, model):
    np.testing.assert_allclose(policy.logits(IDS), checkpoints.logits(model, IDS).detach(), rtol=0, atol=2e-4)


def assert_sampled_from(model, pairs):
    sequences, where = repeated([(context, reply.token_ids) for context, reply in pairs])
    expected = checkpoints.logprobs(model, sequences, *SOFTMAX).detach().numpy()[where]
    np.testing.assert_allclose(np.concatenate([reply.logprobs for _, reply in pairs]), expected, rtol=0, atol=1e-4)


def test_every_row_of_the_table_has_a_checkpoint_here():
    assert set(TEXT_MODELS) == set(families.FAMILIES) and set(WRAPPED) == set(families.WRAPPERS)


@pytest.mark.parametrize("kind", ALL)
def test_logits_equal_transformers_also_after_an_export(made, kind, tmp_path):
    model = made(kind)
    assert_same_logits(model.ours, model.theirs)
    vpo_jax.export(model.ours, tmp_path / "out")
    assert_same_logits(model.ours, checkpoints.load(tmp_path / "out"))
    assert read_architecture(tmp_path / "out") == model.ours.spec.architecture


@every_block
@pytest.mark.parametrize(("mesh", "kept"), [("fsdp=2,tp=2", None), ("fsdp=1", 352)])
def test_a_shared_prompt_gives_transformers_values_and_gradients_on_repeated_ones(made, kind, mesh, kept, tmp_path):
    def total(policy):
        padded, sizes = pad_prompts(PROMPTS, 4), {"packed": 144, "kept": kept}
        chosen = continuation_routes(decoder_of(policy), padded, TOKENS, LENGTHS, **sizes, softmax=SOFTMAX)[0]
        return (SIGNS * chosen).sum(), chosen

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(vpo_jax.load_policy(made(kind).folder, mesh=mesh))
    vpo_jax.export(made(kind).ours, tmp_path / "weights")
    vpo_jax.export(gradient, tmp_path / "gradient")  # It is transformers that pairs it with its own weights.
    theirs = checkpoints.load(tmp_path / "weights")
    sequences, where = repeated([(PROMPTS[b], TOKENS[b, g, : LENGTHS[b, g]]) for b, g in np.ndindex(LENGTHS.shape)])
    expected = checkpoints.logprobs(theirs, sequences, *SOFTMAX)[where]
    (expected * checkpoints.torch.tensor(SIGNS[VALID])).sum().backward()
    np.testing.assert_allclose(np.asarray(values)[VALID], expected.detach(), rtol=0, atol=1e-4)
    ours = dict(checkpoints.load(tmp_path / "gradient").named_parameters())
    for name, weight in theirs.named_parameters():
        assert_trees_close({name: ours[name].detach().numpy()}, {name: weight.grad.numpy()}, 2e-4)


@every_block
def test_cached_equals_uncached_while_rows_come_and_go_and_a_mesh_samples_the_same(made, kind, monkeypatch):
    monkeypatch.setattr(layout, "_CPU_PAGE", 12)
    monkeypatch.setattr(engine, "prompt_bucket", lambda _: 96)  # All go in one batch, which cannot hold them at once.
    settings = {"prompts": [*PROMPTS, *SHORT_PROMPTS], "seeds": SEEDS.reshape(8, 4, 2), "few_shapes": True}
    groups = sample(made(kind).ours, **settings, cache_tokens=700)
    assert_sampled_from(made(kind).theirs, with_prompts(groups, settings["prompts"]))
    assert max(len(reply) for group in tokens_of(groups) for reply in group) > checkpoints.WINDOW
    monkeypatch.setattr(layout.weights, "_SMALL_MODEL", 0)  # One array for each layer, as large models have.
    on_mesh = sample(vpo_jax.load_policy(made(kind).folder, mesh="fsdp=2,tp=2"), **settings, cache_tokens=700)
    assert tokens_of(on_mesh) == tokens_of(groups)


@every_block
def test_a_growing_chat_keeps_its_cache(made, kind):
    assert_sampled_from(made(kind).theirs, chat(made(kind).ours, few_shapes=True))


def test_states_follow_their_replies_when_the_batch_shrinks_and_when_a_reply_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_CPU_PAGE", 12)
    theirs = checkpoints.make(tmp_path, "qwen3_5_text", layer_types=[LINEAR], num_hidden_layers=1)
    policy, settings = vpo_jax.load_policy(tmp_path, mesh="fsdp=1"), {"prompts": PROMPTS[2:3], "seeds": SEEDS[:1]}
    groups = sample(policy, **settings)
    assert_sampled_from(theirs, with_prompts(groups, settings["prompts"]))
    assert tokens_of(sample(policy, **settings, cache_tokens=1)) == tokens_of(groups)


@pytest.mark.slow
@with_states
@pytest.mark.parametrize("lora_rank", [0, 2][not EVERYTHING :])
def test_two_steps_train_and_transformers_loads_the_export(made, kind, lora_rank, tmp_path):
    (tmp_path / "luck.py").write_text(
        "import zlib, vpo_jax\n\n@vpo_jax.task(dimensions=['luck'])\n"
        "def luck(record, answer):\n    return [zlib.crc32(answer.encode()) / 2**32]\n"
    )
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"prompt": "UP " * (30 + i)}) + "\n" for i in range(4)))
    sizes = {"steps": 2, "prompts_per_step": 2, "group_size": 3, "max_new_tokens": 8, "learning_rate": 0.01}
    files = {"task": f"{tmp_path}/luck.py:luck", "data": tmp_path / "data.jsonl", "out": tmp_path / "run"}
    machine = {"mesh": "fsdp=1", "workers": 1, "lora_rank": lora_rank}
    vpo_jax.train(vpo_jax.TrainConfig(model=made(kind).folder, method="grpo", **sizes, **files, **machine))
    steps = metrics_of(tmp_path / "run")
    assert len(steps) == 2 and all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4 for step in steps)
    vpo_jax.export(tmp_path / "run", tmp_path / "out", mesh="fsdp=1")
    trained = vpo_jax.load_policy(tmp_path / "run", mesh="fsdp=1")
    assert_same_logits(trained, checkpoints.load(tmp_path / "out"))
    assert np.abs(trained.logits(IDS) - made(kind).ours.logits(IDS)).max() > 0.01


@with_states
@pytest.mark.parametrize("platform", ["tpu", "cuda"][: 1 + EVERYTHING])
def test_the_dry_runs_programs_lower_for_an_accelerator(made, kind, platform, monkeypatch):
    shape = made(kind).ours.spec.architecture
    monkeypatch.setattr(layout.ModelSpec, "on_cpu", False)
    sizes = {"prompts_per_step": 2, "max_prompt_tokens": 100, "max_new_tokens": 32, "kl_coef": 0.0}
    plan = plan_of(**sizes, dtype="bfloat16", mesh="fsdp=2,tp=2", attention="splash" if platform == "tpu" else "xla")
    for program in programs(plan, shape, 100).values():
        lowered = program.function.trace(*program.arguments, **program.options).lower(lowering_platforms=(platform,))
        assert "mhlo.num_partitions = 4" in lowered.as_text()


def test_bfloat16_stays_near_float32(made):
    expected = made("qwen3_5_text").ours.logits(IDS)
    rough = vpo_jax.load_policy(made("qwen3_5_text").folder, "bfloat16", mesh="fsdp=1").logits(IDS)
    assert 0 < np.abs(rough - expected).mean() < 0.1 * expected.std()


def test_experts_load_from_joint_tensors_as_from_their_own(made, tmp_path):
    checkpoints.make(tmp_path, "qwen3_5_moe", saving={"save_original_format": False})
    joint, apart = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path, made("qwen3_5_moe").folder)
    )
    assert any(name.endswith("experts.gate_up_proj") for name in joint) and any(".experts.5." in x for x in apart)
    assert_trees_close(vpo_jax.load_policy(tmp_path, mesh="fsdp=2,tp=2").params, made("qwen3_5_moe").ours.params, 0)


def test_the_tensor_names_of_published_gemmas_load_and_a_head_that_is_tied_away_is_refused(made, tmp_path):
    def load(head_scale):
        text["lm_head.weight"] = head_scale * text["model.embed_tokens.weight"]
        tensors = {f"language_model.{name}": x for name, x in text.items()}
        safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
        return vpo_jax.load_policy(tmp_path, mesh="fsdp=1")

    checkpoints.make(tmp_path, "gemma3")
    vpo_jax.export(made("gemma3").ours, tmp_path / "text")
    text = safetensors.numpy.load_file(tmp_path / "text/model.safetensors")
    assert_trees_close(load(1).params, made("gemma3").ours.params, 0)
    with pytest.raises(vpo_jax.UserError, match="set tie_word_embeddings to false"):
        load(2)


@pytest.mark.parametrize(
    ("pattern", "layers", "expected"),
    [
        ("a", 28, [(1, [28])]),
        ("aaab", 32, [(8, [24, 8])]),
        ("aaaaab", 34, [(5, [25, 5]), (1, [4])]),
        ("aaaaab", 62, [(10, [50, 10]), (1, [2])]),
        ("abba", 4, [(1, [1, 2, 1])]),
    ],
)
def test_layers_are_stacked_as_stored_checkpoints_expect(pattern, layers, expected):
    shape = dataclasses.replace(SMALL, layers=layers, pattern=tuple(Block(window=ord(x)) for x in pattern))
    assert [(x.repeats, [len(stack.layers) for stack in x.stacks]) for x in shape.stages] == expected
    assert list(shape.stacks) == ["layers", "layers_1", "layers_2"][: len(shape.stacks)]
    placed = sorted((layer, stack.block) for stack in shape.stacks.values() for layer in stack.layers)
    assert placed == list(enumerate(shape.blocks))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gemma2"}, "model type 'gemma2' .* gemma3, gemma3_text, llama, .* qwen3_5_moe, .* smollm3"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "text model type 'ministral3'"),
        ({"model_type": "gemma3", "architectures": ["Gemma3ForSequenceClassification"]}, "Gemma3ForSequence"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "hidden_activation": "relu"}, "activation 'relu'"),
        ({"model_type": "olmo3", "rope_parameters": {FULL: {"rope_type": "dynamic"}}}, "RoPE type 'dynamic'"),
        ({"model_type": "qwen3_5_moe", "quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"model_type": "qwen3_5_text", "num_hidden_layers": 1, "layer_types": [SLIDING]}, "layer type 'sliding"),
        ({"model_type": "qwen3_5_text", "linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "num_experts_per_tok"),
        ({"model_type": "mistral", "partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=named):
        read_architecture(tmp_path)


def test_longrope_ends_where_its_frequencies_would_change(made):
    assert made("phi3").ours.spec.architecture.context == 256
    with pytest.raises(UserError, match="up to 256 tokens"):
        made("phi3").ours.logits(np.zeros((1, 257), int))


def test_a_window_that_covers_the_context_is_none(tmp_path):
    checkpoints.make(tmp_path, "mistral")
    edit_config(tmp_path, sliding_window=512)
    assert read_architecture(tmp_path).pattern == (Block(),)
