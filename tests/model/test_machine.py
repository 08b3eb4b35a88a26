"""The settings that are chosen for a model on a machine."""

import dataclasses
import json
import pickle
from pathlib import Path

import jax
import pytest

from tests.model.test_mesh import MACHINES, gpus
from tests.support import SMALL
from vpo_jax import EvalConfig, ServeConfig, TrainConfig
from vpo_jax.evaluation import plan as testbed
from vpo_jax.model import machine
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh, parse_mesh
from vpo_jax.store.description import describe, stored_run
from vpo_jax.training.planning import open_plan

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
SHAPES = {size: read_architecture(MODELS / f"qwen3-{size}") for size in ("1.7b", "8b")}
DEVICES = {name: Devices.of(x) for name, x in (MACHINES | {"1 H100": gpus(1)}).items()}
FAST = {"dtype": "bfloat16", "attention": "auto", "cache_tokens": "auto"}


def chosen(size, name, config=TrainConfig, **given):
    return machine.choose(vars(config(**given)), SHAPES[size], DEVICES[name])


@pytest.mark.parametrize(
    ("size", "name", "mesh", "remat"),
    [
        ("1.7b", "1 H100", "fsdp=1,tp=1", "attention"),
        ("1.7b", "8 H100", "fsdp=8,tp=1", "attention"),
        ("1.7b", "v5e-8", "fsdp=8,tp=1", "layer"),
        ("8b", "2 nodes of H100", "fsdp=16,tp=1", "attention"),
        ("8b", "v5e-64", "fsdp=16,tp=4", "layer"),
    ],
)
def test_the_defaults_fit_the_machine(size, name, mesh, remat, caplog):
    assert chosen(size, name) == FAST | {"mesh": mesh, "remat": remat, "micro_batch_tokens": 8192}
    for config in (EvalConfig, ServeConfig):
        assert chosen(size, name, config) == {"dtype": "bfloat16", "cache_tokens": "auto", "mesh": mesh}
    assert not caplog.messages


@pytest.mark.parametrize(
    ("size", "name", "settings", "compiled"),
    [
        ("1.7b", "v5e-8", {"mesh": "fsdp=8", "remat": "attention"}, 17.9),
        ("8b", "v5e-64", {"mesh": "fsdp=8,tp=8", "remat": "layer"}, 6.56),
    ],
)
def test_the_estimate_is_a_little_over_what_the_tpu_compiler_counted(size, name, settings, compiled):
    values = vars(TrainConfig(**settings, dtype="bfloat16", micro_batch_tokens=8192))
    shape, tp = SHAPES[size], parse_mesh(settings["mesh"], 0)[1]
    # The counts are of commit 20b09b8, which gathered the output table and two gradients of it, in place of chunks.
    gathered = 3 * 4 * (shape.vocab_size * shape.width / tp - 2**26)
    assert compiled < (machine.update_bytes(values, shape, DEVICES[name]) + gathered) / 2**30 < 1.25 * compiled


@pytest.mark.parametrize("shape", [*SHAPES.values(), dataclasses.replace(SMALL, mlp_bias=True, output_bias=True)])
def test_the_weights_are_counted(shape):
    count = sum(x.size for x in abstract_params(ModelSpec(shape, make_mesh("fsdp=1"))).values())
    assert machine.weight_count(shape) == count


def test_given_values_win_also_where_they_equal_the_default_and_the_rest_adapts():
    given = {"dtype": "float32", "attention": "xla", "cache_tokens": 65536, "remat": "attention"}
    assert TrainConfig(**given) == TrainConfig()
    assert chosen("1.7b", "v5e-8", **given) == {"mesh": "fsdp=1,tp=8", "micro_batch_tokens": 8192}
    assert chosen("1.7b", "v5e-8", mesh="fsdp=8", remat="attention") == FAST | {"micro_batch_tokens": 4096}
    assert chosen("1.7b", "1 H100", max_prompt_tokens=16384)["remat"] == "layer"
    copied = pickle.loads(pickle.dumps(dataclasses.replace(TrainConfig(), seed=1)))
    assert machine.choose(vars(copied), SHAPES["1.7b"], DEVICES["1 H100"]).items() >= FAST.items()


def test_a_model_that_cannot_fit_is_warned_of_and_lora_fits_it(caplog):
    assert chosen("8b", "1 H100", lora_rank=16)["micro_batch_tokens"] == 8192 and not caplog.messages
    assert chosen("8b", "1 H100")["remat"] == "layer" and "--lora_rank=16" in caplog.text


def test_a_card_without_bfloat16_keeps_float32_and_a_cpu_keeps_everything():
    old, values = Devices.of(gpus(8, kind="Tesla V100", capability="7.0")), vars(TrainConfig())
    assert machine.choose(values, SHAPES["1.7b"], old)["dtype"] == "float32"
    assert machine.choose(values, SHAPES["1.7b"], Devices.of(jax.devices("cpu"))) == {}


def test_plans_take_and_print_the_choice_but_a_stored_run_and_a_tiny_policy_keep_theirs(
    tmp_path, monkeypatch, capsys, maze_run
):
    def on(name, **settings):
        devices = DEVICES[name]._replace(count_per_slice=jax.device_count())
        monkeypatch.setattr(Devices, "of", lambda _: devices)
        config = TrainConfig(**{"task": "maze", "model": MODELS / "qwen3-1.7b", "out": tmp_path} | settings)
        return open_plan(config, stored_run(config))

    def machine_of(plan):
        return plan.model.dtype, plan.model.attention, plan.step.sampling.cache_tokens, plan.model.remat

    assert machine_of(on("v5e-8")) == ("bfloat16", "auto", "auto", "layer")
    assert "TPU v5 lite: --dtype=bfloat16 --attention=auto --cache_tokens=auto --mesh=" in capsys.readouterr().err
    test = testbed.EvalPlan.open(EvalConfig(task="maze", model=MODELS / "qwen3-1.7b"), inside_run=None)
    assert (test.model.dtype, test.sampling.cache_tokens) == ("bfloat16", "auto")
    for tiny in ("tiny", maze_run["model"]):
        assert machine_of(on("v5e-8", model=tiny)) == ("float32", "xla", 65536, "attention")

    first = on("v5e-8", dtype="float32", attention="xla", cache_tokens=99, remat="none")
    (tmp_path / "config.json").write_text(json.dumps(describe(first.settings, (), first.evaluation.tests)))
    assert on("v5e-8").model.dtype == "bfloat16"  # It has not taken a step.
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    assert on("v5e-8").settings == first.settings
    assert machine_of(on("v5e-8", remat="layer")) == ("float32", "xla", 99, "layer")
    assert machine_of(on("8 H100")) == ("float32", "auto", "auto", "attention")


def test_on_a_tpu_narrow_heads_activations_take_as_much_as_heads_of_128():
    def per_token(name, head_dim):
        shape = dataclasses.replace(SHAPES["1.7b"], head_dim=head_dim)
        values = vars(TrainConfig(mesh="fsdp=8", dtype="bfloat16", remat="attention"))
        less, more = (machine.update_bytes(values | {"micro_batch_tokens": x}, shape, DEVICES[name]) for x in (1, 2))
        return more - less

    assert per_token("v5e-8", 64) == per_token("v5e-8", 128) == per_token("8 H100", 128) > per_token("8 H100", 64)
