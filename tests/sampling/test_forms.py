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
from vpo_jax.sampling import decoding, forms, layout
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Form, Request, replies_to
from vpo_jax.tasks.parsing import LINE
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


def in_form(chat, form):
    return replies_to(Engine(small_policy(), chat, SAMPLING), [x._replace(form=x.form and form) for x in REQUESTS])[:64]


def replay(draws, endings, spare):
    """The text that these draws of the policy's must give, and whether an answer was cut."""
    text, cut, draws = "", False, collections.deque(WORDS[x] for x in draws)
    for before, tag in [("<a>", "</a>"), ("\n<x><b>", "</b>")]:
        own, spent, ending = "", 0, None
        while not ending:
            word, spent = draws.popleft(), spent + 1
            in_a_tag = any(x.startswith((own + word)[(own + word).rfind("<") :]) for x in ("</a>", "</b>"))
            in_a_tag |= any(x in own[-3:] + word and x not in own[-3:] for x in ("</a>", "</b>"))
            ending = (
                "stop" if word == "$" else "tag" if tag in own + word else "share" * (spent >= 5 + spare + 5 * in_a_tag)
            )
            own += word * (ending != "stop" and not (ending == "share" and spare))
        endings[ending] += 1
        text, cut = text + before + own + tag * (ending != "tag"), cut or ending == "share"
    assert not draws
    return text + "</x>", "length" if cut else "stop"


@pytest.mark.parametrize("closing_tags", [False, True])
def test_a_blank_ends_at_its_tag_a_stop_or_its_share_and_the_sampler_writes_the_rest(chat, closing_tags):
    endings = collections.Counter()
    for reply in in_form(chat, FORM._replace(closing_tags=closing_tags)):
        assert (reply.text, reply.stop) == replay(reply.drawn[reply.drawn >= 0], endings, not closing_tags)
        assert reply.length == (reply.drawn >= 0).sum() and 0 not in reply.token_ids
    assert min(endings[x] for x in ("stop", "tag", "share")) > 5


def test_a_line_ends_with_one_token_past_its_share_and_the_sampler_adds_none(chat):
    endings = collections.Counter()
    for reply in in_form(chat, Form(LINE * 3, 12)):
        ends = np.flatnonzero(reply.token_ids == WORDS.index("\n"))
        lengths, last_draws = np.diff(ends, prepend=-1) - 1, [WORDS[x] for x in reply.drawn[ends]]
        assert reply.sampled.all() and len(ends) == 3 and ends[-1] == reply.length - 1 and lengths.max() <= 4
        cut = [word not in "$\n" for word in last_draws]
        assert (lengths[cut] == 4).all() and (reply.stop == "length") == any(cut)
        endings.update(zip(lengths == 4, cut, strict=True))
    assert min(endings[x] for x in [(True, True), (True, False), (False, False)]) > 5


def test_the_samplers_tokens_go_through_the_model_together_and_change_no_draw(chat, monkeypatch):
    steps, decode, form = [], decoding.decode, Form("<think></think>\n<think></think>\n<think></think>", 9)

    def counted(*arguments):
        cache, rows, draws = decode(*arguments)
        steps.append(int(np.flatnonzero(np.any(draws.tokens, 1) | np.any(draws.chosen, 1)).max(initial=-1)) + 1)
        return cache, rows, draws

    monkeypatch.setattr(decoding, "decode", counted)
    requests = [x._replace(form=form) for x in REQUESTS[:32]]
    together = replies_to(Engine(small_policy(), chat, SAMPLING), requests)
    assert sum(steps) < min(len(x.token_ids) for x in together) / 2
    monkeypatch.setattr(forms, "_PATIENCE", 0)
    decode.clear_cache()
    for ours, theirs in zip(together, replies_to(Engine(small_policy(), chat, SAMPLING), requests), strict=True):
        assert (ours.text, ours.stop) == (theirs.text, theirs.stop)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=2e-5)
    decode.clear_cache()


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
    form = forms.form_for("<a></a><b></b>", chat, np.array(chat.text_ids(prompt)), 40, 4096, False)
    assert form == Form(f"{opening}</think>\n\n<a></a><b></b>", 40)
    script = forms.Forms.of(chat, [form], 40).guide.script
    assert script[script[:, 1] > 0, 1].tolist() == [20, 10, 10]


def test_the_tags_come_on_top_of_the_budget_but_within_the_context(chat):
    form = forms.form_for(FORM.text, chat, PROMPTS[1], 100, 64, False)
    assert 60 <= len(PROMPTS[1]) + forms.Forms.of(chat, [form], 100).longest <= 64


def test_a_demonstration_is_cut_into_tokens_where_the_form_is():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate([*"$<>/ax", ">x"])}, [(">", "x")]))
    merging = Chat(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="$"), (0,))
    assert 6 in merging.reply_ids("<a>x</a>")
    ids, drawn = forms.filled(merging, "<a></a>", "<a>x</a>", closing_tags=True)
    assert ids.tolist() == [1, 4, 2, 5, 1, 3, 4, 2, 0] and drawn is None
    ids, drawn = forms.filled(merging, "<a></a>x", "<a>x</a>x", closing_tags=False)  # The stop token is what is taught.
    assert ids.tolist() == [1, 4, 2, 5, 1, 3, 4, 2, 5] and drawn.tolist() == [-1, -1, -1, 5, 0, -1, -1, -1, -1]
    assert forms.filled(merging, "<a></a>", "x", closing_tags=False) is None
