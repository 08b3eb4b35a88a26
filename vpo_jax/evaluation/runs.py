"""Reads what `vpo train`, `vpo eval` and `vpo search` leave in a folder. The run may still be going."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from vpo_jax.credentials import without_secrets
from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.evaluation.candidates import CandidateRow, read_candidates
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.mixture import of_part
from vpo_jax.evaluation.replies import HEADINGS, Replies
from vpo_jax.evaluation.saving import EARLIER, RESULTS_FORMAT
from vpo_jax.files import read_json
from vpo_jax.store.loading import takes_small_tasks
from vpo_jax.store.logs import read_log, warn_of_missing_steps
from vpo_jax.store.migrations import RUN_FORMAT
from vpo_jax.types import Json, Record

# What results.json says was measured, and how. Earlier releases stored only some of it.
MEASURE = (
    *("task", "task_options", "task_code", "data", "data_checksum", "split", "prompts", "pool", "budget", "search"),
    *("seed", "temperature", "top_k", "top_p", "candidates", "goal", "free_form", "thinking", "dtype"),
    *("max_new_tokens", "max_prompt_tokens", "max_context_tokens"),
)
_LABEL = "model", "endpoint", *MEASURE, "step"


@dataclasses.dataclass(frozen=True)
class Results(Estimates):
    """An evaluation or a search, with its metrics as they were stored."""

    label: Json  # the rest of its results.json
    source: Json | None  # settles which problem a prompt id stands for; None if that was not recorded
    candidates: list[CandidateRow]
    edits: Sequence[Json] = ()  # to the code of the run that it is of, during training
    replies: Replies | None = None
    earlier: Sequence[Path] = ()  # the folders of those that it took the place of


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, or an evaluation or a search on its own. A part that the folder lacks is empty."""

    folder: Path
    format: int | None  # of a training run; None for anything else
    settings: Json  # flat, with dotted names
    history: list[Json]
    progress: dict[int, Estimates]  # the evaluations during training, by step
    samples: list[Json]
    evaluations: dict[str, Results]  # by their folder within this one; "" is the run's own
    searches: dict[str, Results]  # likewise
    parts: Sequence[str] = ()  # of a mixture, each of which is read as a run of its own
    part: str = ""  # its name, if it is one of those

    @property
    def trained(self) -> bool:
        return self.format is not None


def read_runs(folders: Sequence[str | os.PathLike[str]]) -> dict[str, Run]:
    """The runs, each under the shortest end of its path that tells it from the others."""
    if not folders:
        raise UserError("Name at least one run: vpo report RUN... --out=report.html")
    paths = {Path(os.path.abspath(folder)).parts: Path(folder) for folder in folders}
    runs = {}
    for parts, folder in paths.items():
        depth = 1
        while sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        runs[name := Path(*parts[-depth:]).as_posix()] = run = _read_run(folder)
        runs |= {f"{name}/{part}": _read_run(folder, part) for part in run.parts}
    return runs


def read_metrics(run: str | os.PathLike[str]) -> list[Json]:
    """A training run's metrics, a dict for each step so far."""
    folder = Path(run).expanduser()
    if "config" not in _read_document(folder / "config.json", RUN_FORMAT):
        raise UserError(f"{folder} holds no run. Name the --out folder of `vpo train`.")
    history = {line["step"]: line for line in read_log(folder / "metrics.jsonl")}  # A repeated step's last line holds.
    warn_of_missing_steps(folder / "metrics.jsonl", history, max(history, default=0))
    return [history[step] for step in sorted(history)]


def _read_run(folder: Path, part: str = "") -> Run:
    document = _read_document(folder / "config.json", RUN_FORMAT)
    trained = "config" in document  # A model's folder has a config.json too.
    try:
        config, versions = field(document, "config", dict, {}), field(document, "versions", dict, {})
        config = _without_secrets(config)
        code, edits = field(document, "code", dict, {}), field(document, "edits", list, [])
        mixture = field(config, "mixture", dict, {})
        config = config | field(mixture, part, dict) if part else config
    except FieldError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None
    places = {"": folder / "eval" / part if trained else folder}
    steps = sorted(folder.glob("eval-step-*"), key=lambda place: (len(place.name), place.name))
    places |= {place.name: place / part for place in steps}
    for place in sorted(path.parent for path in folder.glob("search*/**/results.json")):
        if (place.name if place.name in mixture else "") == part and place.parent.name != EARLIER:
            places[(place.parent if part else place).relative_to(folder).as_posix().removeprefix("search/")] = place
    found = {name: results for name, place in places.items() if (results := _read_results(place, folder, config))}
    found = {name: dataclasses.replace(results, edits=edits) for name, results in found.items()}
    if not trained and "" not in found:
        problem = "holds no run's config.json and no candidates.jsonl" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name the --out folder of `vpo train`, `vpo eval` or `vpo search`.")

    settings = config if trained else {name: found[""].label[name] for name in _LABEL if name in found[""].label}
    edited = {x["of"]: [edit["after_step"] for edit in edits if edit["of"] == x["of"]] for x in edits}
    history = read_metrics(folder) if trained else []
    progress, samples = _read_progress(folder / "evaluations.jsonl", history), read_log(folder / "samples.jsonl")
    if mixture:
        history = [{"step": line["step"], **of_part(line, part)} for line in history]
        progress = {
            step: Estimates(of_part(x.metrics, part), of_part(x.intervals, part)) for step, x in progress.items()
        }
    return Run(
        folder=folder,
        format=document.get("format") or 1 if trained else None,
        settings=_flatten(settings | {"code": code, "edited_after_step": edited, "versions": versions}),
        history=history,
        progress=progress,
        samples=[sample for sample in samples if sample.get("part", "") == part],
        evaluations={name: results for name, results in found.items() if "search" not in results.label},
        searches={name: results for name, results in found.items() if "search" in results.label},
        parts=() if part else list(mixture),
        part=part,
    )


def _read_results(folder: Path, run: Path, config: Record) -> Results | None:
    path, table = folder / "results.json", folder / "candidates.jsonl"
    stored = _without_secrets(_read_document(path, RESULTS_FORMAT))
    if "metrics" not in stored and not table.is_file():
        return None
    found = _estimates(stored, str(path))
    if "search" in stored:
        budgets = found.ks("solved")
        if not (isinstance(stored["search"], dict) and budgets and budgets == found.ks("tokens")):
            raise UserError(f"{path} lacks a search's settings, `solved@K` or `tokens@K`. Run `vpo search` again.")
    candidates = read_candidates(table) if table.is_file() else []
    try:
        counts = field(stored, "replies", dict, {})
        replies = Replies(*(field(counts, name, int) for name in HEADINGS)) if counts else None
    except FieldError as error:
        raise UserError(f"{path}: {error}") from None
    earlier = sorted((x.parent for x in folder.glob(f"{EARLIER}/*/results.json")), key=lambda x: (len(x.name), x.name))
    source = _source(stored, run, config)
    return Results(found.metrics, found.intervals, stored, source, candidates, replies=replies, earlier=earlier)


def _without_secrets(stored: Record) -> Json:
    """Earlier releases stored the keys among a task's options."""
    return {name: without_secrets(x) if isinstance(x, dict) else x for name, x in stored.items()}


def _source(stored: Record, run: Path, config: Record) -> Json | None:
    """What an evaluation during training does not say of itself is in its run's config."""
    given = {**config, "data": config.get("eval_data") or config.get("data"), **stored}
    unnamed = given["data"] == "python:records" and "pool" not in stored  # Since then, the rows have checksums.
    if given.get("task") is None or unnamed or not (config or "data" in stored):
        return None
    small = takes_small_tasks(run if config else str(given.get("model")))
    source = {name: given.get(name) for name in ("task", "task_options", "data")}
    source |= {"split": given.get("split", "test"), "small": small}
    return source | ({"task_code": stored["task_code"]} if "task_code" in stored else {})


def _read_progress(path: Path, history: Sequence[Record]) -> dict[int, Estimates]:
    """A run of format 1 has its evaluations only in its metrics, and without intervals."""
    lines = {}
    for line in history:
        if metrics := {name.removeprefix("eval/"): x for name, x in line.items() if name.startswith("eval/")}:
            lines[line["step"]] = _estimates({"metrics": metrics}, f"{path.parent}, step {line['step']}")
    lines |= {line["step"]: _estimates(line, f"{path}, step {line['step']}") for line in read_log(path)}
    return {step: lines[step] for step in sorted(lines)}


def _estimates(stored: Record, place: str) -> Estimates:
    try:
        metrics = {name: float(value) for name, value in stored.get("metrics", {}).items() if value is not None}
        intervals = {name: (float(low), float(high)) for name, (low, high) in stored.get("intervals", {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"{place}: 'metrics' must hold numbers, and 'intervals' pairs. Fix or remove it.") from None
    return Estimates(metrics, intervals)


def _read_document(path: Path, newest: int) -> Json:
    document = read_json(path) if path.is_file() else {}
    if isinstance(version := document.get("format"), int) and version > newest:
        raise UserError(f"{path} has format {version}, but this vpo_jax reads up to format {newest}. Upgrade vpo_jax.")
    return document


def _flatten(settings: Record, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in settings.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
