"""Teaches SmolLM2-135M-Instruct to call the Python tool with sft, and then trains it on word problems with grpo.

    python benchmarks/tool_agent.py --out=runs/tool_agent

The chats of the warm start are bare sums, and only half of them use the tool. No word problem is among them. It
prints the means and 95% intervals over the seeds of grpo, on unseen problems, and resumes if it is stopped.
"""

import operator
import random
import re
from pathlib import Path

from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.evaluation.verdict import Row, Tested, Verdict
from vpo_jax.store.logs import read_log

flags.DEFINE_string("out", "runs", "the folder of the runs")
flags.DEFINE_list("seeds", ["0", "1", "2"], "of grpo")
flags.DEFINE_integer("sft_steps", 16, "of 4 chats")
flags.DEFINE_integer("steps", 10, "of 3 problems × 6 episodes")
FLAGS = flags.FLAGS
METRICS = ("best@1", "tool_calls", "tool_errors")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
STORIES = [
    ("+", "Ann has {} stamps and buys {} more. How many has she now?"),
    ("+", "What is the total of {} cows and {} sheep?"),
    ("-", "A shop has {} eggs and sells {}. How many are left?"),
    ("-", "How much longer is {} km than {} km?"),
    ("*", "There are {} boxes with {} pens each. How many pens is that?"),
    ("*", "What is the area of a field of {} by {} metres?"),
]


def numbers(rng: random.Random) -> list[int]:
    return sorted(rng.sample(range(100, 1000), 2), reverse=True)


def problems(split: str) -> list[dict]:
    """The sum of a problem's numbers is a multiple of 5 in the test split, and never in the other."""
    rng, found = random.Random(split), []
    while len(found) < (36 if split == "test" else 300):
        (sign, story), (a, b) = STORIES[len(found) % len(STORIES)], numbers(rng)
        if ((a + b) % 5 == 0) == (split == "test"):
            found.append({"prompt": story.format(a, b), "answer": OPERATORS[sign](a, b)})
    return found


def chats(count: int) -> list[dict]:
    rng, found = random.Random(0), []
    while len(found) < count:
        sign, (a, b) = "+-*"[len(found) % 3], numbers(rng)
        call = {"function": {"name": "python", "arguments": {"code": f"{a} {sign} {b}"}}}
        answer = OPERATORS[sign](a, b)
        calling = [{"role": "assistant", "tool_calls": [call]}] * (len(found) % 2)
        completion = [*calling, {"role": "assistant", "content": f"It is {answer}."}]
        if (a + b) % 5:
            found.append({"prompt": f"What is {a} {sign} {b}?", "answer": answer, "completion": completion})
    return found


@vpo_jax.task(records=problems)
def right(record: dict, messages: list[dict]) -> bool:
    """The last reply must hold the answer, and no other number."""
    return re.findall(r"-?\d+", messages[-1]["content"]) == [str(record["answer"])]


def main(_: list[str]) -> None:
    runtime.start()
    task, out = vpo_jax.tool_task([vpo_jax.python_tool()], right, max_turns=2), Path(FLAGS.out)
    shared = {"task": task, "max_new_tokens": 40, "workers": 1, "log_to": (), "checkpoint_minutes": 0}
    warm = vpo_jax.TrainConfig(
        **shared,
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        method="sft",
        candidates=1,
        data=chats(4 * FLAGS.sft_steps),
        steps=FLAGS.sft_steps,
        prompts_per_step=4,
        learning_rate=2e-4,
        decay_steps=FLAGS.sft_steps,
        out=out / "sft",
    )
    model, rows = vpo_jax.train(warm), {"sft": {}, "sft, then grpo": {}}
    for seed in map(int, FLAGS.seeds):
        config = vpo_jax.TrainConfig(
            **shared,
            model=model,
            method="grpo",
            seed=seed,
            steps=FLAGS.steps,
            prompts_per_step=3,
            group_size=6,
            learning_rate=2e-5,
            kl_coef=0.0,
            eval_every=FLAGS.steps,
            eval_pool=2,
            eval_temperature=1.0,
            out=out / f"grpo-{seed}",
        )
        for seeds, line in zip(rows.values(), read_log(vpo_jax.train(config) / "evaluations.jsonl"), strict=True):
            seeds[seed] = Tested(line["metrics"], {})
    print(Verdict({name: Row(seeds) for name, seeds in rows.items()}, METRICS, "best@1"))


if __name__ == "__main__":
    app.run(main)
