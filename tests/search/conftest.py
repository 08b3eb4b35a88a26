import functools
import random
import zlib

import pytest

from tests.support import SMOL, small_policy
from vpo_jax.model.hugging_face import find_model
from vpo_jax.sampling.chat import Chat
from vpo_jax.store.loading import ModelSource
from vpo_jax.types import Reply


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

        def reply(sampling, text, seed):
            rng = random.Random(f"{zlib.crc32(text.encode())} {seed}")
            ids = chat.reply_ids(write(text, rng))[: sampling.max_new_tokens]
            stop, confidence = "stop" if ids[-1] in chat.stop_ids else "length", rng.uniform(2, 9)
            return Reply(chat.reply_text(ids), ids, 0.0 * ids, stop, 0.0, confidence if sampling.confidence else None)

        class Script:
            def __init__(self, policy, chat, sampling, usual=None):
                self.sampling, self.waiting = sampling, []

            def submit(self, requests):
                self.waiting += requests

            def results(self):
                requests, self.waiting = self.waiting, []
                texts = {request.group: chat.tokenizer.decode(request.prompt) for request in requests}
                shown.extend(texts.values())
                yield {request.id: reply(self.sampling, texts[request.group], request.seed) for request in requests}

        for module in ("evaluation.plan", "serving.backend"):
            monkeypatch.setattr(f"vpo_jax.{module}.Engine", Script)
        monkeypatch.setattr(Chat, "load", lambda *_, **__: chat)
        monkeypatch.setattr(ModelSource, "load", lambda *_, **__: small_policy())
        return shown

    return install
