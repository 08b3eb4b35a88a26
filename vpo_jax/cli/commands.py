"""The commands. Each is its flags and one library call; the library is imported only when one runs."""

import dataclasses
import json
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.cli.runtime import Hosts
from vpo_jax.errors import UserError
from vpo_jax.run.config import EvalConfig, TrainConfig
from vpo_jax.search.config import SearchConfig, ServeConfig
from vpo_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    flags: tuple[type, ...]
    run: Callable[..., None]  # takes an instance of each of `flags`
    arguments: str = ""  # what else it takes, as shown in its help


def _need(flags: Any, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(flags, name)]:
        raise UserError(f"Missing {' and '.join(missing)}. --help says what each is.")


@dataclasses.dataclass(frozen=True)
class _DryRun:
    dry_run: bool = setting("Dry run", False, "compile the step from shapes alone, and print the memory per device")
    topology: str = setting("Dry run", "", "compile for absent devices: cpu:N, or a TPU slice such as v5e:8x8")


def _train(config: TrainConfig, dry: _DryRun, hosts: Hosts) -> None:
    if dry.topology and not dry.dry_run:
        raise UserError("--topology names devices that are not here. Add --dry_run, or leave it out.")
    runtime.start(hosts)
    if dry.dry_run:
        from vpo_jax.run.dry_run import dry_run

        print(dry_run(config, dry.topology))
    else:
        vpo_jax.train(config)


def _eval(config: EvalConfig, hosts: Hosts) -> None:
    runtime.start(hosts)
    print(vpo_jax.evaluate(config))


@dataclasses.dataclass(frozen=True)
class _Diagnose:
    table: str = setting("What", "", "a candidate table from any stack, in place of sampling")
    json: bool = setting("What", False, "print JSON")


def _diagnose(flags: _Diagnose, config: EvalConfig) -> None:
    if bool(flags.table) == bool(config.run or config.model):
        raise UserError("Pass one of --table=FILE, --run=RUN, or --model with --task.")
    runtime.start()
    if flags.table:
        rows = vpo_jax.read_candidates(flags.table)
    else:
        from vpo_jax.run.evaluate import measure
        from vpo_jax.run.testbed import Testbed

        rows = measure(Testbed.open(config, inside_run=None)).candidates
    diagnosis = vpo_jax.diagnose(rows)
    print(diagnosis.to_json() if flags.json else diagnosis)


def _search(config: SearchConfig, hosts: Hosts) -> None:
    runtime.start(hosts)
    from vpo_jax.search.curves import format_curves

    print(format_curves(vpo_jax.run_search(config)))


def _serve(config: ServeConfig) -> None:
    runtime.start()
    with vpo_jax.serve(config) as url:
        print(url, flush=True)
        print("Serving chat completions at that base URL. Ctrl-C stops.", file=sys.stderr)
        threading.Event().wait()


@dataclasses.dataclass(frozen=True)
class _Score:
    task: str = setting("What", "", "a task's name, or path/to/file.py:name")
    task_options: Mapping[str, Any] | None = setting("What", None, "the task's settings, as in size=7")
    data: str | None = setting("What", None, "records: a file or a hub id (default: the task's test split)")
    completions: str = setting("What", "", 'JSON lines: {"index": record number from 0, "completion": text}')


def _score(flags: _Score) -> None:
    from vpo_jax.tasks.records import open_records
    from vpo_jax.tasks.registry import open_task
    from vpo_jax.verify.scoring import score_completions

    _need(flags, "task", "completions")
    task = open_task(flags.task, flags.task_options)
    for line in score_completions(task, open_records(task, flags.data, "test"), flags.completions):
        print(json.dumps(line), flush=True)


@dataclasses.dataclass(frozen=True)
class _Study:
    name: str = setting("What", "maze", "maze baselines vpr rlvp rlvp_ablations reves vprm")
    task: str | None = setting("What", None, "vpr: sudoku, minesweeper or tictactoe; rlvp: fileops or csops")
    seed: int = setting("What", 0, "of the warm start, training and evaluation")
    out: str = setting("What", "", "the folder for report.html and results.json (default: runs/NAME-SEED)")
    scale: float = setting("What", 1.0, "shrinks or grows the steps and the test set, as in 0.05 for a smoke test")


def _study(flags: _Study) -> None:
    runtime.start()
    from vpo_jax.studies.run import format_results

    out = flags.out or f"runs/{flags.name}-{flags.seed}"
    print(format_results(vpo_jax.run_study(flags.name, out=out, seed=flags.seed, task=flags.task, scale=flags.scale)))
    print(f"Wrote {out}/report.html", file=sys.stderr)


@dataclasses.dataclass(frozen=True)
class _Export:
    run: str = setting("What", "", "a run folder")
    out: str = setting("What", "", "the new Hugging Face folder")
    dtype: str = setting("What", "float32", "of the weights", choices=("float32", "bfloat16"))
    mesh: str = setting("What", "", "as in fsdp=2,tp=2 (default: all devices on fsdp)")


def _export(flags: _Export, hosts: Hosts) -> None:
    _need(flags, "run", "out")
    runtime.start(hosts)
    vpo_jax.export(flags.run, flags.out, dtype=flags.dtype, mesh=flags.mesh)


@dataclasses.dataclass(frozen=True)
class _Report:
    out: str = setting("What", "report.html", "the page to write")


def _report(flags: _Report, *runs: str) -> None:
    if not runs:
        raise UserError("Name the runs to compare, as in `vpo report runs/a runs/b`.")
    vpo_jax.write_report(runs, flags.out)
    print(f"Wrote {flags.out}", file=sys.stderr)


COMMANDS = {
    "train": Command("Train a policy. The same command again resumes.", (TrainConfig, _DryRun, Hosts), _train),
    "eval": Command("Measure best@k, pass@k and diversity of a run or a model.", (EvalConfig, Hosts), _eval),
    "diagnose": Command("Say whether a task's rewards give VPO anything to use.", (_Diagnose, EvalConfig), _diagnose),
    "search": Command("Search at test time, and report success against budget.", (SearchConfig, Hosts), _search),
    "serve": Command("Answer OpenAI-style chat completions over HTTP.", (ServeConfig,), _serve),
    "score": Command("Score a file of completions with a task's verifier.", (_Score,), _score),
    "report": Command("Compare runs on one page.", (_Report,), _report, "RUN..."),
    "export": Command("Write a run as a Hugging Face folder.", (_Export, Hosts), _export),
    "study": Command("Replicate a paper's comparison with the tiny policy, on a CPU.", (_Study,), _study),
}
