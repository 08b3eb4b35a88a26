import functools

import numpy as np
import pytest

from tests.support import SMOL, small_policy
from vpo_jax.model.hugging_face import find_model
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Drawn
from vpo_jax.store.loading import ModelSource


@functools.cache
def _smol():
    return Chat.load(find_model(SMOL, weights=False))


@pytest.fixture
def script(monkeypatch):
    """Puts `write(prompt)` in the place of the model, and gives the list of the prompts that it is shown.

    The tokenizer and the template are real. The replies come a few tokens at a time, as the engine's do.
    """

    def install(write, chat=None):
        chat, shown = chat or _smol(), []

        class Script:
            def __init__(self, policy, chat, sampling, usual):
                self.sampling, self.draws = sampling, {}

            def submit(self, requests):
                texts = {request.group: chat.tokenizer.decode(request.prompt) for request in requests}
                shown.extend(texts.values())
                self.replies = {x.id: chat.reply_ids(write(texts[x.group])) for x in requests}

            def results(self):
                for start in range(0, max(map(len, self.replies.values())), step := self.sampling.report_every):
                    for number, ids in self.replies.items():
                        zeros = np.zeros(len(new := ids[start : start + step]))
                        self.draws.setdefault(number, []).append(Drawn(new, zeros, zeros, None))
                    yield {}

            def progress(self):
                return self.draws

        monkeypatch.setattr("vpo_jax.serving.backend.Engine", Script)
        monkeypatch.setattr(Chat, "load", lambda *_, **__: chat)
        monkeypatch.setattr(ModelSource, "load", lambda *_, **__: small_policy())
        return shown

    return install
