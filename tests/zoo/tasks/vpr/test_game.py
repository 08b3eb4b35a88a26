import pickle
import random
import subprocess
import sys

import pytest
from hypothesis import given, strategies as st

from tests.zoo.tasks.episodes import with_signals
from vpo_jax.errors import UserError
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting

GAMES = ["tictactoe", "sudoku", "minesweeper"]
every_game = pytest.mark.parametrize("name", GAMES)
both_forms = pytest.mark.parametrize("small", [True, False])


def play(task, record, rng):
    """(state, prompt, reply, feedback) for each turn of a scripted episode."""
    messages, state = task.start(record, Prompting())
    prompt, turns = messages[-1]["content"], []
    while prompt is not None and len(turns) < task.max_turns:
        reply = task.demonstrate(state, rng)
        feedback = task.step(state, reply)
        turns.append((state, prompt, reply, feedback))
        state, prompt = feedback.state, feedback.observation
    return turns


def episodes(task, count, split="train"):
    rng = random.Random(0)
    return [play(task, record, rng) for record in task.records(split)[:count]]


def verdicts(turns):
    return [feedback.signals["oracle"] for *_, feedback in turns]


@every_game
@both_forms
def test_the_flawless_script_is_always_approved_and_ends_in_time(name, small):
    for turns in episodes(make_task(name, {"script_noise": 0}, small=small), 10):
        assert set(verdicts(turns)) == {1}
        assert turns[-1][-1].observation is None
        assert turns[-1][-1].metrics["oracle_disagreement"] == 0


@pytest.mark.parametrize(("name", "most"), [("tictactoe", 0.55), ("sudoku", 0.4), ("minesweeper", 0.4)])
def test_the_small_script_is_imperfect_and_its_replies_fit(name, most):
    task = make_task(name, small=True)
    played = episodes(task, 2000)
    assert 0.15 < sum(turns[-1][-1].candidates[0].solved for turns in played) / 2000 < most
    known = {word for turns in played for _, prompt, reply, _ in turns for word in f"{prompt} {reply}".split()}
    assert len(known) < 100
    for turns in episodes(task, 200, "test"):
        for _, prompt, reply, _ in turns:
            assert len(prompt.split()) == task.width**2
            assert len(reply.split()) == task.small_reply_tokens - 1
            assert set(f"{prompt} {reply}".split()) <= known


@every_game
def test_a_step_is_a_pure_function_that_survives_pickling(name):
    extra = {"simulations": 20, "opponent": "mcts", "opponent_simulations": 20} if name == "tictactoe" else {}
    task = make_task(name, {"oracle_flip": 0.5, **extra}, small=True)
    turns = [turn for turns in episodes(task, 10) for turn in turns][::-1]
    program = (
        "import pickle, sys; task, turns = pickle.load(sys.stdin.buffer);"
        "assert [task.step(state, reply) for state, _, reply, _ in turns] == [turn[-1] for turn in turns];"
        "assert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], input=pickle.dumps((task, turns))).returncode == 0


@every_game
@pytest.mark.parametrize("rate", [0.3, 1])
def test_flips_change_only_the_verdicts_and_are_counted(name, rate):
    exact = episodes(make_task(name, small=True), 300)
    weak = episodes(make_task(name, {"oracle_flip": rate}, small=True), 300)
    flips = []
    for ours, theirs in zip(exact, weak, strict=True):
        assert [turn[1:3] for turn in ours] == [turn[1:3] for turn in theirs]
        differs = [a != b for a, b in zip(verdicts(ours), verdicts(theirs), strict=True)]
        assert theirs[-1][-1].metrics["oracle_disagreement"] == sum(differs) / len(differs)
        flips += differs
    assert sum(flips) / len(flips) == pytest.approx(rate, abs=0.05)


@pytest.mark.parametrize(("name", "key"), [("tictactoe", "seed"), ("sudoku", "puzzle"), ("minesweeper", "grid")])
def test_records_repeat_are_valid_and_keep_the_splits_apart(name, key):
    task = make_task(name, {"train_size": 600, "test_size": 300}, small=True)
    train, test = list(task.records("train")), list(task.records("test"))
    assert (len(train), len(test)) == (600, 300)
    assert not {str(record[key]) for record in train} & {str(record[key]) for record in test}
    assert len({str(record[key]) for record in test}) > 100
    assert make_task(name, small=True).records("test")[299] == test[-1]
    assert [task.prepare(record) for record in test] == test


def test_turn_limits_are_the_papers_and_scale():
    assert [make_task(name).max_turns for name in GAMES] == [9, 100, 25]
    assert [make_task(name, {"size": 4}).max_turns for name in GAMES] == [16, 16, 16]
    assert [make_task(name, {"turns": 3}).max_turns for name in GAMES] == [3, 3, 3]


PIECES = ["<action>", "</action>", " ", ",", "(", "1", "2", "3", "0", "-", "٣", "a1", "b3", "reveal", "flag", "\ud800"]


@every_game
@both_forms
def test_any_text_is_a_legal_action_or_ends_the_game(name, small):
    task = make_task(name, small=small)
    _, state = task.start(task.records("train")[0], Prompting())

    def check(reply):
        action, feedback = task.parse(state.world, reply), task.step(state, reply)
        if action is None:
            assert (with_signals(feedback), feedback.observation) == ((0, -1, 0, 0, 0), None)
        else:
            assert action in task.legal(state.world.board)
            assert feedback.signals["oracle"] in (0, 1)

    pieces = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
    given(st.text() | pieces | pieces.map("<action>{}</action>".format))(check)()
    for piece in PIECES:
        check(piece * 100_000)
        check(f"<action>{piece * 100_000}</action>")


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("tictactoe", "size", 5),
        ("tictactoe", "simulations", 0),
        ("tictactoe", "opponent", "clever"),
        ("sudoku", "size", 5),
        ("sudoku", "blanks", 70),
        ("sudoku", "oracle_flip", 1.5),
        ("minesweeper", "mines", 16),
        ("minesweeper", "test_size", 0),
        ("minesweeper", "turns", 0),
    ],
)
def test_a_bad_setting_is_named(name, option, value):
    with pytest.raises(UserError, match=option):
        make_task(name, {option: value})
