import collections
import json
import types

import pytest

import vpo_jax
from tests.support import metrics_of
from vpo_jax import Group, Prompting
from vpo_jax.rollouts import sources
from vpo_jax.rollouts.curriculum import Informative


@pytest.fixture
def drawn(monkeypatch):
    """The records of 200 steps, where those in `useful` give a gradient. Each step resumes from JSON."""
    monkeypatch.setattr(sources, "pose", lambda task, chat, index, *_: types.SimpleNamespace(index=index, prompt=[0]))

    def steps(useful, kind=Informative):
        state, found = {"position": 0}, []
        for _ in range(200):
            source = kind(None, None, [{}] * 100, lambda *_: Prompting(), 0, 9)
            source.state = json.loads(json.dumps(state))
            problems = source.take(8)
            found.append(own := [problem.index for problem in problems])
            source.observe([Group(x, ()) for x in problems], lambda own=own: sorted(set(own) & set(useful)))
            state = source.state
        return found

    return steps


def test_informative_problems_come_more_often_and_all_others_still_come(drawn):
    order = [index for step in drawn(range(20)) for index in step]
    assert order[:100] == [index for step in drawn((), sources.Epochs) for index in step][:100]
    counts = collections.Counter(order[100:])
    assert sum(counts[index] for index in range(20)) > 0.75 * counts.total()
    assert sum(index in counts for index in range(20, 100)) > 75
    assert max(counts[index] for index in range(20)) < 1.2 * min(counts[index] for index in range(20))


def test_where_no_problem_gives_a_gradient_all_keep_coming(drawn):
    assert len({index for step in drawn(())[100:] for index in step}) == 100


class Opposed(vpo_jax.task_class("maze")):
    """On half of the mazes the objectives disagree between answers, and the score never does."""

    def reward(self, record, answer):
        share = 0.5 * (len(answer) % 2) * record["varies"]
        return share, 0.5 * record["varies"] - share, 0, 0


def test_a_set_method_favours_disagreement_in_any_objective_and_resumes_exactly(config, tmp_path):
    mazes = Opposed(small=True).records("train")
    data = [{**mazes[i], "varies": i % 2} for i in range(8)]

    def chances(method, name, steps):
        own = {"task": Opposed, "data": data, "curriculum": "informative", "staleness": 1, "steps": 5}
        with vpo_jax.Trainer(config(name, method=method, **own)) as trainer:
            for _ in range(steps):
                trainer.step()
        return [x for _, x in sorted(trainer._progress.sources[""]["chances"].items())]

    whole = chances("vpo_pool", "whole", 5)
    assert min(whole[1::2]) > 0.2 > max(whole[::2])
    assert [chances("vpo_pool", "stopped", steps) for steps in (3, 2)][1] == whole
    assert metrics_of(tmp_path / "stopped") == metrics_of(tmp_path / "whole")
    assert max(chances("grpo", None, 2)) < 0.2
