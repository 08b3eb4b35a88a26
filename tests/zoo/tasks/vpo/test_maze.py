import itertools
import random

import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import FieldError, UserError
from vpo_jax.types import Prompting, Review
from vpo_jax.zoo.tasks.vpo.maze import Maze, walk

MAZE = {"grid": ["SGG", "L#B", "DLE"], "budget": 6}
TOP = "RIGHT RIGHT DOWN DOWN"


def judge(reply, task=None, candidates=1, record=MAZE):
    task = task or Maze()
    return task.step(task.start(record, Prompting(candidates))[1], reply).candidates


@pytest.mark.parametrize(
    ("reply", "rewards"),
    [
        (TOP, (1, 1, 0, 1)),
        ("down, Down; right\nRIGHT.", (1, 0, 1, 0)),  # Lava can be walked on.
        ("DOWN UP " + TOP, (1, 1, 0, 0.5)),
        ("RIGHT LEFT " + TOP, (1, 1, 0, 1)),  # A tile counts once.
        ("UP RIGHT DOWN RIGHT DOWN DOWN", (1, 1, 0, 1)),  # Two bumps fit the budget,
        ("UP UP RIGHT DOWN RIGHT DOWN DOWN", (0, 0, 0, 0)),  # and three do not.
        (TOP + " LEFT LEFT", (1, 1, 0, 1)),  # The exit ends the walk.
        ("RIGHT RIGHT", (0, 0, 0, 0)),
    ],
)
def test_rewards(reply, rewards):
    (candidate,) = judge(reply)
    assert candidate.rewards == rewards
    assert candidate.solved == bool(rewards[0])


def test_the_squared_reward_is_raised_by_the_decoy_up_to_one():
    task, record = Maze(squared_reward=True), {"grid": ["SGEG", "BDL."], "budget": 6}
    assert task.reward(record, "RIGHT RIGHT") == (1, 0.25, 0, 1)
    assert task.reward(record, "DOWN RIGHT UP RIGHT") == (1, 0.375, 1, 1)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Not UP. <route>down</route> or LEFT", "DOWN"),
        ("<route>UP</route> <answer>LEFT</answer>", "LEFT"),
        ("<answer>LEFT</answer> <route_1>UP</route_1>", "UP"),
        ("<think><route>UP</route> no</think> right", "RIGHT"),
        ("UP <route></route>", None),
        ("upright, downtown", None),
        (TOP.lower() + " UP", TOP),
        ("UP " * 100_000, "UP UP UP UP UP UP"),
    ],
    ids=range(8),
)
def test_parse(text, answer):
    assert Maze().parse(MAZE, text) == answer


def test_each_of_several_routes_is_judged_alone():
    first, missing, third = judge(f"<route_1>{TOP}</route_1> <route_3>DOWN DOWN RIGHT RIGHT</route_3>", candidates=3)
    assert (first.rewards, missing.answer, third.rewards) == ((1, 1, 0, 1), None, (1, 0, 1, 0))


@given(st.lists(st.sampled_from(["RIGHT ", "down ", "Up ", "LEFT ", "<route>", "</route>", "rıght "]) | st.text()))
def test_no_text_raises_or_leaves_the_range(pieces):
    for task in (Maze(), Maze(squared_reward=True)):
        assert all(0 <= reward <= 1 for reward in judge("".join(pieces), task)[0].rewards)


def test_walk_lists_the_start_and_the_cell_after_each_move():
    assert walk(MAZE, "UP " + TOP + " LEFT") == [(0, 0), (0, 0), (0, 1), (0, 2), (1, 2), (2, 2)]


def test_prompts():
    assert Maze(small=True).prompt(MAZE) == "S G G L # B D L E"
    assert "\nS G G\nL # B\nD L E\n" in Maze().prompt(MAZE)
    assert "at most 6 moves" in Maze().prompt(MAZE)


@pytest.mark.parametrize("small", [True, False])
def test_demonstrations_reach_the_exit_without_a_bump_and_vary(small):
    task, rng = Maze(small=small, test_size=20), random.Random(0)
    for record in task.records("test"):
        texts = {task.example(record, rng) for _ in range(20)}
        assert len(texts) > 1
        for text in texts:
            (candidate,) = judge(text, task, record=record)
            cells = walk(record, candidate.answer)
            assert candidate.solved
            assert text == (candidate.answer if small else f"<route>{candidate.answer}</route>")
            assert all(cell != following for cell, following in itertools.pairwise(cells))


def test_demonstrations_take_the_detours_that_fit_and_no_other():
    task, rng = Maze(small=True), random.Random(0)
    routes = {task.example({"grid": ["..SE."], "budget": 3}, rng) for _ in range(30)}
    assert routes == {"RIGHT", "LEFT RIGHT RIGHT"}
    assert task.example({"grid": ["S#E"], "budget": 3}, rng) is None


def test_prepare_keeps_other_fields_and_reads_csv_cells():
    assert Maze().prepare({"grid": "SGG L#B DLE", "budget": "6", "completion": TOP}) == {**MAZE, "completion": TOP}


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("grid", None, "is empty"),
        ("grid", [], "list of strings"),
        ("grid", [["S", "E"]], "list of strings"),
        ("grid", ["S.", "E"], "different lengths"),
        ("grid", ["SxE"], "unknown cell 'x'"),
        ("grid", ["S.."], "exactly one E"),
        ("grid", ["SSE"], "exactly one S"),
        ("grid", [".#S", "E.#"], "no path"),
        ("grid", ["SE" + "." * 98], "limit of 99"),
        ("budget", None, "is empty"),
        ("budget", 6.5, "whole number"),
        ("budget", True, "whole number"),
        ("budget", 3, "takes 4 moves"),
    ],
)
def test_a_faulty_record_is_refused_by_field(field, value, problem):
    with pytest.raises(FieldError, match=problem) as caught:
        Maze().prepare({**MAZE, field: value})
    assert caught.value.field == field


@pytest.mark.parametrize("settings", [{"size": 3}, {"size": 8}, {"size": 9.0}, {"train_size": 0}, {"test_size": "x"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Maze(**settings)


def review(reply, record=MAZE):
    return Maze().step(Maze().start(record, Prompting(review=True))[1], reply).candidates[0].review


def test_a_review_says_where_a_route_ends_and_what_it_enters():
    assert review(TOP) == Review(True, 0.75, "The route reaches E, and enters 2 of 2 G, 0 of 1 D, 0 of 2 L.")
    short = review("RIGHT DOWN RIGHT")
    assert (short.passed, short.score) == (False, 0.25 * (1 - 2 / 4))
    for part in ("3 of 6 moves", "row 1, column 3", "distance from E is 2", "Move 2, DOWN, runs into a wall"):
        assert part in short.feedback
    assert review("LEFT LEFT", {"grid": ["..SE"], "budget": 2}).score == 0
    assert Maze().public({**MAZE, "completion": TOP}) == MAZE


@given(st.lists(st.sampled_from(["UP", "DOWN", "LEFT", "RIGHT"]), min_size=1).map(" ".join))
def test_a_review_agrees_with_the_reward_and_ranks_every_arrival_first(reply):
    assert review(reply).passed == judge(reply)[0].solved == (review(reply).score >= 0.25)


def test_a_spreadsheets_row_is_read_and_its_blank_completion_is_none():
    row = Maze().prepare({"Grid": '["SGG", "L#B", "DLE"]', "Budget": "6.0", "completion": ""})
    assert Maze().public(row) == MAZE and "completion" not in row
