"""Demonstrations from a candidate table: what a search has found, for `sft` to learn."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vpo_jax.config.fields import Options
from vpo_jax.config.settings import TrainConfig
from vpo_jax.credentials import restore
from vpo_jax.data.fields import convert
from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt, problem_checksum, read_candidates
from vpo_jax.evaluation.metrics import objective_matrix
from vpo_jax.evaluation.plan import inherited_options
from vpo_jax.evaluation.reward_geometry import on_pareto_front
from vpo_jax.files import read_json
from vpo_jax.store.resume import stored_run
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.records import open_records
from vpo_jax.types import Json, Record, Split
from vpo_jax.user_file import LABEL

_log = logging.getLogger(__name__)


def with_source_of_table(config: TrainConfig) -> TrainConfig:
    """The config, with the task and the data that the table was made on where it names none."""
    label = _label(config)
    own: Json = {name: label.get(name) for name in ("task", "data") if getattr(config, name) is None}
    for name in (name for name, value in own.items() if str(value).startswith(LABEL)):
        raise UserError(f"The table {config.table} was made on a Python object. Pass the same as `{name}`.")
    options = config.task_options
    if "task" in own:
        options = restore(inherited_options(label.get("task_options"), options or None), None)
    return dataclasses.replace(config, **own, task_options=options or None)


def table_records(config: TrainConfig, task: Task) -> list[Record]:
    """A copy of a record for each candidate that is taken, with that candidate as its `completion`."""
    if not isinstance(task, SingleTurnTask):
        raise UserError(f"sft learns single answers from a table, and {task.name!r} takes turns. Leave out --table.")
    label = _label(config)
    split: Split = label.get("split", "test") if label else "train"
    # Evaluation refuses a run's training file, but takes a task's or a data set's test split to be unseen.
    if split == "test" and not is_training_data(config.data, config.data) and not stored_run(config):
        raise UserError(
            f"The table {config.table} holds the test problems, on which this run would later be evaluated as if it "
            "had not seen them. Make the table with --split=train."
        )
    records, pools = open_records(task, config.data, split), by_prompt(read_candidates(_file(config)))
    taken, empty = list[Record](), 0
    for prompt, pool in pools.items():
        if not prompt.isdecimal() or int(prompt) >= len(records):
            raise UserError(
                f"The table's prompt_id {prompt!r} is not the number of one of the {len(records)} records. "
                "Pass the --task, --task_options and --data that the table was made with."
            )
        floors = dict(zip(task.dimensions(record := records[int(prompt)]), task.floors(record), strict=True))
        if floors.keys() != pool[0].rewards.keys():
            raise UserError(
                f"The table's prompt {prompt} has the rewards {list(pool[0].rewards)}, but that record has "
                f"{list(floors)}. Pass the --task, --task_options and --data that the table was made with."
            )
        if pool[0].problem not in (None, problem_checksum(record)):
            raise UserError(
                f"Record {prompt} is not the one that the table's prompt {prompt} answers. Pass the --task, "
                "--task_options and --data that the table was made with, as they were then."
            )
        useful = [x for x in pool if x.parsed and x.text and any(v > floors[d] for d, v in x.objectives.items())]
        chosen = (_front(useful) if config.table_front else [_best(useful, config.table_weights)]) if useful else []
        taken += [{**record, "completion": row.text} for row in chosen]
        empty += not useful
    if not taken:
        raise UserError(f"No candidate in {config.table} has a text and a reward. Search longer, or train with RL.")
    if empty:
        _log.warning("%d of the table's %d prompts have no rewarded candidate, and are left out.", empty, len(pools))
    return taken


def _file(config: TrainConfig) -> Path:
    path = Path(config.table or "").expanduser()
    return path / "candidates.jsonl" if path.is_dir() else path


def _label(config: TrainConfig) -> Json:
    """What `eval` and `search` write beside a table."""
    path = _file(config)
    beside = path.with_name("results.json")
    return read_json(beside) if path.name == "candidates.jsonl" and beside.is_file() else {}


def _best(pool: Sequence[CandidateRow], weights: Options | None) -> CandidateRow:
    """Of candidates that tie under the weights, the one with the highest score of its own."""
    for name in weights or {}:
        check_choice("objective in --table_weights:", name, pool[0].objectives)
    given = {name: convert(x, float, f"table_weights.{name}") for name, x in (weights or {}).items()}
    return max(pool, key=lambda row: (round(sum(x * row.rewards[name] for name, x in given.items()), 9), row.score))


def _front(pool: Sequence[CandidateRow]) -> list[CandidateRow]:
    """One candidate for each reward vector that no other matches in every objective and beats in one."""
    points, firsts = np.unique(objective_matrix(pool)[1], axis=0, return_index=True)
    return [pool[i] for i in sorted(firsts[on_pareto_front(points)])]
