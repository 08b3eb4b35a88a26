"""Only games without NLTK are used, since the others download its data when they are imported."""

import random

import pytest

from tests.zoo.tasks.episodes import play
from vpo_jax.errors import UserError
from vpo_jax.tasks.registry import make_task

textarena = pytest.importorskip("textarena")
OPPONENT = """
import re, threading
LOCK = threading.Lock()  # cannot be pickled
def first_free(observation):
    return re.findall(r"\\[\\d\\]", observation.rpartition("Available Moves")[2])[0]
"""


def reference(game, seed, moves):
    """The game's messages after each move, and its reward, from the package alone."""
    env = textarena.make(f"{game}-raw")
    env.reset(num_players=1, seed=seed)
    seen = []
    for move in moves:
        seen.append("\n".join(text for sender, text, _ in env.get_observation()[1] if sender != 0).strip())
        if env.step(move)[0]:
            return [*seen, None], env.close()[0][0]
    return seen, 0


@pytest.mark.parametrize("seed", range(3))
def test_an_episode_is_the_packages_own(seed):
    task, moves = make_task("textarena"), [f"[{number}]" for number in range(1, 21)]
    seen, reward = reference("GuessTheNumber-v0", seed, moves)
    played = play(task, {"seed": seed}, [f"<think>[20]</think>{move}" for move in moves])
    assert played.observations == seen and sum(played.rewards["reward"]) == reward
    assert played.solved == (reward == 1) == (seed > 0)


def test_invalid_moves_end_a_game_with_its_partial_reward():
    moves = ["[1]", "[1]", "[1]"]
    played, (_, reward) = play(make_task("textarena"), {"seed": 0}, moves), reference("GuessTheNumber-v0", 0, moves)
    assert "invalid move" in played.observations[2] and played.rewards["reward"] == [0, 0, reward] and 0 < reward < 1
    assert not played.solved and played.metrics == {"finished": 1, "invalid_ending": 1}


def test_a_game_that_logs_actions_wrongly_still_plays():
    played = play(make_task("textarena", {"game": "Countdown-v0"}), {"seed": 0}, ["[0 1 +]"])
    assert "Current progress" in played.observations[1] and "PLAYER_ACTION" not in played.observations[1]


def test_interleaved_games_keep_their_own_randomness_and_leave_ours_alone():
    task, moves = make_task("textarena", {"game": "2048-v0"}), ["[up]", "[left]", "[down]", "[right]"] * 2
    expected = [reference("2048-v0", seed, [*moves, "[up]"])[0] for seed in (1, 2)]
    random.seed(7)
    worlds, seen = zip(*((world, [text]) for world, text in (task.reset({"seed": x}) for x in (1, 2))), strict=True)
    ours = []
    for move in moves:
        for world, texts in zip(worlds, seen, strict=True):
            texts.append(task.act(world, move).observation)
            ours.append(random.random())
    alone = random.Random(7)
    assert list(seen) == expected and ours == [alone.random() for _ in ours]


def test_two_players_against_an_opponent(tmp_path):
    (tmp_path / "rival.py").write_text(OPPONENT)
    task = make_task("textarena", {"game": "TicTacToe-v0", "opponent": f"{tmp_path}/rival.py:first_free"})
    won = play(task, {"seed": 0}, ["6", "7", "8"])
    assert won.solved and won.rewards["reward"] == [0, 0, 1] and "[Player 1] [0]" in won.observations[1]
    lost = play(task, {"seed": 1}, ["8", "7"])
    assert "You are Player 1" in lost.observations[0] and lost.observations[-1] is None
    assert not lost.solved and lost.rewards["reward"] == [0, 0]
    assert play(task, {"seed": 0}, ["4", "1", "6", "5", "8"]).rewards["reward"][-1] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "Mastermind"}, "Did you mean Mastermind-v0"),
        ({"game": "TicTacToe-v0"}, "has to be 2.*opponent"),
        ({"game": "TicTacToe-v0", "players": 2}, "needs --task_options=opponent"),
        ({"settings": "size=3"}, "unexpected keyword argument 'size'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        make_task("textarena", options)


def test_settings_reach_the_game_and_the_splits_share_no_seed():
    task = make_task("textarena", {"settings": "max_number=5+max_turns=3"})
    assert "between 1 and 5" in task.reset({"seed": 0})[1] and task.max_turns == 6
    assert len({record["seed"] for split in ("train", "test") for record in task.records(split)}) == 2200
