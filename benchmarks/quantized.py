"""Prints how far quantized weights move a model's distribution over the next token, on real text.

    python benchmarks/quantized.py --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --data=hotpotqa.jsonl

The text is the paragraphs of the first records, in any format that the task `queries` reads.
"""

import jax
import numpy as np
from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task

flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub name or a folder")
flags.DEFINE_string("data", None, "the records", required=True)
flags.DEFINE_integer("texts", 4, "of 256 tokens each")
FLAGS = flags.FLAGS


def logprobs(texts: list[str], quantize: str) -> np.ndarray:
    policy = vpo_jax.load_policy(FLAGS.model, quantize=quantize)
    return np.asarray(jax.nn.log_softmax(policy.logits([policy.tokenizer.encode(text)[:256] for text in texts])))


def main(_: list[str]) -> None:
    runtime.start()
    texts = ["\n".join(x["paragraphs"]) for x in read_records(make_task("queries"), FLAGS.data)[: FLAGS.texts]]
    exact = logprobs(texts, "none")
    for kind in ("int8", "nf4"):
        own = logprobs(texts, kind)
        kl, same = (np.exp(exact) * (exact - own)).sum(-1).mean(), (own.argmax(-1) == exact.argmax(-1)).mean()
        print(f"{kind}: KL {kl:.4f} nats a token, and the same likeliest token at {same:.1%} of positions", flush=True)


if __name__ == "__main__":
    app.run(main)
