"""Evaluates SmolLM2-135M-Instruct on examples/slogan.py, here and through a server that has the same model.

    python benchmarks/served.py --endpoint=http://127.0.0.1:8080/v1

Make the model with `python benchmarks/peers/to_gguf.py smol.gguf`, and start
`llama-server -m smol.gguf --host 127.0.0.1 --port 8080 -np 8 -c 4096 --jinja`.

It prints a Markdown table, and fails if the two differ by more than their intervals allow.
"""

import sys
from pathlib import Path

from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.evaluation.evaluate import Evaluation

flags.DEFINE_string("endpoint", None, "the server's base URL", required=True)
flags.DEFINE_string("served_model", None, "the server's name for the model, if it has several")
flags.DEFINE_list("seeds", ["0", "1", "2"], "each is evaluated both ways")
flags.DEFINE_integer("pool", 8, "candidates for each of the 20 prompts")
FLAGS = flags.FLAGS
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = {"task": f"{Path(__file__).parents[1]}/examples/slogan.py:slogan", "max_new_tokens": 12, "workers": 1}


def both(**settings: object) -> list[Evaluation]:
    policies = {"model": MODEL}, {"endpoint": FLAGS.endpoint, "model": FLAGS.served_model}
    return [vpo_jax.evaluate(vpo_jax.EvalConfig(**SHARED, **policy, **settings)) for policy in policies]


def main(_: list[str]) -> None:
    runtime.start()
    apart = []
    print("| seed | metric | local | served |\n|---|---|---|---|")
    for seed in FLAGS.seeds:
        found = both(seed=int(seed), pool=FLAGS.pool, temperature=1.0)
        for name in ("best@1", f"best@{FLAGS.pool}", "diversity", "tokens@1"):
            cells = ["{:.3f} ({:.3f} to {:.3f})".format(x.metrics[name], *x.intervals[name]) for x in found]
            print(f"| {seed} | `{name}` | {' | '.join(cells)} |", flush=True)
            lows, highs = zip(*(x.intervals[name] for x in found), strict=True)
            apart += [f"{name} at seed {seed}"] * (max(lows) > min(highs))
    local, served = ([row.text.strip() for row in x.candidates] for x in both(pool=1, temperature=0.0))
    print(
        f"\nGreedy replies that are the same: {sum(a == b for a, b in zip(local, served, strict=True))} of {len(local)}"
    )
    if apart:
        sys.exit(f"The intervals do not overlap for {', '.join(apart)}.")


if __name__ == "__main__":
    app.run(main)
