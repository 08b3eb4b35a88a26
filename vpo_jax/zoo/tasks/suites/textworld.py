"""TextWorld's games, generated or the user's own. The engine's winning plan is the oracle and the script."""

import contextlib
import dataclasses
import functools
import random
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import ClassVar, NamedTuple

import filelock

from vpo_jax.config.fields import Count
from vpo_jax.data.fields import field, has_field
from vpo_jax.errors import FieldError, UserError, import_extra, warn_once
from vpo_jax.files import cache_folder
from vpo_jax.tasks.environment import Move
from vpo_jax.types import Record, Value
from vpo_jax.zoo.tasks.suites.common import Games, OwnRandom, SeededGame

_INFOS = ("admissible_commands", "description", "policy_commands")
_STATUS_LINE = re.compile(r"\n>[^\n]*\s*$")
_PLAIN = re.compile(r"(?!.*\bthen\b)[a-z0-9' -]{1,100}")
_QUEST_TRIES = 20


class _Shape(NamedTuple):
    rooms: int
    objects: int
    quest_length: int


@dataclasses.dataclass
class _Play:
    env: Value
    state: Value  # TextWorld's
    first_plan: int  # the length of the winning plan at the start

    @property
    def plan(self) -> list[str]:
        return list(self.state["policy_commands"])

    def close(self) -> None:
        self.env.close()


@dataclasses.dataclass
class _Command:
    """An action. It runs once, when the oracle first asks for the state after it."""

    text: str
    play: _Play

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def after(self) -> Value:
        return self.play.env.step(self.text)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextWorld(SeededGame):
    """Records are `{"seed": 0}` for a generated game, or `{"game": "path/to/game.z8"}`."""

    name: ClassVar[str] = "textworld"
    replayable: ClassVar[bool] = True

    rooms: Count = 3
    objects: Count = 6
    quest_length: Count = 3  # the commands that the quest takes
    admissible: bool = True  # each observation lists the commands that are possible
    train_size: Games = 200
    test_size: Games = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        self.load()

    def load(self) -> None:
        _textworld()

    @property
    def max_turns(self) -> int:
        return self.turns or max(self.default_turns, 4 * self.quest_length)

    def prepare(self, record: Record) -> Record:
        if not has_field(record, "game"):
            return super().prepare(record)
        path = Path(field(record, "game", str)).expanduser().resolve()
        if path.suffix != ".z8" or not path.is_file() or not path.with_suffix(".json").is_file():
            raise FieldError("game", f"is {path}. Name a .z8 file from `tw-make`, with its .json file beside it.")
        return {"game": str(path)}

    def instructions(self, record: Record) -> str:
        return "You are playing a text adventure. Write one command in each reply, like this: <action>look</action>"

    def opening(self, record: Record) -> str:
        return _opening(self._game_file(record), self.admissible)

    def reset(self, record: Record) -> tuple[_Play, str]:
        return _start(self._game_file(record), self.admissible)

    def parse(self, world: _Play, reply: str) -> _Command | None:
        """One command with a verb of the game's. The interpreter's own would write files, undo, or show the state."""
        text = " ".join((super().parse(world, reply) or "").lower().split()).removesuffix(".")
        known = text in map(str.lower, world.state["admissible_commands"])
        return _Command(text, world) if known or (_PLAIN.fullmatch(text) and _has_verb(world, text)) else None

    def refuse(self, world: _Play) -> Move:
        verbs = ", ".join(world.state["verbs"])
        return Move(world, f"Write one command in <action></action>, which starts with one of: {verbs}.")

    def oracle(self, world: _Play, action: _Command) -> float:
        """Whether the command shortens the winning plan, in whatever words."""
        plan = action.after["policy_commands"]
        return float(action.after["won"] or 0 < len(plan) < len(world.plan))

    def act(self, world: _Play, action: _Command) -> Move:
        state = world.state = action.after
        return Move(world, _observe(state, state.feedback, self.admissible), state["done"], state["won"])

    def progress(self, world: _Play) -> float:
        return world.first_plan - len(world.plan) if world.plan or world.state["won"] else 0

    def figures(self, world: _Play) -> Mapping[str, float]:
        return {"game_score": (world.state["score"] or 0) / (world.state["max_score"] or 1)}

    def script(self, world: _Play, rng: random.Random, noise: float) -> str:
        errs = not world.plan or rng.random() < noise
        return f"<action>{rng.choice(world.state['admissible_commands']) if errs else world.plan[0]}</action>"

    def _game_file(self, record: Record) -> str:
        shape = _Shape(self.rooms, self.objects, self.quest_length)
        return str(record["game"] if "game" in record else _generated(shape, record["seed"]))


def _textworld() -> ModuleType:
    return import_extra("textworld", "textworld")


def _has_verb(play: _Play, text: str) -> bool:
    return text.split()[0] in play.state["verbs"]


def _start(path: str, admissible: bool) -> tuple[_Play, str]:
    textworld = _textworld()
    with contextlib.ExitStack() as stack:
        env = textworld.start(path, textworld.EnvInfos(**dict.fromkeys(_INFOS, True)))
        stack.callback(env.close)
        env.seed(1)
        state = env.reset()
        text = _observe(state, f"{state['objective']}\n\n{state['description']}", admissible)  # without the banner
        stack.pop_all()
    return _Play(env, state, len(state["policy_commands"])), text


@functools.cache
def _opening(path: str, admissible: bool) -> str:
    play, text = _start(path, admissible)
    play.close()
    return text


def _observe(state: Value, text: str, admissible: bool) -> str:
    text = re.sub(r"\n\s*\n", "\n\n", _STATUS_LINE.sub("", text)).strip()
    return f"{text}\n\nYou can: {'; '.join(state['admissible_commands'])}" if admissible else text


def _generated(shape: _Shape, seed: int) -> Path:
    """Compiles a game, unless the cache has it."""
    textworld = _textworld()
    folder = cache_folder() / "textworld" / "-".join(map(str, (textworld.__version__, *shape)))
    if not (game := folder / f"{seed}.z8").exists():
        warn_once(f"Each TextWorld game takes a few seconds to compile at its first use. They are kept in {folder}.")
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not game.exists():
                made = Path(_make(shape, seed, Path(scratch, game.name)))
                made.with_suffix(".json").replace(game.with_suffix(".json"))
                made.replace(game)
    return game


def _make(shape: _Shape, seed: int, path: Path) -> str:
    """Some maps allow no quest of the length, so a seed has several tries."""
    textworld, rng = _textworld(), random.Random(seed)
    for _ in range(_QUEST_TRIES):
        options = textworld.GameOptions()
        options.nb_rooms, options.nb_objects, options.quest_length = shape
        options.seeds, options.path = rng.getrandbits(32), str(path)
        with contextlib.suppress(textworld.generator.QuestGenerationError), OwnRandom(seed):
            return str(textworld.make(options)[0])
    raise UserError(f"TextWorld finds no quest for {shape._asdict()}. Lower quest_length, or raise rooms.")
