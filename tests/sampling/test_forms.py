"""Replies that fill in a form, against a replay in plain Python and the uncached model."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import tokenizers
import transformers

from tests.support import plain_logprobs, plan_of, repeated, small_policy
from vpo_jax.config.plan import Sampling
from vpo_jax.model.logprobs import Softmax
from vpo_jax.sampling import forms, layout
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Form, Request, replies_to
from vpo_jax.training.batching import episode_rows
from vpo_jax.training.learner import Learner
from vpo_jax.types import Episode, Feedback, Turn

# A random policy often closes a tag with these, and cuts it into tokens in many ways.
WORDS = ["$", *"</ab>x\nthink", "</", "</a", "</b", "a>", "b>", ">x", "x</a>", "</b>x", "x</"]
FORM = Form("<a></a>\n<x><b></b></x>", 11)
SAMPLING = Sampling(temperature=2.0, max_new_tokens=9, cache_tokens=10_000)
PROMPTS = [np.array([3, 4, 6]), np.array([6] * 9), np.array([7])]
SEEDS = np.random.default_rng(0).integers(2**32, size=(96, 2), dtype=np.uint32)
REQUESTS = [Request(i, i // 32, PROMPTS[i // 32], SEEDS[i], form=FORM if i < 64 else None) for i in range(96)]


@pytest.fixture(scope="module")
def chat():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(WORDS)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$"), (0,))


@pytest.fixture(scope="module")
def replies(chat):
    return replies_to(Engine(small_policy(), chat, SAMPLING), REQUESTS)


def replay(draws, endings):
    """The text that these draws of the policy's must give, and whether an answer was cut."""
    text, cut, draws = "", False, collections.deque(WORDS[x] for x in draws)
    for before, tag in [("<a>", "</a>"), ("\n<x><b>", "</b>")]:
        own, spent, ending = "", 0, None
        while not ending:
            word, spent = draws.popleft(), spent + 1
            in_a_tag = any(x.startswith((own + word)[(own + word).rfind("<") :]) for x in ("</a>", "</b>"))
            in_a_tag |= any(x in own[-3:] + word and x not in own[-3:] for x in ("</a>", "</b>"))
            own += word * (word != "$")
            ending = "stop" if word == "$" else "tag" if tag in own else "share" * (spent >= 5 + 5 * in_a_tag)
        endings[ending] += 1
        text, cut = text + before + own + tag * (ending != "tag"), cut or ending == "share"
    assert not draws
    return text + "</x>", "length" if cut else "stop"


def test_a_blank_ends_at_its_tag_a_stop_or_its_share_and_the_sampler_writes_the_rest(replies):
    endings = collections.Counter()
    for reply in replies[:64]:
        assert (reply.text, reply.stop) == replay(reply.drawn[reply.drawn >= 0], endings)
        assert reply.length == (reply.drawn >= 0).sum() and 0 not in reply.token_ids
    assert min(endings[x] for x in ("stop", "tag", "share")) > 5


def test_the_logprobs_are_those_of_the_policys_draws_in_the_context_that_it_was_fed(chat, replies):
    for request, reply in list(zip(REQUESTS, replies, strict=True))[:64:4]:
        own = np.flatnonzero(reply.drawn >= 0)
        prefixes = [([*request.prompt, *reply.token_ids[:place]], [reply.drawn[place]]) for place in own]
        sequences, where = repeated([*prefixes, *[([0], [])] * (20 - len(own))], 64)
        logprobs, entropies = jax.jit(plain_logprobs, static_argnums=(2, 3))(small_policy(), sequences, 2.0, chat.size)
        np.testing.assert_allclose(reply.logprobs[own], logprobs[where], atol=2e-5)
        assert reply.entropy == pytest.approx(float(entropies[where].sum()), rel=1e-4)
        assert not np.delete(reply.logprobs, own).any()


def test_the_trainer_scores_the_same_draws_and_the_tags_carry_no_loss(chat, replies):
    turns = [Turn(x.prompt, reply, np.zeros((1, 1)), Feedback(())) for x, reply in zip(REQUESTS, replies, strict=True)]
    rows = [
        episode_rows(Episode((turn,), "done"), [np.ones(len(turn.reply.token_ids), np.float32)])[0]
        for turn in turns[60:68]
    ]
    assert [row.weights.sum() for row in rows] == [reply.length for reply in replies[60:68]]
    run = plan_of(method="grpo", kl_coef=0.0)
    learner = Learner(small_policy(), Softmax(2.0, chat.size), run.loss, run.optimizer, run.plan.batching)
    assert any((row.targets != row.tokens).any() for row in rows[:4])
    assert learner.gradient(rows)[1]["logprob_gap"] < 1e-5 * sum(row.weights.sum() for row in rows)


def test_a_reply_depends_on_neither_its_neighbours_forms_nor_the_mesh_nor_the_cache(chat, replies, monkeypatch):
    alone = replies_to(Engine(small_policy(), chat, SAMPLING), REQUESTS[64:])
    monkeypatch.setattr(layout, "_CPU_PAGE", 8)
    tight = dataclasses.replace(SAMPLING, cache_tokens=400, few_shapes=True)
    crowded = replies_to(Engine(small_policy("fsdp=2,tp=2"), chat, tight), REQUESTS)
    for ours, theirs in [*zip(alone, replies[64:], strict=True), *zip(crowded, replies, strict=True)]:
        assert (ours.text, ours.stop, ours.length) == (theirs.text, theirs.stop, theirs.length)


@pytest.mark.parametrize(("thinking", "prompt", "opening"), [(True, "x", "<think>"), (False, "x<think>\n", "")])
def test_a_model_that_thinks_gets_half_of_the_budget_for_that(chat, thinking, prompt, opening):
    chat = dataclasses.replace(chat, thinking=thinking)
    form = forms.form_for("<a></a><b></b>", chat, np.array(chat.text_ids(prompt)), 40, 4096)
    assert form == Form(f"{opening}</think>\n\n<a></a><b></b>", 40)
    script = forms.Forms.of(chat, [form], 40).guide.script
    assert script[script[:, 1] > 0, 1].tolist() == [20, 10, 10]


def test_the_tags_come_on_top_of_the_budget_but_within_the_context(chat):
    form = forms.form_for(FORM.text, chat, PROMPTS[1], 100, 64)
    assert 60 <= len(PROMPTS[1]) + forms.Forms.of(chat, [form], 100).longest <= 64


def test_a_demonstration_is_cut_into_tokens_where_the_form_is():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate([*"$<>/ax", ">x"])}, [(">", "x")]))
    merging = Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$"), (0,))
    assert 6 in merging.reply_ids("<a>x</a>")
    assert forms.filled_ids(merging, "<a></a>", "<a>x</a>").tolist() == [1, 4, 2, 5, 1, 3, 4, 2, 0]
    assert forms.filled_ids(merging, "<a></a>", "x") is None
