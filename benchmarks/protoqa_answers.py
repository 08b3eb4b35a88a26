"""Prints where each policy's answers fall in a ProtoQA study, and what a blind pick among the choices covers.

python benchmarks/seeds.py --name=protoqa --data=protoqa.jsonl
python benchmarks/protoqa_answers.py
"""

import itertools
import json
from collections.abc import Sequence
from statistics import fmean

from absl import app
from seeds import FLAGS, candidates, folders, print_table, results

from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.types import Record

FLAGS.set_default("name", "protoqa")


def placement(pool: Sequence[CandidateRow], question: Record) -> dict[str, float]:
    """The shares of right, decoy and unlisted answers, and how often two answers are the same."""
    pairs = list(itertools.combinations(pool, 2))
    figures = {
        "right": [bool(row.solved) for row in pool],
        "decoy": [not row.solved and row.answer in question["choices"] for row in pool],
        "unlisted": [not row.solved and row.answer not in question["choices"] for row in pool],
        "same, between replies": [a.answer == b.answer for a, b in pairs if a.rollout != b.rollout],
        "same, within a reply": [a.answer == b.answer for a, b in pairs if a.rollout == b.rollout],
    }
    return {name: fmean(values) for name, values in figures.items() if values}


def main(_: list[str]) -> None:
    seeds: list[dict[str, dict[str, float]]] = []
    for folder in folders():
        questions = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
        seeds.append({})
        for arm in results(folder):
            pools = by_prompt(candidates(folder, arm))
            found = [placement(pool, questions[int(index)]) for index, pool in pools.items()]
            seeds[-1][arm] = {name: fmean(figures[name] for figures in found) for name in found[0]}
    print_table(seeds)
    print()
    for k in 1, 3, 10:
        covered = fmean(1 - (1 - 1 / len(x["choices"])) ** k for x in questions)
        print(f"A blind pick among the choices has a coverage@{k} of {covered:.3f}.")


if __name__ == "__main__":
    app.run(main)
