import functools
import random
import zlib

import numpy as np
import pytest

from tests.support import SMOL, small_policy
from vpo_jax.model.hugging_face import find_model
from vpo_jax.run.loading import ModelSource
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.sampler import Reply, Sampler


@functools.cache
def _chat():
    return Chat.load(find_model(SMOL, weights=False))


@pytest.fixture
def script(monkeypatch):
    """Puts `write(prompt, rng)` in the place of the model, and gives the list of the prompts that it is shown.

    The tokenizer, the template, the collector and the verifiers are the real ones.
    """

    def install(write):
        chat, shown = _chat(), []

        def reply(sampler, text, seed):
            rng = random.Random(f"{zlib.crc32(text.encode())} {seed}")
            ids = chat.reply_ids(write(text, rng))[: sampler.max_new_tokens]
            return Reply(ids, np.zeros(len(ids)), 0.0, rng.uniform(2, 9) if sampler.distribution.confidence else None)

        def sample(sampler, policy, prompts, seeds, count=0):
            shown.extend(texts := [chat.tokenizer.decode(prompt) for prompt in prompts])
            return [[reply(sampler, text, seed) for seed in row] for text, row in zip(texts, seeds, strict=True)]

        monkeypatch.setattr(Sampler, "__call__", sample)
        monkeypatch.setattr(Chat, "load", lambda *_, **__: chat)
        monkeypatch.setattr(ModelSource, "load", lambda *_: small_policy())
        return shown

    return install
