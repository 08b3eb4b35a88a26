"""Times a growing chat's turns as its history grows, beside a prefill of the whole history for each turn.

python benchmarks/growing_chat.py
"""

import dataclasses
import functools
import time

import numpy as np
from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.config.plan import Sampling
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Request

flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub name or a folder")
flags.DEFINE_integer("chats", 4, "in the batch")
flags.DEFINE_integer("reply_tokens", 16, "in each turn")
flags.DEFINE_list("observations", ["32", "128", "32", "256", "32"], "tokens, turn by turn")
FLAGS = flags.FLAGS


def turn_seconds(engine: Engine, contexts: np.ndarray, reserve: int) -> tuple[float, np.ndarray]:
    """The time of one turn of all chats, and their contexts after it."""
    started = time.perf_counter()
    engine.submit([Request(i, i, context, np.array([0, i], np.uint32), reserve) for i, context in enumerate(contexts)])
    replies = {i: reply.token_ids for finished in engine.results() for i, reply in finished.items()}
    return time.perf_counter() - started, np.hstack([contexts, [replies[i] for i in range(len(contexts))]])


def main(_: list[str]) -> None:
    runtime.start()
    policy, rng = vpo_jax.load_policy(FLAGS.model), np.random.default_rng(0)
    chat = dataclasses.replace(Chat.load(policy.origin.require()), stop_ids=())
    new_engine = functools.partial(Engine, policy, chat, Sampling(temperature=1.0, max_new_tokens=FLAGS.reply_tokens))
    for _ in range(2):  # The first round compiles.
        engine, lines = new_engine(), []
        _, contexts = turn_seconds(engine, rng.integers(chat.size, size=(FLAGS.chats, 64)), 1024)
        for count in map(int, FLAGS.observations):
            history, grown = (
                contexts.shape[1],
                np.hstack([contexts, rng.integers(chat.size, size=(FLAGS.chats, count))]),
            )
            (kept, contexts), (afresh, _) = turn_seconds(engine, grown, 1024), turn_seconds(new_engine(), grown, 0)
            lines.append(f"| {history} | {count} | {kept:.1f} s | {afresh:.1f} s |")
    print("| history | new tokens | the turn | with a new prefill instead |", "|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    app.run(main)
