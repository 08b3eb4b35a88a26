"""Times steps whose verifier or tools make them wait, with a small random model. Each figure is a median of three.

    python benchmarks/waiting.py

The verifier sleeps as long as the update takes. Each tool call sleeps for a log-normal time.
"""

import asyncio
import dataclasses
import statistics
import time
from pathlib import Path

import numpy as np
from absl import app

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.hardware.timing import Workload, numbers_as_words, random_policy, time_steps
from vpo_jax.model.architecture import read_architecture
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.training.assembly import assemble
from vpo_jax.training.planning import OpenTask, plan_run
from vpo_jax.types import Json

QWEN = read_architecture(Path(__file__).parent / "models/qwen3-1.7b")
SHAPE = dataclasses.replace(QWEN, vocab_size=8192, width=512, mlp_width=1536, layers=4, heads=4, kv_heads=2)
EPISODES, TURNS = 32, 6


class Tools(vpo_jax.Environment):
    growing_chat, default_turns = True, TURNS

    def reset(self, record: Json) -> tuple[list[float], str]:
        return record["delays"], "1 2 3"

    def parse(self, world: list[float], reply: str) -> str:
        return reply

    def act(self, world: list[float], action: str) -> vpo_jax.Move:
        resolve(asyncio.sleep(world[0]))
        return vpo_jax.Move(world[1:], "4 5 6", len(world) == 1)


def verifier() -> None:
    config = vpo_jax.TrainConfig(method="grpo", prompts_per_step=2, max_new_tokens=64, kl_coef=0.0, workers=1)
    plain = time_steps(config, SHAPE, Workload(prompt_tokens=512, steps=3))
    update = plain["step_seconds"] - plain["sample_seconds"]
    waiting = Workload(prompt_tokens=512, steps=3, verifier_seconds=update / 16)
    before, after = (
        time_steps(dataclasses.replace(config, staleness=x), SHAPE, waiting)["step_seconds"] for x in (0, 1)
    )
    print(f"The update and the verifier take {update:.2f} s each. A step takes {before:.2f} s.")
    print(f"Under --staleness=1 it takes {after:.2f} s, which saves {(before - after) / update:.0%} of the wait.")


def tools() -> None:
    delays = np.random.default_rng(0).lognormal(-1.5, 1.2, (EPISODES, TURNS))
    config = vpo_jax.TrainConfig(task=Tools(), method="outcome", max_new_tokens=8, kl_coef=0.0, workers=1)
    shape = dataclasses.replace(SHAPE, layers=1, width=128, mlp_width=128, vocab_size=512)
    for name, own in [("without delays", 0 * delays), ("with them", delays)]:
        records = [{"delays": row} for row in own.tolist()]
        once = vpo_jax.method("outcome", collect=lambda step: step.sample(step.problems(EPISODES), 1))
        config = dataclasses.replace(config, method=once)
        run = plan_run(config, {"": OpenTask(config.parts[""], Tools(), records)}, shape)
        times = []
        with vpo_jax.Trainer(assemble(run, numbers_as_words(512, ()), random_policy(run.spec(shape)))) as trainer:
            for _ in range(4):
                started = time.perf_counter()
                trainer.rollout()
                times.append(time.perf_counter() - started)
        print(f"{EPISODES} episodes of {TURNS} turns take {statistics.median(times[1:]):.2f} s {name}.")
    print(f"The slowest episode waits {delays.sum(1).max():.2f} s, and the turns' slowest {delays.max(0).sum():.2f} s.")


def main(_: list[str]) -> None:
    runtime.start()
    verifier()
    tools()


if __name__ == "__main__":
    app.run(main)
