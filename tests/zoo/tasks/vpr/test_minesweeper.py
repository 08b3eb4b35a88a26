import itertools
import random

import numpy as np
import pytest

from tests.zoo.tasks.episodes import with_signals
from vpo_jax.errors import FieldError
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpr.minesweeper import Minesweeper, count_layouts

RECORD = {"grid": ["*.*.", "....", "....", "...*"], "start": [1, 2]}


def every_layout(size, mines):
    """Mines and clues, each [layouts, cells]."""
    chosen = np.array(list(itertools.combinations(range(size**2), mines)))
    layouts = np.zeros((len(chosen), size**2), np.int8)
    np.put_along_axis(layouts, chosen, 1, axis=1)
    padded = np.pad(layouts.reshape(-1, size, size), ((0, 0), (1, 1), (1, 1)))
    blocks = sum(padded[:, i : i + size, j : j + size] for i in range(3) for j in range(3))
    return layouts, np.where(layouts, -1, blocks.reshape(layouts.shape))


@pytest.mark.parametrize(("size", "mines", "opening"), [(4, 3, "random"), (5, 5, "centre"), (5, 5, "random")])
def test_the_posterior_and_the_oracle_agree_with_enumeration_of_every_layout(size, mines, opening):
    task, rng = Minesweeper(size=size, mines=mines, opening=opening), random.Random(0)
    layouts, clues = every_layout(size, mines)
    guesses = flags = 0
    for record in task.records("train")[:40]:
        world, _ = task.reset(record)
        done = False
        while not done:
            seen = world.board.seen
            shown = [i for i, sign in enumerate(seen) if sign.isdigit()]
            fitting = layouts[(clues[:, shown] == [int(seen[i]) for i in shown]).all(axis=1)]
            mined = {i: int(count) for i, count in enumerate(fitting.sum(axis=0)) if i not in shown}
            assert count_layouts(seen.replace("F", "."), mines) == (len(fitting), mined)
            for action in task.legal(world.board):
                wanted = len(fitting) if action.kind == "flag" else min(mined.values())
                assert task.oracle(world, action) == (mined[action.cell] == wanted)
            guesses, flags = guesses + (min(mined.values()) > 0), flags + ("F" in seen)
            move = task.act(world, task.parse(world, task.script(world, rng, 0.05)))
            world, done = move.world, move.done
    assert guesses and flags


def test_the_papers_game_opens_a_safe_centre_block():
    task = Minesweeper()
    for record in task.records("test")[:50]:
        seen = task.reset(record)[0].board.seen
        assert "".join(record["grid"]).count("*") == 5
        assert seen[12] == "0" and (seen[6:9] + seen[11:14] + seen[16:19]).isdigit()


def last(*actions, record=RECORD):
    task = Minesweeper(size=4)
    _, state = task.start(task.prepare(record), Prompting())
    for action in actions:
        state = (feedback := task.step(state, f"<action>{action}</action>")).state
    return feedback


@pytest.mark.parametrize(
    ("actions", "success", "oracle", "over"),
    [
        (["reveal 4 1"], 0, 1, False),
        (["reveal 4 4"], 0, 1, True),  # a best guess that hits a mine
        (["reveal 1 1"], 0, 0, True),
        (["flag 1 1"], 0, 0, True),  # a mine, but not a certain one
        (["reveal 1 2"], 0, -1, True),
        (["reveal 4 1", "Flag 1, 1"], 0, 1, False),
        (["reveal 4 1", "flag 1 1", "flag 1 1"], 0, -1, True),
        (["reveal 4 1", "flag 1 1", "reveal 1 1"], 0, -1, True),
        (["reveal 4 1", "reveal 1 4", "reveal 2 4", "reveal 3 4"], 1, 1, True),
    ],
)
def test_rules(actions, success, oracle, over):
    feedback = last(*actions)
    assert (*with_signals(feedback)[:2], feedback.observation is None) == (success, oracle, over)


def test_a_zero_opens_its_neighbours():
    feedback = last("reveal 4 1")
    rows = ["row 1: . 2 . .", "row 2: 1 2 1 .", "row 3: 0 0 1 .", "row 4: 0 0 1 ."]
    assert feedback.observation.splitlines()[2:] == rows
    assert feedback.metrics["completion"] == 10 / 13


def test_a_record_reads_alike_from_csv_cells():
    task = Minesweeper(size=4)
    assert task.prepare({"grid": " ".join(RECORD["grid"]), "start": "[1, 2]"}) == task.prepare(RECORD)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"grid": ["*."]}, "4 rows of 4"),
        ({"grid": ["*.x."] * 4}, "for each mine"),
        ({"grid": ["...."] * 3 + ["...*"]}, "is won"),
        ({"start": [1, 1]}, "is a mine"),
        ({"start": [0, 1]}, "from 1 to 4"),
    ],
)
def test_a_bad_record_is_refused(change, problem):
    with pytest.raises(FieldError, match=problem):
        Minesweeper(size=4).prepare(RECORD | change)
