"""Runs a study under several seeds, and prints the mean ± the standard deviation as a Markdown table.

    python benchmarks/seeds.py --name=maze

A seed whose results.json exists is not run again.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from absl import app, flags

from vpo_jax.evaluation.candidates import CandidateRow, read_candidates

flags.DEFINE_string("name", "maze", "the study")
flags.DEFINE_list("seeds", ["0", "1", "2"], "two or more")
flags.DEFINE_string("out", "runs", "each seed goes to OUT/NAME-SEED")
flags.DEFINE_string("data", None, "the records of a study that needs them")
FLAGS = flags.FLAGS


def folders() -> list[Path]:
    return [Path(FLAGS.out) / f"{FLAGS.name}-{seed}" for seed in FLAGS.seeds]


def results(folder: Path) -> dict[str, dict[str, float]]:
    return json.loads((folder / "results.json").read_text())["methods"]


def candidates(folder: Path, arm: str) -> list[CandidateRow]:
    return read_candidates(folder / arm / ("" if arm in ("base", "base_sets") else "eval") / "candidates.jsonl")


def print_table(seeds: list[dict[str, dict[str, float]]]) -> None:
    """`seeds` holds, for each seed, the figures by method and metric."""
    metrics = list(dict.fromkeys(metric for figures in seeds[0].values() for metric in figures))
    print(f"| method | {' | '.join(metrics)} |\n|---|{'---|' * len(metrics)}")
    for method, figures in seeds[0].items():
        columns = [[seed[method][metric] for seed in seeds] if metric in figures else [] for metric in metrics]
        cells = [f"{statistics.fmean(x):.3f} ± {statistics.stdev(x):.3f}" if x else "" for x in columns]
        print(f"| `{method}` | {' | '.join(cells)} |")


def main(_: list[str]) -> None:
    for seed, folder in zip(FLAGS.seeds, folders(), strict=True):
        if not (folder / "results.json").exists():
            command = ["study", f"--name={FLAGS.name}", f"--seed={seed}", f"--out={folder}"]
            command += [f"--data={FLAGS.data}"] if FLAGS.data else []
            subprocess.run([sys.executable, "-m", "vpo_jax", *command], check=True, stdout=sys.stderr)
    print_table([results(folder) for folder in folders()])


if __name__ == "__main__":
    app.run(main)
