"""Prints a study's paired differences between arms, for each seed and over the seeds, as a Markdown table.

    python benchmarks/seeds.py --name=courier
    python benchmarks/paired.py --name=courier --metrics=weighted_best@3 --baselines=grpo,max_at_k,base

A seed's interval is a bootstrap over its test problems. The last is Student's, over the seeds' differences.
"""

import itertools

from absl import app, flags
from scipy import stats
from seeds import FLAGS, candidates, folders, results

from vpo_jax.evaluation.metrics import Estimates, paired_differences
from vpo_jax.evaluation.sections import cell

flags.DEFINE_list("metrics", ["weighted_best@3", "weighted_best@10"], "each gets a table")
flags.DEFINE_list("baselines", ["grpo", "max_at_k", "base"], "the arms that the others are compared with")
FLAGS.set_default("name", "courier")


def over_seeds(seeds: list[Estimates], metric: str) -> Estimates:
    gains = [seed.metrics[metric] for seed in seeds]
    return Estimates({metric: sum(gains) / len(gains)}, {metric: stats.ttest_1samp(gains, 0).confidence_interval()})


def main(_: list[str]) -> None:
    gains = {
        f"`{arm}` − `{baseline}`": [paired_differences(candidates(x, arm), candidates(x, baseline)) for x in folders()]
        for arm, baseline in itertools.product(results(folders()[0]), FLAGS.baselines)
        if arm not in FLAGS.baselines and (folders()[0] / arm).is_dir()  # Rows without a model have no table.
    }
    for metric in FLAGS.metrics:
        print(f"| {metric} | {' | '.join(f'seed {seed}' for seed in FLAGS.seeds)} | over the seeds |")
        print("|---" * (len(FLAGS.seeds) + 2) + "|")
        for pair, seeds in gains.items():
            print(f"| {pair} | {' | '.join(cell(x, metric, sign=True) for x in [*seeds, over_seeds(seeds, metric)])} |")
        print()


if __name__ == "__main__":
    app.run(main)
