"""Real processes that are killed, signalled, starved of disk, and run on several hosts."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import finish, metrics_of, nearly, on_two_hosts, start_vpo

OWN = Path(__file__).parents[2] / "examples" / "own_method.py"
STEPS = 14  # Ten records, four to a step: several epochs.


@pytest.fixture(scope="module")
def flags(maze_run):
    settings = maze_run | {"task_options": "train_size=10", "steps": STEPS, "checkpoint_every": 2}
    return ["train", *(f"--{name}={value}" for name, value in settings.items())]


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    _, err = finish(start_vpo(*flags, f"--out={out}"))
    assert "compiling the sampler" in err and "compiling the update" in err
    return out


def assert_same_run(out, whole):
    assert metrics_of(out) == metrics_of(whole)
    assert (out / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()
    jax.tree.map(np.testing.assert_array_equal, vpo_jax.load_policy(out), vpo_jax.load_policy(whole))


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("own", [False, True], ids=["built in", "own method, loss and optimizer"])
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_the_same(flags, whole, tmp_path, tmp_path_factory, own):
    if own:
        parts = {"method": "my_grpo", "loss": "plain_gradient", "optimizer": "lion"}
        flags, built_in, whole = (
            [*flags, *(f"--{x}={OWN}:{name}" for x, name in parts.items())],
            whole,
            tmp_path_factory.mktemp("own"),
        )
        finish(start_vpo(*flags, f"--out={whole}"))
        assert metrics_of(whole)[-1]["entropy"] != metrics_of(built_in)[-1]["entropy"]

    def saving():
        return steps_logged(tmp_path) > 3 and any(tmp_path.glob("checkpoints/*tmp*"))

    for moment, delay in [(saving, 0), (lambda: steps_logged(tmp_path) >= 9, random.Random(0).uniform(0, 0.1))]:
        with start_vpo(*flags, f"--out={tmp_path}", stderr=subprocess.DEVNULL) as process:
            wait_for(moment, process)
            time.sleep(delay)
            process.kill()
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "lo')
    _, err = finish(start_vpo(*flags, f"--out={tmp_path}"))
    assert "Resuming after step" in err
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_process_is_refused(flags, maze_run, tmp_path, number):
    process = start_vpo(*flags, f"--out={tmp_path}", "--steps=9999", "--checkpoint_every=0", start_new_session=True)
    try:
        wait_for(lambda: steps_logged(tmp_path) >= 2, process)
        with pytest.raises(vpo_jax.UserError, match="Another process is running"):
            vpo_jax.train(vpo_jax.TrainConfig(**maze_run, out=tmp_path))
    finally:
        os.killpg(process.pid, number)
    _, err = finish(process, 128 + number)
    assert f"saved after step {steps_logged(tmp_path)}." in err and "Traceback" not in err
    assert os.listdir(tmp_path / "checkpoints") == [str(steps_logged(tmp_path))]


def test_a_failed_save_fails_the_run_and_spares_the_last_checkpoint(flags, whole, tmp_path):
    finish(start_vpo(*flags, f"--out={tmp_path}", "--steps=3", "--keep_checkpoints=1"))
    process = start_vpo(*flags, f"--out={tmp_path}", "--keep_checkpoints=1")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (25_000, 25_000))  # The logs fit; the weights do not.
    _, err = finish(process, 1)
    assert "Cannot write the checkpoints" in err
    assert [name for name in os.listdir(tmp_path / "checkpoints") if name.isdigit()] == ["3"]
    finish(start_vpo(*flags, f"--out={tmp_path}"))
    assert_same_run(tmp_path, whole)


def test_two_hosts_train_resume_and_export_as_one_does(flags, maze_run, tmp_path):
    arguments = [*flags, f"--out={tmp_path / 'two'}", "--mesh=fsdp=2,tp=2"]
    exporting = ["export", f"--run={tmp_path / 'two'}", f"--out={tmp_path / 'exported'}"]
    for command in ([*arguments, "--steps=2"], [*arguments, "--steps=4"], exporting):
        for process in on_two_hosts(*command):
            finish(process)
    one = vpo_jax.train(vpo_jax.TrainConfig(**maze_run | {"mesh": "fsdp=2,tp=2"}, steps=4, out=tmp_path / "one"))
    assert metrics_of(tmp_path / "two") == nearly(metrics_of(one))
    assert (tmp_path / "two" / "samples.jsonl").read_text() == (one / "samples.jsonl").read_text()
    ours, exported = vpo_jax.load_policy(one), vpo_jax.load_policy(tmp_path / "exported")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), ours.params, exported.params)


def test_a_host_that_fails_leaves_no_other_waiting(flags, tmp_path):
    first, second = on_two_hosts(*flags, f"--out={tmp_path}", "--mesh=fsdp=2,tp=2", "--steps=9999")
    try:
        wait_for(lambda: steps_logged(tmp_path) >= 1, first)
        second.kill()
        first.communicate(timeout=300)
        assert first.returncode != 0
    finally:
        for process in (first, second):
            process.kill()
            process.communicate()


def test_hosts_that_were_told_different_things_all_stop(flags, tmp_path):
    for process in on_two_hosts(*flags, f"--out={tmp_path}", "--mesh=fsdp=2,tp=2", second=("--steps=1",)):
        assert "The hosts differ in steps" in finish(process, 2)[1]
