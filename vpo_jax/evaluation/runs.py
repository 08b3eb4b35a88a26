"""Reads what `vpo train`, `vpo eval` and `vpo search` leave in a folder. The run may still be going."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.evaluation.candidates import CandidateRow, read_candidates
from vpo_jax.evaluation.metrics import summarize

_FORMAT = 1
_LABEL = "model", "task", "task_options", "data", "temperature", "search"


@dataclasses.dataclass(frozen=True)
class Search:
    """What `vpo search` found."""

    strategy: str
    stop: str
    problems: str  # equal for searches on the same problems
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, or an evaluation or a search on its own. A part that the folder lacks is empty."""

    folder: Path
    trained: bool
    settings: dict[str, Any]  # flat, with dotted names
    history: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    candidates: list[CandidateRow]
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    searches: dict[str, Search]  # by the name of their folder within this one; "" if this is one

    @property
    def is_search(self) -> bool:
        return "" in self.searches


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
        runs[Path(*parts[-depth:]).as_posix()] = _read_run(folder)
    return runs


def read_metrics(run: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A training run's metrics, a dict for each step so far."""
    folder = Path(run).expanduser()
    if "config" not in _read_document(folder / "config.json"):
        raise UserError(f"{folder} holds no run. Name the --out folder of `vpo train`.")
    history = {line["step"]: line for line in _read_log(folder / "metrics.jsonl")}  # A repeated step's last line holds.
    return [history[step] for step in sorted(history)]


def _read_run(folder: Path) -> Run:
    config = _read_document(folder / "config.json")
    trained = "config" in config  # A model's folder has a config.json too.
    evaluation = folder / "eval" if trained else folder
    results = _read_document(evaluation / "results.json")
    table = evaluation / "candidates.jsonl"
    if not (trained or "metrics" in results or table.is_file()):
        problem = "holds no run's config.json and no candidates.jsonl" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name the --out folder of `vpo train`, `vpo eval` or `vpo search`.")

    try:
        settings = field(config, "config", dict, {}) | {"versions": field(config, "versions", dict, {})}
    except FieldError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None
    if not trained:
        settings |= {name: results[name] for name in _LABEL if name in results}
    # A search's candidates depend on each other, so they give no best@k.
    candidates = read_candidates(table) if table.is_file() and "search" not in results else []
    if candidates:  # The figures are to agree with the curves, whichever file was written last.
        summary = summarize(candidates)
        metrics, intervals = summary.metrics, summary.intervals
    else:
        metrics, intervals = _stored_figures(evaluation / "results.json", results)
    return Run(
        folder=folder,
        trained=trained,
        settings=_flatten(settings),
        history=read_metrics(folder) if trained else [],
        samples=_read_log(folder / "samples.jsonl"),
        candidates=candidates,
        metrics=metrics,
        intervals=intervals,
        searches=_read_searches(folder),
    )


def _read_searches(folder: Path) -> dict[str, Search]:
    searches = {}
    for path in [folder / "results.json", *sorted(folder.glob("search*/**/results.json"))]:
        results = _read_document(path)
        if (own := results.get("search")) is None:
            continue
        metrics, intervals = _stored_figures(path, results)
        budgets = [name.removeprefix("solved@") for name in metrics if name.startswith("solved@")]
        if not (isinstance(own, dict) and budgets and all(k.isdecimal() and f"tokens@{k}" in metrics for k in budgets)):
            raise UserError(f"{path} lacks a search's settings, `solved@K` or `tokens@K`. Run `vpo search` again.")
        problems = json.dumps([results.get(name) for name in ("task", "task_options", "data", "problems")])
        name = path.parent.name if path.parent != folder else ""
        searches[name] = Search(str(own.get("strategy")), str(own.get("stop")), problems, metrics, intervals)
    return searches


def _stored_figures(path: Path, results: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    try:
        metrics = {name: float(value) for name, value in results.get("metrics", {}).items()}
        intervals = {name: (float(low), float(high)) for name, (low, high) in results.get("intervals", {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"{path}: 'metrics' must hold numbers, and 'intervals' pairs. Run `vpo eval` again.") from None
    return metrics, intervals


def _read_document(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    document = _parse(_read_bytes(path), str(path))
    version = document.get("format")
    if isinstance(version, int) and version > _FORMAT:
        raise UserError(f"{path} has format {version}, but this vpo_jax reads up to format {_FORMAT}. Upgrade vpo_jax.")
    return document


def _read_log(path: Path) -> list[dict[str, Any]]:
    """JSON lines with a step each. The last line may be torn, as the trainer can be in the middle of writing it."""
    if not path.is_file():
        return []
    lines = [(number, line) for number, line in enumerate(_read_bytes(path).splitlines(), 1) if line.strip()]
    entries = []
    for number, line in lines:
        place = f"{path}, line {number}"
        try:
            entry = _parse(line, place)
        except UserError:
            if number == lines[-1][0]:
                break
            raise
        try:
            entries.append(entry | {"step": field(entry, "step", int)})
        except FieldError as error:
            raise UserError(f"{place}: {error}") from None
    return entries


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None


def _parse(text: bytes, place: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UserError(f"{place}: not a valid JSON object. Mend or remove it.")
    return value


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
