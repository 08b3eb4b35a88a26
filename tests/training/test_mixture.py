"""Several tasks in one run: each part does what a run of its own would, and the whole resumes exactly."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import SMALL, metrics_of, plan_of, read_lines
from vpo_jax import EvalConfig, SearchConfig, TrainConfig, UserError
from vpo_jax.cli import flags
from vpo_jax.cli.main import main
from vpo_jax.evaluation.metrics import Summary, average
from vpo_jax.evaluation.mixture import combine, of_part
from vpo_jax.evaluation.runs import read_runs
from vpo_jax.training.advantages import Estimator
from vpo_jax.training.mixture import apportion
from vpo_jax.training.planning import open_tasks, plan_run
from vpo_jax.types import Episode, Feedback, Problem, Prompting, Reply, Turn

OWN = """
import vpo_jax
from vpo_jax.methods.grpo import grpo


class Walk(vpo_jax.Environment):
    objectives = ("far", "left")
    default_turns = 2

    def records(self, split):
        maze = vpo_jax.task_class("maze")(small=True, train_size=3, test_size=2)
        return [{"maze": maze.prompt(record)} for record in maze.records(split)]

    def reset(self, record):
        return record["maze"], record["maze"]

    def parse(self, world, reply):
        return reply

    def act(self, world, action):
        return vpo_jax.Move(world, world, rewards={"far": len(action) / 99, "left": len(set(action)) / 99})


def _collect(step):
    problems = step.problems()
    step.memory = [*(step.memory or []), *(problem.index for problem in problems)]
    step.tables["seen.jsonl"], step.metrics["seen"] = [{"records": step.memory}], len(step.memory)
    return step.sample(problems)


remembering = vpo_jax.method(grpo, collect=_collect)
"""
MACHINE = {"mesh": "fsdp=1", "workers": 1}


@pytest.fixture(scope="module")
def mixed(maze_run, tmp_path_factory):
    """A finished run of a single-turn task and an environment. Both pass the end of their records."""
    folder = tmp_path_factory.mktemp("mixture")
    (folder / "own.py").write_text(OWN)
    config = TrainConfig(
        **maze_run | {"method": f"{folder}/own.py:remembering", "prompts_per_step": 6},
        mixture={"mazes": {"share": 2}, "walk": {"task": f"{folder}/own.py:Walk"}},
        steps=4,
        eval_every=4,
        eval_prompts=2,
        eval_pool=8,
        out=folder / "run",
    )
    return config, vpo_jax.train(config)


def test_a_resumed_mixture_equals_one_that_never_stopped(mixed, tmp_path):
    config, whole = mixed
    for steps in (1, 4):
        resumed = vpo_jax.train(dataclasses.replace(config, steps=steps, eval_every=steps // 4 * 4, out=tmp_path))
    assert metrics_of(resumed) == metrics_of(whole)
    weights = [vpo_jax.load_policy(run, mesh="fsdp=1").params for run in (resumed, whole)]
    jax.tree.map(np.testing.assert_array_equal, *weights)
    for name, count, records in ("mazes", 4, 10), ("walk", 2, 3):
        (table,) = read_lines(resumed / "mixture" / name / "seen.jsonl")
        assert len(table["records"]) == 4 * count and sorted(table["records"][:records]) == list(range(records))


def test_each_part_samples_and_estimates_as_a_run_of_its_own_would(mixed):
    config, run = mixed
    config = dataclasses.replace(config, out=None, eval_every=0)
    with vpo_jax.Trainer(config) as trainer:
        groups = trainer.rollout()
        advantages, rewards, plans = trainer.advantages(groups), trainer.rewards(groups), trainer._plan.parts
        with pytest.raises(UserError, match="Unknown part of a problem"):
            trainer.advantages([vpo_jax.Group(dataclasses.replace(groups[0].problem, part="x"), groups[0].episodes)])
    parts = np.array([group.problem.part for group in groups])
    assert list(parts) == ["mazes", "walk", "mazes"] * 2 and list(rewards.dim_mask.sum(1)) == [4, 2, 4] * 2
    assert plans["mazes"].seed == config.seed != plans["walk"].seed
    for name, part in config.parts.items():
        own = {"seed": plans[name].seed, "prompts_per_step": int((parts == name).sum()), "mixture": None}
        with vpo_jax.Trainer(
            dataclasses.replace(config, task=part.task, task_options=part.task_options, **own)
        ) as solo:
            alone = solo.advantages(found := solo.rollout())
            line = solo.update(found, 0 * alone)
        assert alone.any()
        np.testing.assert_array_equal(advantages[parts == name], alone)
        logged = of_part(metrics_of(run)[0], name)
        assert logged.pop("no_gradient") < 1 and {"reward", "seen", "rollouts"} < logged.keys()
        assert logged == {metric: line[metric] for metric in logged}


def test_metrics_and_samples_are_kept_apart_by_part(mixed):
    last = metrics_of(mixed[1])[-1]
    assert {"walk/reward/far", "walk/stop/turn_limit", "eval/walk/reward/left", "mazes/diversity"} < last.keys()
    assert not [name for name in last if name.startswith(("reward/", "eval/reward/", "mazes/stop/"))]
    assert (last["rollouts"], last["mazes/rollouts"], last["walk/seen"]) == (48, 32, 8)
    for name in ("{}reward", "eval/{}best@8"):
        assert last[name.format("")] == pytest.approx(
            (2 * last[name.format("mazes/")] + last[name.format("walk/")]) / 3
        )
    assert [x["part"] for x in read_lines(mixed[1] / "samples.jsonl")] == ["mazes", "walk"] * 4


def test_eval_gives_each_part_the_figures_of_training_and_the_report_shows_them(mixed, tmp_path):
    run = mixed[1]
    found = vpo_jax.evaluate(EvalConfig(run=run, prompts=2, pool=8, out=tmp_path / "eval", **MACHINE))
    stored = read_lines(run / "evaluations.jsonl")[-1]["metrics"]
    assert {name: found.metrics[name] for name in stored} == stored and found.prompts == 4
    assert {row.prompt_id.partition("/")[0] for row in found.candidates} == {"mazes", "walk"}
    assert list(vpo_jax.read_candidates(tmp_path / "eval/walk/candidates.jsonl")[0].objectives) == ["far", "left"]

    runs = read_runs([run])
    assert list(runs) == ["run", "run/mazes", "run/walk"] and "walk/reward" not in runs["run"].history[0]
    assert runs["run/walk"].history[-1]["reward/far"] == metrics_of(run)[-1]["walk/reward/far"]
    assert runs["run/walk"].progress[4].metrics["best@8"] == stored["walk/best@8"]
    shutil.copytree(run / "model", tmp_path / "model")
    shutil.copy(run / "config.json", tmp_path)  # Without the logs, whose curves would take most of the time.
    vpo_jax.write_report([tmp_path, tmp_path / "eval/walk"], tmp_path / "page.html")
    assert f"walk − {tmp_path.name}/walk" in (tmp_path / "page.html").read_text()


def test_diagnose_takes_each_part_and_search_one(mixed, capsys):
    run = mixed[1]
    assert main(f"diagnose --run={run} --prompts=2 --pool=8 --json --mesh=fsdp=1 --workers=1".split()) == 0
    assert list(json.loads(capsys.readouterr().out)["walk"]["dimensions"]) == ["far", "left"]
    search = SearchConfig(run=run, strategy="best_of_n", stop="oracle", prompts=2, **MACHINE)
    for settings, message in [({}, "mixes mazes, walk. Choose one with --part"), ({"part": "maze"}, "'mazes'\\?")]:
        with pytest.raises(UserError, match=message):
            vpo_jax.run_search(dataclasses.replace(search, **settings))
    found = vpo_jax.run_search(dataclasses.replace(search, part="mazes"))
    runs = read_runs([run])
    assert runs["run/mazes"].searches["best_of_n-oracle"].metrics == found.metrics and not runs["run"].searches


def test_stored_settings_make_the_same_run_and_others_are_named(mixed):
    config, run = mixed
    stored = json.loads((run / "config.json").read_text())["config"]
    with vpo_jax.Trainer(TrainConfig(**stored)) as trainer:
        assert json.loads(json.dumps(trainer._plan.settings())) == stored
    mazes, walk = config.mixture.values()
    for mixture, message in [
        ({"mazes": {"share": 3}, "walk": walk}, "mixture.mazes.share is 2 there and 3 here"),
        ({"walk": walk, "mazes": mazes}, "mixture is"),
        ({"mazes": mazes, "walk": walk | {"data": [{"maze": "S"}]}}, "content of its mixture.walk.data"),
        ({}, "mixture is"),
    ]:
        with pytest.raises(UserError, match=message):
            vpo_jax.train(dataclasses.replace(config, mixture=mixture, eval_every=0))


def test_the_tiny_policy_learns_the_words_of_every_part():
    def task(word):
        return vpo_jax.task(example=lambda record, rng: word)(lambda record, answer: 0.0)

    mixture = {word: {"task": task(word), "data": [{"prompt": "say"}]} for word in ("yes", "no")}
    with vpo_jax.Trainer(TrainConfig(mixture=mixture, method="sft", warm_start_steps=0, **MACHINE)) as trainer:
        assert {"yes", "no"} < trainer.policy.tokenizer.get_vocab().keys()
        assert all(x.problem.part in x.episodes[0].turns[0].reply.text for x in trainer.rollout())


def parse(line):
    return flags.parse("train", [TrainConfig], line.split())[0][0]


def test_flags_give_the_parts_and_later_ones_win():
    config = parse(
        "--mixture.old.task=math --mixture= --task=maze --task_options=size=5,test_size=2 --max_new_tokens=9 "
        "--mixture.a.data=a,b.jsonl --mixture.a.task_options=size=7 --mixture.b.task=code --mixture.b.share=1 "
        "--mixture.b.share 0.5 --mixture.b.max_new_tokens=20 --mixture.c.share=0"
    )
    a, b = config.parts.values()
    assert (a.task, a.task_options, a.data) == ("maze", {"size": "7", "test_size": "2"}, "a,b.jsonl")
    assert (a.share, a.max_new_tokens, b.share, b.max_new_tokens, b.task_options) == (1, 9, 0.5, 20, None)
    assert not parse("--mixture.a.task=maze --mixture=").mixture


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --mixture=maze=2,math=1", "--mixture.math.task=math"),
        ("train --mixture.maze=2", "Write --mixture.NAME.FLAG"),
        ("train --mixture.a.shares=2", "Did you mean 'share'?"),
        ("train --mixture.a.share=-1", "mixture.a.share is -1"),
        ("train --mixture.a.share=0", "Every part of the mixture has a share of 0"),
        ("train --mixture.a/b.task=maze", "cannot be 'a/b'"),
        ("train --mixture.eval.task=maze", "cannot be 'eval'"),
        ("train --mixture.a.task=maze --data=x.jsonl", "--mixture.NAME.data"),
        ("train --mixture.a.task=maze --mixture.b.share=1", "In the part 'b': No task is given"),
        ("train --task=maze --mixture.a.share=1 --mixture.b.share=1 --prompts_per_step=1", "no room for 2 parts"),
        ("train --method=rlvp --mixture.a.task=fileops --mixture.b.task=n_queens", "In the part 'b': rlvp credits"),
        ("train --task=n_queens --eval_every=1 --mixture.a.data=x.jsonl", "--mixture.a.eval_data"),
        (
            "train --task=n_queens --eval_every=1 --mixture.a.eval_data=x.jsonl --mixture.b.data=x.jsonl",
            "is what the part 'b' trains on",
        ),
        ("audit --mixture.a.task=maze", "one part at a time, by --task and --data"),
        ("eval --mixture.a.task=maze", "--run=RUN and --part=NAME"),
        ("eval --model=tiny --part=a", "Pass --run too"),
    ],
)
def test_a_mistake_is_named_before_any_work(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.jsonl").write_text('{"puzzle": "2461.."}\n')
    assert main([*line.split(), *["--out=run"] * line.startswith("train")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_each_part_has_its_own_lengths_and_options_and_the_longest_pass_is_an_epoch():
    records = [{"puzzle": "2461.."}] * 21
    mixture = {"a": {"task": "n_queens", "data": records, "max_new_tokens": 50}, "b": {"task": "fileops", "share": 3}}
    mixture["b"]["data"] = vpo_jax.task_class("fileops")(small=True).records("test")[:4]
    config = TrainConfig(mixture=mixture, method="dapo", epochs=2, mesh="fsdp=1")
    run = plan_run(config, open_tasks(config), SMALL)
    assert [x.method.estimator.keywords["overlong_tokens"] for x in run.parts.values()] == [10, 0]
    assert run.plan.method.method_options["overlong_tokens"] is None
    assert run.plan.schedule.steps == 11  # 42 records, 4 at a time
    assert run.plan.batching.max_new_tokens == 50 > run.plan.parts["b"].sampling.max_new_tokens


def test_a_dry_run_shows_each_part(maze_run, monkeypatch, capsys):
    monkeypatch.setattr(
        "vpo_jax.hardware.dry_run._table", lambda run, *_: f"{(x := run.plan.parts['']).task} {x.limits.max_new_tokens}"
    )
    parts = [
        "--mixture.a.task=maze",
        "--mixture.a.max_new_tokens=9",
        "--mixture.b.task=n_queens",
        "--mixture.b.max_new_tokens=7",
    ]
    assert main(["train", "--dry_run", f"--model={maze_run['model']}", *parts]) == 0
    assert capsys.readouterr().out.splitlines()[1::2] == ["maze 9", "n_queens 7"]


@pytest.mark.parametrize(
    ("shares", "total", "counts", "warned"),
    [
        ([3, 1], 128, [96, 32], 0),
        ([0.5, 0.3, 0.2], 16, [8, 5, 3], 0),
        ([1, 1, 1], 8, [3, 3, 2], 0),
        ([99, 1], 8, [7, 1], 1),
    ],
)
def test_a_step_is_split_into_the_nearest_whole_numbers(shares, total, counts, warned, caplog):
    assert list(apportion(dict(zip("abc", shares, strict=False)), total).values()) == counts
    assert len(caplog.messages) == warned


def test_advantages_for_turns_are_padded_to_the_longest_part():
    def own(key, rewards):
        return (
            rewards.mask * 5.0 if (turns := rewards.turn_lengths.shape[-1]) == 2 else rewards.turn_lengths * 0.0 + turns
        )

    parts = {
        name: plan_of(method=own, revisions=n, prompts_per_step=2).parts[""]
        for name, n in [("a", 0), ("b", 2), ("c", 1)]
    }
    turn = Turn(np.zeros(1), Reply("", np.zeros(1), np.zeros(1), "stop"), np.zeros((1, 1)), Feedback(()))
    problem = Problem(0, {}, Prompting(), [], np.zeros(1), None, ("x",), (1.0,), (0.0,))
    groups = [vpo_jax.Group(dataclasses.replace(problem, part=name), (Episode((turn,), "done"),)) for name in "abca"]
    assert Estimator(parts).advantages(groups, 1)[:, 0].tolist() == [[1, 0, 0], [3, 3, 3], [5, 5, 5], [1, 0, 0]]


def test_the_interval_of_the_mean_over_parts_is_that_of_a_stratified_bootstrap():
    rng = np.random.default_rng(0)
    scores = {"a": rng.random(80), "b": rng.random(40) < 0.3}
    parts = {
        name: Summary(*average([{"x": x} for x in own], 0, 4000), len(own), (1, 1)) for name, own in scores.items()
    }
    resampled = sum(
        w * rng.choice(own, (4000, len(own))).mean(1) for w, own in zip((0.75, 0.25), scores.values(), strict=True)
    )
    found = combine(parts, {"a": 3, "b": 1})
    assert found.intervals["x"] == pytest.approx(np.quantile(resampled, (0.025, 0.975)), abs=0.005)
