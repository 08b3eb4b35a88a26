"""Sampling ahead. Real kills and two hosts are in tests/store/test_durability.py."""

import signal
import time

import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import metrics_of, nearly, plain_logprobs, plan_of, repeated
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.progress import load_state

DEVICES = pytest.mark.parametrize("sampler_devices", [0, 1], ids=["taking turns", "split"])


def assert_same_run(out, whole):
    assert metrics_of(out) == metrics_of(whole)
    jax.tree.map(np.testing.assert_array_equal, vpo_jax.load_policy(out), vpo_jax.load_policy(whole))


def waiting_in(run):
    with Checkpoints(str(run / "checkpoints")) as checkpoints:
        return {x.step: x.version for x in load_state(checkpoints.progress()[0].waiting).values()}


@DEVICES
def test_the_step_decides_which_weights_sample_it(config, sampler_devices):
    versions, gaps = [], []
    with vpo_jax.Trainer(config(None, staleness=2, sampler_devices=sampler_devices, learning_rate=1e-3)) as trainer:
        for sampled_by in [0, 0, 0, 1, 2]:
            versions.append(jax.tree.map(np.array, trainer.policy))
            groups = trainer.rollout()
            turns = [episode.turns[0] for episode in groups[0].episodes]
            sequences, where = repeated([(x.context, x.reply.token_ids) for x in turns], 128)
            drawn = np.concatenate([x.reply.logprobs for x in turns])
            errors = [np.abs(jax.jit(plain_logprobs)(x, sequences)[0][where] - drawn).max() for x in versions]
            assert [error < 1e-4 for error in errors] == [i == sampled_by for i in range(len(versions))]
            with pytest.raises(vpo_jax.UserError, match="a step has one rollout"):
                trainer.rollout()
            metrics = trainer.update(groups, trainer.advantages(groups))
            gaps.append((metrics["staleness"], metrics["importance_weight"] == pytest.approx(1, abs=1e-5)))
    assert gaps == [(0, True), (1, False), (2, False), (2, False), (2, False)]


@pytest.fixture(scope="module")
def whole(maze_run, tmp_path_factory):
    return vpo_jax.train(vpo_jax.TrainConfig(**maze_run, staleness=2, steps=7, out=tmp_path_factory.mktemp("whole")))


@DEVICES
def test_an_extended_and_a_stopped_run_end_bit_for_bit_as_an_unbroken_one(run, whole, sampler_devices):
    def stop(metrics):
        if metrics["step"] == 5:
            signal.raise_signal(signal.SIGTERM)

    out = run(staleness=2, sampler_devices=sampler_devices, steps=1)
    assert waiting_in(out) == {2: 0, 3: 0}
    with pytest.raises(KeyboardInterrupt, match="after step 5"):
        run(steps=7, callbacks=[stop])
    assert waiting_in(out) == {6: 3, 7: 4}
    assert_same_run(run(steps=7), whole)


def test_a_signal_during_sampling_keeps_the_rollouts_of_earlier_weights(run, whole, monkeypatch):
    problems = vpo_jax.Step.problems

    def signalled(step):
        if step.number == 6:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.1)
        return problems(step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="after step 3"):
        patch.setattr(vpo_jax.Step, "problems", signalled)
        run(staleness=2, steps=7)
    assert_same_run(run(steps=7), whole)


def test_a_failure_ahead_costs_no_step_before_it(run, monkeypatch, tmp_path):
    problems = vpo_jax.Step.problems

    def failing(step):
        if step.number == 4:
            raise vpo_jax.UserError("The judge is down.")
        return problems(step)

    with monkeypatch.context() as patch, pytest.raises(vpo_jax.UserError, match="judge is down"):
        patch.setattr(vpo_jax.Step, "problems", failing)
        run(staleness=2, steps=7, checkpoint_every=2)
    assert len(metrics_of(tmp_path / "run")) == 3 and waiting_in(tmp_path / "run") == {}
    assert [line["staleness"] for line in metrics_of(run(steps=7))] == [0, 1, 2, 0, 1, 2, 2]


@DEVICES
def test_the_next_step_is_scored_during_the_update(config, tmp_path, sampler_devices):
    hold, held = tmp_path / "hold", tmp_path / "held"

    @vpo_jax.task(dimensions=["length"], deadline=600)
    def reward(record, answer):
        while hold.exists():
            held.touch()
            time.sleep(0.01)
        return {"length": len(answer)}

    own = {"task": reward, "task_options": None, "data": [{"prompt": "up"}] * 4, "sampler_devices": sampler_devices}
    with vpo_jax.Trainer(config(tmp_path / "run", staleness=1, checkpoint_every=1, **own)) as trainer:
        trainer.step()  # Its save waits for the second rollout.
        hold.touch()
        groups, deadline = trainer.rollout(), time.monotonic() + 300
        while not held.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert trainer.tokens(groups).mask.any()  # The devices are the trainer's, while the verifier has the third.
        hold.unlink()


def test_reves_opens_its_epochs_ahead_and_resumes(run):
    own = {"method": "reves", "rebuild_every": 2, "revisions": 1, "staleness": 1, "eval_every": 3, "eval_prompts": 4}
    whole = run("whole", steps=3, eval_pool=8, **own)
    run(steps=2, eval_pool=8, **own)
    assert_same_run(out := run(steps=3, method="reves"), whole)
    assert (out / "revisions/epoch-2.jsonl").read_text() == (whole / "revisions/epoch-2.jsonl").read_text()


def test_a_sampler_on_a_mesh_of_its_own_gets_the_frozen_weights_and_each_steps_adapters(run):
    own = {"lora_rank": 2, "learning_rate": 1e-2, "steps": 3}
    assert metrics_of(run("split", sampler_devices=2, **own)) == nearly(metrics_of(run(**own)))


def test_the_correction_comes_with_staleness_unless_it_is_turned_off():
    settings = {}, {"staleness": 1}, {"staleness": 1, "importance_cap": 0.0}, {"staleness": 1, "method": "sft"}
    assert [plan_of(**x).loss.importance_cap for x in settings] == [0, 2, 0, 0]


def test_the_update_keeps_a_device():
    with pytest.raises(vpo_jax.UserError, match="keeps at least one for the update"):
        plan_of(sampler_devices=jax.device_count())
    with pytest.raises(vpo_jax.UserError, match="beside those of --sampler_devices"):
        plan_of(sampler_devices=1, mesh=f"fsdp={jax.device_count()}")
