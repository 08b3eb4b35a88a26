"""TextArena's games, alone or against a given opponent."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from vpo_jax.config.fields import Count
from vpo_jax.errors import UserError, import_extra
from vpo_jax.tasks.environment import Move
from vpo_jax.types import Record, Value
from vpo_jax.user_file import UserFile
from vpo_jax.zoo.tasks.suites.common import OwnRandom, SeededGame, Settings, blamed, captured, read_settings


@dataclasses.dataclass
class _Match:
    env: Value
    random: OwnRandom
    seat: int  # the policy's player
    done: bool = False
    invalid: bool = False  # an invalid move of the policy's ended the game

    def close(self) -> None:
        """A game holds nothing but memory. Its own `close` gives the rewards."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextArena(SeededGame):
    """Records are `{"seed": 0}`. The seed also picks the policy's seat."""

    name: ClassVar[str] = "textarena"
    objectives: ClassVar[Sequence[str]] = ("reward",)
    default_turns: ClassVar[int] = 40  # for a game without a limit of its own

    game: str = "GuessTheNumber-v0"  # its id in TextArena
    settings: Settings = ""  # the game's keyword arguments
    opponent: str | Callable[[str], str] | None = None  # from an observation to an action, or "file.py:name" of that
    players: Count | None = None  # by default 1, or 2 with an opponent, who takes all other seats

    def __post_init__(self) -> None:
        super().__post_init__()
        self._file: tuple[UserFile, str] | None
        self._game_turns: int
        object.__setattr__(self, "_file", captured(self.opponent, "opponent"))
        object.__setattr__(self, "replayable", self.opponent is None)
        if (self._players > 1) != callable(self._opponent) or (self._players == 1 and self.opponent is not None):
            raise UserError("A game of several players needs --task_options=opponent=file.py:name, and no other does.")
        games = import_extra("textarena", "textarena").envs.registration.ENV_REGISTRY
        if self.game not in games:
            similar = [name for name in games if name.lower().startswith(self.game.lower()[:4]) and name[-3:] == "-v0"]
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "Give an id such as GuessTheNumber-v0."
            raise UserError(f"TextArena has no game {self.game!r}. {hint}")
        remedy = "Check the task options settings, players and opponent. "
        remedy += "Word games need NLTK's data: see docs/catalogues/tasks.md."
        with blamed(f"TextArena cannot start {self.game} for {self._players} player(s)", remedy):
            limit = self._make(0).env.state.max_turns
        object.__setattr__(self, "_game_turns", 2 * limit if limit else self.default_turns)  # A move may be retried.

    @property
    def max_turns(self) -> int:
        return self.turns or self._game_turns

    def reset(self, record: Record) -> tuple[_Match, str]:
        match = self._make(record["seed"])
        with match.random:
            self._let_others_play(match)
        return match, self._news(match)

    def act(self, world: _Match, action: str) -> Move:
        with world.random:
            if not world.done:  # An opponent may have ended it before the first turn.
                world.done = world.env.step(action)[0]
            self._let_others_play(world)
            if not world.done:
                return Move(world, self._news(world))
            rewards, info = world.env.close()
        reward, world.invalid = float(rewards[world.seat]), bool(info[world.seat]["invalid_move"])
        # An episode that runs out of turns earns 0. A loss must earn no less, or the policy would learn to stall.
        scaled = max(reward if self._players == 1 else (reward + 1) / 2, 0)
        return Move(world, done=True, success=reward >= 1 and not world.invalid, rewards={"reward": scaled})

    def figures(self, world: _Match) -> Mapping[str, float]:
        return {"finished": world.done, "invalid_ending": world.invalid}

    @property
    def _players(self) -> int:
        return self.players or 1 + (self.opponent is not None)

    @property
    def _opponent(self) -> Value:
        return self._file[0].get(self._file[1]) if self._file else self.opponent

    def _make(self, seed: int) -> _Match:
        with (own := OwnRandom(seed)):
            env = import_extra("textarena", "textarena").make(self.game, **read_settings(self.settings))
            env.reset(num_players=self._players, seed=seed)
        return _Match(env, own, seed % self._players)

    def _let_others_play(self, match: _Match) -> None:
        while not match.done and match.env.state.current_player_id != match.seat:
            match.done = match.env.step(self._opponent(match.env.get_observation()[1]))[0]

    def _news(self, match: _Match) -> str:
        """The messages since the policy's last turn. TextArena's wrappers would repeat what the chat already holds."""
        state = match.env.state
        messages, state.observations[match.seat] = state.observations[match.seat], []
        others = {x: f"[{state.role_mapping.get(x, f'Player {x}')}] " for x in range(self._players) if x != match.seat}
        lines = (
            others.get(sender, "") + text
            for sender, text, kind in messages
            # Some games log the action with their arguments out of order, so that the player's number is the text.
            if isinstance(text, str) and (sender != match.seat or kind.name != "PLAYER_ACTION")
        )
        return "\n".join(lines).strip() or "It is your turn."
