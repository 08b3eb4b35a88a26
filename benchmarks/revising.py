"""Prints what revising gains in the study `revision`, and what its methods learn while they train.

python benchmarks/seeds.py --name=revision
python benchmarks/revising.py
"""

from statistics import fmean

from absl import app
from scipy import stats
from seeds import FLAGS, folders, print_table, results

from vpo_jax.evaluation.runs import read_metrics

FLAGS.set_default("name", "revision")
PAIRS = [
    (("base", "revised@4"), ("base", "pass@4")),
    (("reves", "revised@4"), ("base", "revised@4")),
    (("reves", "revised@4"), ("grpo", "revised@4")),
]


def learning(history: list[dict[str, float]]) -> dict[str, float]:
    third = len(history) // 3
    figures = {"no_gradient": fmean(line["no_gradient"] for line in history)}
    for metric in (x for x in ("solved/revision", "solved/verification") if x in history[0]):
        for name, lines in ("first third", history[:third]), ("last third", history[-third:]):
            figures[f"{metric}, {name}"] = fmean(line[metric] for line in lines if metric in line)
    return figures


def main(_: list[str]) -> None:
    for (arm, metric), (other, its) in PAIRS:
        gains = [seed[arm][metric] - seed[other][its] for seed in map(results, folders())]
        low, high = stats.ttest_1samp(gains, 0).confidence_interval()
        print(f"{arm}'s {metric}, less {other}'s {its}: {fmean(gains):+.3f} ({low:+.3f} to {high:+.3f})")
    print()
    print_table([{arm: learning(read_metrics(x / arm)) for arm in ("reves", "grpo")} for x in folders()])


if __name__ == "__main__":
    app.run(main)
