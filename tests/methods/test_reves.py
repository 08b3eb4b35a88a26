import itertools
import shutil
import zlib

import pytest

import vpo_jax
from tests.support import metrics_of, read_lines
from vpo_jax.methods import reves, step
from vpo_jax.types import Attempt
from vpo_jax.zoo.tasks.vpo.maze import Maze

RECORDS = [{"prompt": Maze(small=True).prompt(maze)} for maze in Maze(small=True).records("test")[:4]]


def lucky(answer):
    return zlib.crc32(answer.encode()) % 3 == 0


@pytest.fixture
def run(maze_run, tmp_path):
    def train(name="run", right=lambda answer: zlib.crc32(answer.encode()) % 3 == 0, **settings):
        task = vpo_jax.task(dimensions=["right"])(lambda record, answer: float(right(answer)))
        own = {"task": task, "task_options": None, "data": RECORDS, "method": "reves", "revisions": 2, "steps": 4}
        own |= {"rebuild_every": 3, "kl_coef": 0.0, "out": tmp_path / name}
        return vpo_jax.train(vpo_jax.TrainConfig(**maze_run | own | settings))

    return train


def test_a_chain_that_recovers_gives_revisions_and_verifications():
    chain = [Attempt("a", "no a"), Attempt("b", "no b"), Attempt("c", solved=True)]
    assert reves.augment(7, chain) == [
        {"record": 7, "kind": "revision", "attempt": "a", "feedback": "no a"},
        {"record": 7, "kind": "revision", "attempt": "b", "feedback": "no b"},
        {"record": 7, "kind": "verification", "attempt": "b", "solved": False},
        {"record": 7, "kind": "verification", "attempt": "c", "solved": True},
    ]
    assert reves.augment(7, chain[:2]) == reves.augment(7, chain[2:]) == []


@pytest.mark.parametrize("balance, right", [(True, 6), (False, 2)])
def test_the_mix_keeps_its_shares_and_balances_verdicts(balance, right):
    rows = [{"kind": "original"}, {"kind": "revision"}, *({"kind": "verification", "solved": i == 0} for i in range(6))]
    steps = [reves.mix(rows, place, 8, 0.25, 0.5, balance) for place in range(3)]
    assert {"".join(row["kind"][0] for row in step) for step in steps} == {"oorrvvvv"}
    assert sum(row.get("solved", False) for step in steps for row in step) == right
    assert reves.mix(rows[:1], 0, 8, 0.25, 0.5, balance) == rows[:1] * 8


@pytest.mark.slow
def test_the_augmented_set_is_saved_and_a_run_resumes_inside_an_epoch(run):
    whole = run("whole")
    lines, rows = metrics_of(whole), read_lines(whole / "revisions/epoch-1.jsonl")
    assert ["recovered" in line for line in lines] == [True, False, False, True] and lines[0]["recovered"] > 0
    assert all(line["grad_norm"] > 0 and "solved/verification" in line for line in lines[:3])
    assert {row["kind"] for row in rows} == {"original", "revision", "verification"}
    assert all(lucky(row["attempt"]) == row.get("solved", False) for row in rows if "attempt" in row)
    assert lines[0]["sampled_tokens"] > lines[0]["reply_tokens"] * lines[0]["rollouts"] + 12  # The chains count too.

    shutil.rmtree(run(steps=2) / "revisions")  # The checkpoint suffices.
    resumed = run()
    assert metrics_of(resumed) == lines
    assert read_lines(resumed / "revisions/epoch-2.jsonl") == read_lines(whole / "revisions/epoch-2.jsonl")


def test_an_epoch_without_a_recovery_trains_on_the_originals_and_says_so(run, caplog):
    (line,) = metrics_of(run(right=lambda answer: False, steps=1))
    assert "No chain recovered in epoch 1" in caplog.text
    assert line["recovered"] == 0 and line["rollouts"] == 4 * 8 and "solved/revision" not in line


def test_outcome_trains_whole_chains_until_the_budget_is_spent(run, monkeypatch):
    groups, sample = [], step.sample_chains
    monkeypatch.setattr(step, "sample_chains", lambda *given: groups.extend(found := sample(*given)) or found)
    (line,) = metrics_of(run(method="outcome", token_budget=1))
    chains = [episode for group in groups for episode in group.episodes]
    assert {len(chain.turns) for chain in chains} == {1, 2, 3} and line["grad_norm"] > 0
    for chain in chains:
        right = [lucky(turn.reply.text) for turn in chain.turns]
        assert not any(right[:-1]) and (right[-1] or len(right) == 3) and chain.rewards.item() == right[-1]
        for earlier, later in itertools.pairwise(chain.turns):
            assert f" {' '.join(map(str, earlier.reply.token_ids[:-1]))} " in f" {' '.join(map(str, later.context))} "
    assert line["sampled_tokens"] == sum(chain.length for chain in chains) and line["logprob_gap"] < 1e-5


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"method": "vpo"}, "does not train on revisions"),
        ({"revisions": 0}, "at least 1"),
        ({"task": "tictactoe", "data": None}, "Only a single answer can be revised"),
        ({"revision_share": 0.8}, "more than 1"),
    ],
)
def test_what_cannot_be_revised_is_refused(run, settings, message):
    with pytest.raises(vpo_jax.UserError, match=message):
        run(**settings)
