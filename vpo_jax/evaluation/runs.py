"""Reads what `vpo train`, `vpo eval` and `vpo search` leave in a folder. The run may still be going."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.evaluation.candidates import CandidateRow, read_candidates
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.mixture import of_part
from vpo_jax.evaluation.replies import HEADINGS, Replies
from vpo_jax.evaluation.saving import EARLIER, RESULTS, TABLE
from vpo_jax.files import read_json
from vpo_jax.store import migrations
from vpo_jax.store.description import read_description
from vpo_jax.store.loading import takes_small_tasks
from vpo_jax.store.logs import read_log, warn_of_missing_steps
from vpo_jax.types import Json, Record

# What results.json says was measured, and how. Earlier releases stored only some of it.
MEASURE = (
    *("task", "task_options", "task_code", "data", "data_checksum", "split", "fold", "prompts", "pool", "budget"),
    *("seed", "temperature", "top_k", "top_p", "candidates", "goal", "free_form", "closing_tags", "thinking", "dtype"),
    *("quantize", "search", "max_new_tokens", "max_prompt_tokens", "max_context_tokens"),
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
    earlier: Sequence[Path] = ()  # the folders of those that it replaced


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, or an evaluation or a search on its own. What the folder lacks is empty."""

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
    for names, folder in paths.items():
        depth = 1
        while sum(other[-depth:] == names[-depth:] for other in paths) > 1:
            depth += 1
        runs[name := Path(*names[-depth:]).as_posix()] = run = _read_run(folder)
        runs |= {f"{name}/{part}": _read_run(folder, part) for part in run.parts}
    return runs


def read_metrics(run: str | os.PathLike[str]) -> list[Json]:
    """A training run's metrics, a dict for each step so far."""
    folder = Path(run).expanduser()
    if not _describe(folder):
        raise UserError(f"{folder} holds no run. Name the --out folder of `vpo train`.")
    history = {line["step"]: line for line in read_log(folder / "metrics.jsonl")}  # A repeated step's last line holds.
    warn_of_missing_steps(folder / "metrics.jsonl", history, max(history, default=0))
    return [history[step] for step in sorted(history)]


def _describe(folder: Path) -> Json:
    """Empty if the folder holds no run. A run's config.json that cannot be read must not pass for a model's."""
    if (path := folder / "config.json").is_file():
        migrations.check_format(stored := read_json(path), migrations.RUN_FORMAT, path)
        with _fields_of(path):
            field(field(stored, "config", dict, {}), "mixture", dict, {})
    return read_description(folder) or {}


def _read_run(folder: Path, part: str = "") -> Run:
    description = _describe(folder)
    with _fields_of(folder / "config.json"):
        config = migrations.hide_stored_secrets(description.get("config", {}))
        about = {name: field(description, name, dict, {}) for name in ("code", "versions")}
        edits, mixture = field(description, "edits", list, []), config.get("mixture") or {}
        config |= field(mixture, part, dict) if part else {}
    folders = {"": folder / "eval" / part if description else folder}
    folders |= {path.name: path / part for path in _by_number(folder.glob("eval-step-*"))}
    for path in sorted(x.parent for x in folder.glob("search*/**/results.json")):
        if (path.name if path.name in mixture else "") == part and path.parent.name != EARLIER:
            folders[(path.parent if part else path).relative_to(folder).as_posix().removeprefix("search/")] = path
    found = {name: results for name, path in folders.items() if (results := _read_results(path, folder, config, edits))}
    if not description and "" not in found:
        problem = "holds no run's config.json and no candidates.jsonl" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Name the --out folder of `vpo train`, `vpo eval` or `vpo search`.")

    settings = config or {name: found[""].label[name] for name in _LABEL if name in found[""].label}
    edited = {x["of"]: [edit["after_step"] for edit in edits if edit["of"] == x["of"]] for x in edits}
    history, log = read_metrics(folder) if description else [], folder / "evaluations.jsonl"
    lines = {x["step"]: (x, folder / "metrics.jsonl") for x in migrations.logged_evaluations(history)}
    lines |= {x["step"]: (x, log) for x in read_log(log)}
    progress = {step: _estimates(line, f"{path}, step {step}") for step, (line, path) in sorted(lines.items())}
    if mixture:
        history = [{"step": line["step"], **of_part(line, part)} for line in history]
        progress = {n: Estimates(of_part(x.metrics, part), of_part(x.intervals, part)) for n, x in progress.items()}
    return Run(
        folder=folder,
        format=description.get("format"),
        settings=_flatten(settings | {"edited_after_step": edited} | about),
        history=history,
        progress=progress,
        samples=[sample for sample in read_log(folder / "samples.jsonl") if sample.get("part", "") == part],
        evaluations={name: results for name, results in found.items() if "search" not in results.label},
        searches={name: results for name, results in found.items() if "search" in results.label},
        parts=() if part else list(mixture),
        part=part,
    )


def _read_results(folder: Path, run: Path, config: Record, edits: Sequence[Json]) -> Results | None:
    path, table = folder / RESULTS, folder / TABLE
    stored = migrations.upgrade_results(read_json(path) if path.is_file() else {}, path, config)
    if "metrics" not in stored and not table.is_file():
        return None
    found = _estimates(stored, str(path))
    if "search" in stored:
        budgets = found.ks("solved")
        if not (isinstance(stored["search"], dict) and budgets and budgets == found.ks("tokens")):
            raise UserError(f"{path} lacks a search's settings, `solved@K` or `tokens@K`. Run `vpo search` again.")
    candidates = read_candidates(table) if table.is_file() else []
    with _fields_of(path):
        counts = field(stored, "replies", dict, {})
        replies = Replies(*(field(counts, name, int) for name in HEADINGS)) if counts else None
    earlier = _by_number(x.parent for x in folder.glob(f"{EARLIER}/*/{RESULTS}"))
    source = _source(stored, run if config else str(stored.get("model")))
    return Results(found.metrics, found.intervals, stored, source, candidates, edits, replies, earlier)


def _by_number(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (len(path.name), path.name))


@contextlib.contextmanager
def _fields_of(path: Path) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise UserError(f"{path}: {error}") from None


def _source(results: Record, model: Path | str) -> Json | None:
    if results.get("task") is None or not migrations.identifies_problems(results):
        return None
    source = {name: results.get(name) for name in ("task", "task_options", "data")}
    source |= {"split": results.get("split", "test"), "small": takes_small_tasks(model)}
    return source | ({"task_code": results["task_code"]} if "task_code" in results else {})


def _estimates(stored: Record, location: str) -> Estimates:
    try:
        metrics = {name: float(value) for name, value in stored.get("metrics", {}).items() if value is not None}
        intervals = {name: (float(low), float(high)) for name, (low, high) in stored.get("intervals", {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"{location}: 'metrics' must hold numbers, and 'intervals' pairs. Fix or remove it.") from None
    return Estimates(metrics, intervals)


def _flatten(settings: Record, prefix: str = "") -> Json:
    flat: Json = {}
    for name, value in settings.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
