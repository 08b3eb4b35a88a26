"""What befalls a run: a stop at an awkward time, a full disk, lost files, and edited code."""

import dataclasses
import errno
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import vpo_jax
from tests.support import metrics_of, read_lines
from tests.training.test_train import RECORDS
from vpo_jax import UserError
from vpo_jax.cli.main import main
from vpo_jax.sampling.engine import Engine
from vpo_jax.store.edits import code_checksums

EVALUATED = {"eval_every": 2, "eval_prompts": 4, "eval_pool": 8, "steps": 3, "keep_checkpoints": 1}
TOOL = "import vpo_jax\ndef find(word: str):\n"
REWARD = "import vpo_jax\n\n@vpo_jax.task(dimensions=['a'])\ndef reward(record, answer):\n    return {}\n"


@pytest.fixture(scope="module")
def whole(maze_run, tmp_path_factory):
    return vpo_jax.train(vpo_jax.TrainConfig(**maze_run, **EVALUATED, out=tmp_path_factory.mktemp("whole")))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def checkpoints(folder):
    return sorted(name for name in os.listdir(folder / "checkpoints") if name.isdigit())


def test_a_stop_is_honoured_between_decode_calls_and_a_cut_evaluation_is_made_up(run, whole, tmp_path, monkeypatch):
    results, folder, calls = Engine.results, tmp_path / "run", []

    def endless(engine):
        calls.append(engine)
        if len(calls) not in (1, 4, 6, 9):  # in the first evaluation, step 2, its evaluation, and the last one
            yield from results(engine)
            return
        signal.raise_signal(signal.SIGTERM)
        yield {}
        pytest.fail("It decoded on after the signal.")

    def submit(engine, requests, submit=Engine.submit):
        engine.results = (lambda: endless(engine)) if requests else lambda: iter(())
        submit(engine, requests)

    monkeypatch.setattr(Engine, "submit", submit)
    for step, kept in [(0, []), (1, ["1"]), (2, ["2"]), (3, ["2", "3"])]:
        with pytest.raises(KeyboardInterrupt, match=f"saved after step {step}"):
            run(**EVALUATED)
        assert checkpoints(folder) == kept and len(metrics_of(folder)) == step
    (folder / "metrics.jsonl").write_text("".join((folder / "metrics.jsonl").read_text().splitlines(True)[:2]))
    run(**EVALUATED)  # as after a kill in the last evaluation, which leaves the step saved and not logged
    assert metrics_of(folder) == metrics_of(whole) and checkpoints(folder) == checkpoints(whole)
    assert (folder / "evaluations.jsonl").read_text() == (whole / "evaluations.jsonl").read_text()


def test_a_step_is_saved_before_it_is_evaluated_and_by_the_clock(config, tmp_path, monkeypatch):
    saved, sample, now = [], vpo_jax.training.evaluator.sample_candidates, [0.0]

    def noting(*given, **options):
        saved.extend(x._folder.checkpoints.latest for x in trainers)
        return sample(*given, **options)

    trainers = []
    monkeypatch.setattr("vpo_jax.training.evaluator.sample_candidates", noting)
    monkeypatch.setattr("vpo_jax.training.trainer.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with vpo_jax.Trainer(config(**EVALUATED | {"steps": 4, "eval_every": 9, "keep_checkpoints": 9})) as trainer:
        trainers.append(trainer)
        for _ in range(4):
            now[0] += 8 * 60
            trainer.step()
    assert checkpoints(tmp_path / "run") == ["2", "4"]
    assert saved == [4]


def test_a_stop_does_not_wait_for_a_reward_that_hangs(run, tmp_path):
    @vpo_jax.task(dimensions=["a"])
    def hangs(record, answer):
        (tmp_path / "called").touch()
        time.sleep(1e6)

    def stop():
        while not (tmp_path / "called").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="after step 0"):  # Otherwise it ends in "the verifier failed".
        run(task=hangs, task_options=None, data=RECORDS)


@pytest.mark.parametrize("name", ["tensorboard", "metrics.jsonl"])
def test_a_log_on_a_full_disk_ends_the_run_with_one_message_and_loses_nothing(maze_run, whole, tmp_path, capsys, name):
    flags = maze_run | EVALUATED | {"task_options": "train_size=10", "out": tmp_path}
    command, real = ["train", *(f"--{flag}={value}" for flag, value in flags.items())], Path.open

    def full(path, *mode, **options):
        is_full = path.name == name and mode == ("ab",) and (tmp_path / "samples.jsonl").exists()
        if is_full and (tmp_path / "samples.jsonl").stat().st_size:
            path = Path("/dev/full")
        return real(path, *mode, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", full)
        if name == "tensorboard":
            patch.setattr("tensorboardX.record_writer.open_file", lambda _: real(Path("/dev/full"), "wb"))
        assert main(command) == 1
    (message,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("grpo: "))
    assert message.startswith(f"vpo: Cannot write {tmp_path / name}: ")
    assert main(command) == 0
    assert metrics_of(tmp_path) == metrics_of(whole)


def test_a_mount_that_cannot_rename_folders_is_found_at_the_start(run, whole, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))  # gcsfuse's answer, past its --rename-dir-limit

    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr("vpo_jax.store.loading.ModelSource.load", lambda *_, **__: pytest.fail("It read the weights."))
    with pytest.raises(UserError, match=r"cannot be renamed .* gcsfuse .* --checkpoint_dir .* gs://"):
        run()
    assert not os.listdir(tmp_path / "run" / "checkpoints")
    with pytest.raises(UserError, match="Export to a local folder"):
        vpo_jax.export(whole, tmp_path / "exported")


def test_a_run_whose_checkpoints_are_gone_is_refused_and_nothing_is_erased(run, copy):
    for folder in copy.glob("checkpoints/*"):
        shutil.rmtree(folder)
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file() and path.name != ".lock"}
    with pytest.raises(UserError, match="checkpoints are gone"):
        run(**EVALUATED)
    assert before == {path: path.read_bytes() for path in before}


def test_a_run_that_died_before_its_first_checkpoint_starts_again(run, config, whole, tmp_path):
    with vpo_jax.Trainer(config(**EVALUATED)) as trainer:
        trainer.step()
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert metrics_of(run("killed", **EVALUATED)) == metrics_of(whole)


@pytest.mark.parametrize(("kept", "lost"), [([0, 2], "2"), ([0], "2 to 3"), ([0, 1, 2], None)])
def test_lost_lines_of_the_metrics_are_named(run, copy, caplog, kept, lost):
    lines = (copy / "metrics.jsonl").read_text().splitlines()
    (copy / "metrics.jsonl").write_text("\n".join(lines[i] for i in kept))  # An editor may drop the last line's end.
    run(**EVALUATED | {"steps": 4, "eval_every": 0})
    assert [line["step"] for line in vpo_jax.read_metrics(copy)] == [*(i + 1 for i in kept), 4]
    assert caplog.messages == [f"{copy / 'metrics.jsonl'} has no line for these steps: {lost}."] * 2 * bool(lost)


def test_an_edited_reward_is_refused_until_it_is_accepted_and_the_old_checkpoints_stay(run, tmp_path, caplog):
    def train(reward, steps, **settings):
        (tmp_path / "reward.py").write_text(REWARD.format(reward))
        data = {"data": RECORDS, "eval_data": tmp_path / "test.jsonl", "task_options": None}
        return run(task=f"{tmp_path / 'reward.py'}:reward", **data, **EVALUATED | {"steps": steps} | settings)

    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    before = shutil.copytree(train("len(answer)", 1), tmp_path / "before")
    train("len( answer )  # Layout and comments are no edit.", 1)
    with pytest.raises(UserError, match=r"task \(.*reward.py:reward\) has been edited since step 1.*--accept_edits"):
        train("1 / (1 + len(answer))", 2)
    train("1 / (1 + len(answer))", 2, accept_edits=True)
    folder = train("1 / (1 + len(answer))", 4, eval_every=0)
    assert checkpoints(folder) == ["1", "2", "4"]  # the old reward's, the new one's best, and the last
    (edit,) = json.loads((folder / "config.json").read_text())["edits"]
    assert (edit["of"], edit["after_step"]) == ("task", 1) and edit["was"] != edit["is"]
    assert read_lines(folder / "metrics.jsonl")[1]["reward"] < 1

    vpo_jax.write_report([before, folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "run is not paired with before: they are of different tasks" in page
    assert "The task of run was edited during training, after step 1." in page
    (tmp_path / "reward.py").write_text(REWARD.format("0.5"))
    vpo_jax.evaluate(vpo_jax.EvalConfig(run=folder, prompts=4, pool=8, mesh="fsdp=1", workers=1))
    assert "has been edited since the run was trained on it" in caplog.text


@pytest.mark.parametrize(
    ("source", "is_edit"),
    [
        ('"""{}"""\ndef own(record, answer):\n    """{}"""\n    return 1', False),
        ('def own(record, answer):\n    """{}{}"""\n    return len(own.__doc__)', True),
        (TOOL + '    """{}{}"""\nown = vpo_jax.tool_task([find], lambda record, answer: 1)', True),
        (TOOL + '    """Finds."""\nown = vpo_jax.tool_task([find], lambda record, answer: 1)\nclass A: "{}{}"', False),
    ],
)
def test_a_docstring_is_a_comment_unless_the_policy_may_read_it(tmp_path, source, is_edit):
    config, path = vpo_jax.TrainConfig(task=f"{tmp_path / 'own.py'}:own"), tmp_path / "own.py"
    found = [path.write_text(source.format(word, word)) and code_checksums(config) for word in ("One.", "Two.")]
    assert (found[0] != found[1]) == is_edit


def test_a_constant_that_a_function_reads_counts_and_a_run_of_format_2_keeps_its_own_checksum(tmp_path):
    def checksum(sign, api_key="a", **run_format):
        return code_checksums(vpo_jax.TrainConfig(task=lambda record, answer: sign * len(api_key)), **run_format)

    assert checksum(1) == checksum(1, "b") != checksum(-1)
    assert checksum(1, run_format=2) == checksum(-1, run_format=2)
    (tmp_path / "own.py").write_text('def own(record, answer):\n    """Pays."""\n    return 1')
    assert code_checksums(vpo_jax.TrainConfig(task=f"{tmp_path / 'own.py'}:own"), 2) == {"task": "f05874d1219dc726"}


@pytest.mark.parametrize("part", ["task", "method", "loss", "optimizer"])
@pytest.mark.parametrize("edited", ["own.py", "helper.py", "tools/deep.py", "tools/deeper.py", "unused.py"])
def test_an_edit_shows_in_any_part_and_in_what_its_file_imports(tmp_path, part, edited):
    files = {"own.py": "import os, helper", "helper.py": "def f():\n    from tools import deep\n    import own"}
    (tmp_path / "tools").mkdir()
    for name, text in (
        files | {"tools/deep.py": "from . import deeper", "tools/deeper.py": "", "unused.py": ""}
    ).items():
        (tmp_path / name).write_text(text)
    config = vpo_jax.TrainConfig(**{"task": "maze", part: f"{tmp_path / 'own.py'}:name"})
    before = code_checksums(config)
    (tmp_path / edited).write_text((tmp_path / edited).read_text() + "\nSCALE = 2")
    assert list(before) == [part] and (code_checksums(config) == before) == (edited == "unused.py")


def test_an_edit_shows_in_a_file_that_an_option_names_and_in_functions_from_python(tmp_path):
    config = vpo_jax.TrainConfig(task="rob", task_options={"protocol": str(tmp_path / "steps.toml")})
    found = [(tmp_path / "steps.toml").write_text(text) and code_checksums(config)["task"] for text in "aab"]
    assert found[0] == found[1] != found[2] and not code_checksums(dataclasses.replace(config, task_options=None))

    def checksums(helper):
        def reward(record, answer):
            return helper(answer)

        task, method = vpo_jax.task(dimensions=["a"])(reward), vpo_jax.method(lambda key, rewards: helper(rewards))
        return code_checksums(vpo_jax.TrainConfig(task=task, method=method))

    def one(x):
        return 1

    def two(x):
        return 2

    assert checksums(one) == checksums(one)
    assert [checksums(one)[part] != checksums(two)[part] for part in ("task", "method")] == [True, True]
