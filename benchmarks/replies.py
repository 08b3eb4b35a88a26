"""Prints whether the answers of one reply divide the work: their best, and that of as many from different replies.

python benchmarks/seeds.py --name=maze_hard
python benchmarks/replies.py --name=maze_hard
"""

from collections.abc import Sequence

import numpy as np
from absl import app
from seeds import FLAGS, candidates, folders, print_table, results

from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.metrics import draw_weights, objective_matrix

FLAGS.set_default("name", "maze_hard")


def bests(pool: Sequence[CandidateRow]) -> list[float]:
    """Under weights from Dirichlet(1). Answers that are moved to another reply keep their position in it."""
    replies = len({row.rollout for row in pool})
    scores = (objective_matrix(pool)[1] @ draw_weights(pool).T).reshape(replies, len(pool) // replies, -1)
    mixed = np.stack([np.roll(scores[:, position], position, 0) for position in range(scores.shape[1])], 1)
    return [scores.max(1).mean(), mixed.max(1).mean()]


def main(_: list[str]) -> None:
    seeds: list[dict[str, dict[str, float]]] = []
    for folder in folders():
        seeds.append({})
        for arm in results(folder):
            rows = candidates(folder, arm)
            if any(row.candidate for row in rows):
                within, between = np.mean([bests(pool) for pool in by_prompt(rows).values()], 0)
                seeds[-1][arm] = {"one reply": within, "different replies": between}
    print_table(seeds)


if __name__ == "__main__":
    app.run(main)
