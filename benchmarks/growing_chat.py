"""Times a growing chat's turns as its history grows, beside a prefill of the whole history for each turn.

python benchmarks/growing_chat.py
"""

import dataclasses
import time
from collections.abc import Callable

import jax
import numpy as np
from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Conversations
from vpo_jax.sampling.protocol import Sampling

flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub name or a folder")
flags.DEFINE_integer("chats", 4, "in the batch")
flags.DEFINE_integer("reply_tokens", 16, "in each turn")
flags.DEFINE_list("observations", ["32", "128", "32", "256", "32"], "tokens, turn by turn")
FLAGS = flags.FLAGS


def seconds(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    jax.block_until_ready((result, jax.live_arrays()))
    return time.perf_counter() - started


def main(_: list[str]) -> None:
    runtime.start()
    policy, rng = vpo_jax.load_policy(FLAGS.model), np.random.default_rng(0)
    vocabulary, slots = policy.spec.architecture.vocab_size, range(FLAGS.chats)
    chat = dataclasses.replace(Chat.load(policy.origin.require()), stop_ids=())
    shared = policy, chat, Sampling(temperature=1.0, max_new_tokens=FLAGS.reply_tokens)
    seeds = dict(enumerate(rng.integers(2**32, size=(FLAGS.chats, 2), dtype=np.uint32)))
    for _ in range(2):  # The first round compiles.
        chats = Conversations(*shared, [rng.integers(vocabulary, size=64)], 1, FLAGS.chats)
        list(chats.reply(seeds, only=False))
        history, turns = 64 + FLAGS.reply_tokens, []
        for count in map(int, FLAGS.observations):
            reading = seconds(chats.extend, {slot: rng.integers(vocabulary, size=count) for slot in slots})
            turns.append((history, count, reading, seconds(list, chats.reply(seeds, only=False))))
            history += count + FLAGS.reply_tokens
    print("| history | new tokens | reading them | a new prefill instead | the reply |\n|---|---|---|---|---|")
    for history, count, reading, replying in turns:
        whole = list(rng.integers(vocabulary, size=(FLAGS.chats, history + count)))
        afresh = min(seconds(Conversations, *shared, whole, FLAGS.chats, 1) for _ in range(2))
        print(f"| {history} | {count} | {reading:.1f} s | {afresh:.1f} s | {replying:.1f} s |")


if __name__ == "__main__":
    app.run(main)
