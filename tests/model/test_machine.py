"""The settings that are chosen for a model on a machine."""

import dataclasses
import json
import pickle
import re
from pathlib import Path

import jax
import pytest

from tests.model.test_mesh import MACHINES, gpus
from tests.support import SMALL
from vpo_jax import EvalConfig, ServeConfig, TrainConfig
from vpo_jax.config.plan import Machine
from vpo_jax.evaluation.plan import EvalPlan
from vpo_jax.model import machine
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh, parse_mesh
from vpo_jax.store.description import describe
from vpo_jax.store.loading import ModelSource
from vpo_jax.store.resume import stored_run, with_stored_settings
from vpo_jax.training.planning import open_tasks, plan_run

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
SHAPES = {size: read_architecture(MODELS / f"qwen3-{size}") for size in ("1.7b", "4b", "8b", "30b-a3b")}
DEVICES = {
    name: Devices.of(x) for name, x in (MACHINES | {"1 H100": gpus(1), "1 T4": gpus(1, kind="Tesla T4")}).items()
}
FAST = {"dtype": "bfloat16", "attention": "auto", "cache_tokens": "auto"}


def fitted(config, shape, devices):
    if not isinstance(config, TrainConfig):
        return machine.for_sampling(config, shape, devices)
    load = machine.Load(config.lora_rank, config.max_prompt_tokens or 0, config.max_new_tokens or 0)
    return machine.for_training(config, shape, devices, load, cpu_tokens=2048)


def chosen(size, name, kind=TrainConfig, **given):
    """The values of the flags that the config has and leaves out. Those that are given must hold."""
    found = dataclasses.asdict(fitted(config := kind(**given), SHAPES[size], DEVICES[name]))
    assert found.pop("quantize") is None  # It changes the model, so it is never chosen.
    assert all(found[flag] == given[flag] for flag in given if flag in found)
    return {flag: value for flag, value in found.items() if getattr(config, flag, "no flag") is None}


def update_bytes(shape, name, **settings):
    return machine.update_bytes(Machine(**FAST, **settings), shape, DEVICES[name], machine.Load())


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
    shape, tp = SHAPES[size], parse_mesh(settings["mesh"], 0)[1]
    # The counts are of commit 20b09b8, which gathered the output table and two gradients of it, in place of chunks.
    gathered = 3 * 4 * (shape.vocab_size * shape.width / tp - 2**26)
    assert (
        compiled < (update_bytes(shape, name, **settings, micro_batch_tokens=8192) + gathered) / 2**30 < 1.25 * compiled
    )


@pytest.mark.parametrize("shape", [*SHAPES.values(), dataclasses.replace(SMALL, mlp_bias=True, output_bias=True)])
def test_the_weights_are_counted(shape):
    count = sum(x.size for x in abstract_params(ModelSpec(shape, make_mesh("fsdp=1"))).values())
    assert machine.weight_count(shape) == count


def test_given_values_win_also_where_they_equal_a_cpus_and_the_rest_adapts():
    given = {"dtype": "float32", "attention": "xla", "cache_tokens": 65536, "remat": "attention"}
    assert chosen("1.7b", "v5e-8", **given) == {"mesh": "fsdp=1,tp=8", "micro_batch_tokens": 8192}
    assert chosen("1.7b", "v5e-8", mesh="fsdp=8", remat="attention") == FAST | {"micro_batch_tokens": 4096}
    assert chosen("1.7b", "1 H100", max_prompt_tokens=16384)["remat"] == "layer"
    copied = pickle.loads(pickle.dumps(dataclasses.replace(TrainConfig(), seed=1)))
    assert vars(fitted(copied, SHAPES["1.7b"], DEVICES["1 H100"])).items() >= FAST.items()


def test_a_model_that_cannot_fit_is_warned_of_and_lora_fits_it(caplog):
    assert chosen("8b", "1 H100", lora_rank=16)["micro_batch_tokens"] == 8192 and not caplog.messages
    assert chosen("8b", "1 H100")["remat"] == "layer" and "--lora_rank=16" in caplog.text


def test_an_old_card_stores_bfloat16_too_and_a_cpu_keeps_everything():
    old, cpu = Devices.of(gpus(8, kind="Tesla V100", capability="7.0")), Devices.of(jax.devices("cpu"))
    assert fitted(TrainConfig(), SHAPES["1.7b"], old).dtype == "bfloat16"
    plain = {"dtype": "float32", "mesh": "", "cache_tokens": 65536, "remat": "attention"}
    assert fitted(TrainConfig(), SHAPES["1.7b"], cpu) == Machine(**plain, attention="xla", micro_batch_tokens=2048)
    assert vars(fitted(EvalConfig(), SHAPES["1.7b"], cpu)).items() >= plain.items()


def test_plans_take_and_print_the_choice_but_a_stored_run_and_a_tiny_policy_keep_theirs(
    tmp_path, monkeypatch, capsys, maze_run
):
    def on(name, **settings):
        devices = DEVICES[name]._replace(count_per_slice=jax.device_count())
        monkeypatch.setattr(Devices, "of", lambda _: devices)
        config = TrainConfig(**{"task": "maze", "model": MODELS / "qwen3-1.7b", "out": tmp_path} | settings)
        config = with_stored_settings(config, stored) if (stored := stored_run(config)) else config
        return plan_run(config, open_tasks(config), ModelSource.find(config.model).architecture).plan

    def machine_of(plan):
        return plan.machine.dtype, plan.machine.attention, plan.parts[""].sampling.cache_tokens, plan.machine.remat

    assert machine_of(on("v5e-8")) == ("bfloat16", "auto", "auto", "layer")
    assert re.search(
        r"v5 lite: --dtype=bfloat16 --mesh=\S+ --cache_tokens=auto --attention=auto", capsys.readouterr().err
    )
    test = EvalPlan.open(EvalConfig(task="maze", model=MODELS / "qwen3-1.7b"), inside_run=None)
    assert (test.model.machine.dtype, test.sampling.cache_tokens) == ("bfloat16", "auto")
    for tiny in ("tiny", maze_run["model"]):
        assert machine_of(on("v5e-8", model=tiny)) == ("float32", "xla", 65536, "attention")

    first = on("v5e-8", dtype="float32", attention="xla", cache_tokens=99, remat="none")
    (tmp_path / "config.json").write_text(json.dumps(describe(first.settings(), prompting={}, checksums={}, code={})))
    assert on("v5e-8").machine.dtype == "bfloat16"  # It has not taken a step.
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    assert on("v5e-8").settings() == first.settings()
    assert machine_of(on("v5e-8", remat="layer")) == ("float32", "xla", 99, "layer")
    assert machine_of(on("8 H100")) == ("float32", "auto", "auto", "attention")


def test_on_a_tpu_narrow_heads_activations_take_as_much_as_heads_of_128():
    def per_token(name, head_dim):
        shape = dataclasses.replace(SHAPES["1.7b"], head_dim=head_dim)
        less, more = (update_bytes(shape, name, mesh="fsdp=8", remat="attention", micro_batch_tokens=x) for x in (1, 2))
        return more - less

    assert per_token("v5e-8", 64) == per_token("v5e-8", 128) == per_token("8 H100", 128) > per_token("8 H100", 64)
