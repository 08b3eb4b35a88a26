"""Trains SmolLM2-135M-Instruct on examples/slogan.py with grpo and vpo_pool, and plots the unseen prompts' scores.

    python benchmarks/own_task.py --out=runs/slogan

It prints the mean ± the standard deviation over the seeds, and resumes if it is stopped.
"""

import json
from pathlib import Path

import numpy as np
from absl import app, flags
from seeds import FLAGS, print_table

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.evaluation import plots

flags.DEFINE_integer("steps", 12, "of 4 prompts × 8 rollouts")
SHARED = {
    "task": f"{Path(__file__).parents[1]}/examples/slogan.py:slogan",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_new_tokens": 12,
}
METRICS = ("best@1", "best@3", "best@8", "weighted_best@8", "diversity")


def main(_: list[str]) -> None:
    runtime.start()
    seeds, curves = [], {}
    for seed in map(int, FLAGS.seeds):
        base = Path(FLAGS.out) / f"base-{seed}"
        if not (base / "results.json").exists():
            vpo_jax.evaluate(vpo_jax.EvalConfig(**SHARED, seed=seed, pool=8, temperature=1.0, out=base))
        found = {"base": json.loads((base / "results.json").read_text())["metrics"]}
        for method in ("grpo", "vpo_pool"):
            config = vpo_jax.TrainConfig(
                **SHARED,
                method=method,
                seed=seed,
                steps=FLAGS.steps,
                prompts_per_step=4,
                learning_rate=1e-4,
                kl_coef=0.0,
                eval_every=FLAGS.steps // 2,
                eval_pool=8,
                eval_temperature=1.0,
                out=Path(FLAGS.out) / f"{method}-{seed}",
            )
            lines = map(json.loads, (vpo_jax.train(config) / "metrics.jsonl").read_text().splitlines())
            tested = [{"step": 0, **found["base"]}]
            tested += [
                {name.removeprefix("eval/"): x for name, x in line.items()} for line in lines if "eval/best@1" in line
            ]
            found[method] = tested[-1]
            curves.setdefault(method, []).append(tested)
        seeds.append({method: {name: figures[name] for name in METRICS} for method, figures in found.items()})
    means = {
        method: [
            {name: np.mean([x[name] for x in points]) for name in ("step", *METRICS)}
            for points in zip(*runs, strict=True)
        ]
        for method, runs in curves.items()
    }
    figure = plots.history_figure(means, ["best@1", "weighted_best@8", "diversity"], plots.line_styles(means))
    figure.savefig(Path(FLAGS.out) / "slogan.png", dpi=100)
    print_table(seeds)


if __name__ == "__main__":
    app.run(main)
