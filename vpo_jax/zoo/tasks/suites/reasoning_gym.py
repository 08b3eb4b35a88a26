"""reasoning-gym's generated problems. Its scorers `eval` the answer, so they run in the sandbox."""

import atexit
import base64
import dataclasses
import functools
import itertools
import json
import math
import os
import pickle
import random
import subprocess
import sys
from collections.abc import Sequence
from typing import ClassVar

import cloudpickle

from vpo_jax.config.fields import Count
from vpo_jax.data.fields import field, own_completion, raw_field
from vpo_jax.errors import FieldError, NoVerdictError, UserError, check_choice, import_extra
from vpo_jax.sandbox.runner import Sandbox
from vpo_jax.tasks.base import draw_distinct
from vpo_jax.tasks.parsing import after_reasoning, last_element
from vpo_jax.types import Json, Record, Split, Value
from vpo_jax.zoo.tasks.program import SandboxedTask
from vpo_jax.zoo.tasks.suites.common import OwnRandom, Settings, blamed, read_settings

_CHUNK = 100  # entries in one data set. Some make all of theirs at once.
_ENTRY = ("question", "answer", "metadata")
_GENERATE = (
    "import pickle, sys; sys.path[:] = sys.argv[1:]; out, sys.stdout = sys.stdout.buffer, sys.stderr; "
    "pickle.dump(pickle.load(sys.stdin.buffer)(), out)"
)
_PRELOAD = "import _sandbox.gym_scorer as scorer; scorer.load({!r})"
_SCORE = "from _sandbox.gym_scorer import score"
_sandboxes: dict[str, Sandbox] = {}  # by the task's settings. One serves all answers, since imports take seconds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReasoningGym(SandboxedTask):
    """Records are reasoning-gym's entries: `{"question", "answer", "metadata": {"source_dataset", ...}}`."""

    name: ClassVar[str] = "reasoning_gym"

    datasets: tuple[str, ...] = ("chain_sum",)  # They take turns.
    settings: Settings = ""  # Each goes to the data sets that have a setting of its name.
    train_size: Count = 2000
    test_size: Count = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        known = {x.name for name in self.datasets for x in dataclasses.fields(_config_class(name))} - {"seed", "size"}
        for name in read_settings(self.settings):
            check_choice(f"setting of {'+'.join(self.datasets)}:", name, sorted(known))
        for name in self.datasets:
            self._dataset(name)

    def records(self, split: Split) -> Sequence[Record]:
        """Some generators draw from sets, so a process with a fixed hash seed makes the same records on every host."""
        made = subprocess.run(
            [sys.executable, "-c", _GENERATE, *map(os.path.abspath, sys.path)],
            input=cloudpickle.dumps(functools.partial(self._generate, split)),
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONHASHSEED": "0"},
            check=True,
        )
        records: list[Record] | UserError = pickle.loads(made.stdout)
        if isinstance(records, UserError):
            raise records
        return records

    def prepare(self, record: Record) -> Record:
        metadata, answer = field(record, "metadata", dict), raw_field(record, "answer")
        if (name := metadata.get("source_dataset")) not in self.datasets:
            fix = f"Pass --task_options=datasets={name or 'NAME'}, with + between several."
            raise FieldError("metadata.source_dataset", f"is {name!r}, which is not among the task's data sets. {fix}")
        entry = field(record, "question", str), None if answer is None else str(answer), metadata
        return {**dict(zip(_ENTRY, entry, strict=True)), **own_completion(record)}

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("score",)

    def prompt(self, record: Record) -> str:
        request = "" if self.small else "\n\nPut your final answer, and nothing else, between <answer> and </answer>."
        return f"{record['question'].strip()}{request}"

    def parse(self, record: Record, text: str) -> str | None:
        return last_element(after_reasoning(text), "answer") or None

    def example(self, record: Record, rng: random.Random) -> str | None:
        return None if record["answer"] is None else f"<answer>{record['answer']}</answer>"

    def load(self) -> None:
        try:
            self._sandbox().run([""], b"")
        except NoVerdictError as error:
            raise UserError(f"Cannot load reasoning-gym, which must be installed in site-packages: {error}") from error

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        """An answer that makes the scorer fail is wrong. If the record's own answer does so too, that is a failure."""
        score = self._run_scorer(record, answer)
        if score is None and self._run_scorer(record, record["answer"] or "") is None:
            raise RuntimeError(f"on the record's own answer, reasoning-gym's scorer {self._sandbox().fault}")
        return (score or 0.0,)

    def _own_settings(self, name: str) -> Json:
        fields = {x.name for x in dataclasses.fields(_config_class(name))}
        return {key: value for key, value in read_settings(self.settings).items() if key in fields}

    def _dataset(self, name: str, seed: int = 0) -> Value:
        with blamed(f"reasoning-gym refuses the settings of {name}", "Correct the task option settings."), OwnRandom(0):
            return _package().create_dataset(name, seed=seed, size=_CHUNK, **self._own_settings(name))

    def _generate(self, split: Split) -> list[Record] | UserError:
        count, names = self.test_size if split == "test" else self.train_size, list(dict.fromkeys(self.datasets))
        try:
            drawn = [self._draw(name, split, len(range(i, count, len(names)))) for i, name in enumerate(names)]
        except UserError as error:
            return error
        return [record for row in itertools.zip_longest(*drawn) for record in row if record]

    def _draw(self, name: str, split: Split, count: int) -> list[Record]:
        chunks = (self._dataset(name, seed) for seed in itertools.count(0, _CHUNK))  # An entry's seed adds its index.
        entries = (dataset[index] for dataset in chunks for index in range(len(dataset)))

        def draw() -> Record:
            entry = next(entries)
            return {**entry, "metadata": {**entry["metadata"], "source_dataset": name}}

        with blamed(f"reasoning-gym cannot generate {name}", "Change the task option settings."), OwnRandom(0):
            records = draw_distinct(draw, "question", split, count)
        if count and not records:
            raise UserError(f"With these settings, {name} has too few problems for a {split} split. Widen them.")
        return records

    def _sandbox(self) -> Sandbox:
        if (key := repr(self)) in _sandboxes and _sandboxes[key].broken:
            _sandboxes.pop(key).__exit__()
        if key not in _sandboxes:
            modules = {name: _package().factory.DATASETS[name][0].__module__ for name in self.datasets}
            wanted = {name: (module, self._own_settings(name)) for name, module in modules.items()}
            _sandboxes[key] = self.sandbox(preload=_PRELOAD.format(pickle.dumps(wanted)))
        return _sandboxes[key]

    def _run_scorer(self, record: Record, answer: str) -> float | None:
        entry = base64.b64encode(pickle.dumps({key: record[key] for key in _ENTRY})).decode()  # JSON would lose types.
        run = self._sandbox().call([_SCORE], "score", f"{json.dumps(answer)}\n{json.dumps(entry)}".encode())
        # A score of NaN, as an answer such as "nan" may get, would leave the reply unscored.
        return score if run.ending == "ok" and math.isfinite(score := float(run.output)) else None


def _package() -> Value:
    return import_extra("reasoning_gym", "reasoning-gym")


def _config_class(name: str) -> Value:
    registered = _package().factory.DATASETS
    check_choice("reasoning-gym data set", name, sorted(registered.keys() - {"composite"}))
    return registered[name][1]


@atexit.register
def _close_sandboxes() -> None:
    while _sandboxes:
        _sandboxes.popitem()[1].__exit__()
