"""Each candidate's tokens, through the collector, with SmolLM2's tokenizer and the tiny policy's."""

import collections
import dataclasses
import itertools
import random
import re

import numpy as np
import pytest

import vpo_jax
from tests.support import SMOL
from vpo_jax.config.plan import Limits
from vpo_jax.model.tokenizer import load_tokenizer
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.spans import answer_spans
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.forms import filled
from vpo_jax.sampling.served import ServedChat
from vpo_jax.store.loading import ModelSource
from vpo_jax.tasks.base import blank_answers
from vpo_jax.types import Prompting, Reply
from vpo_jax.verify.pool import Failure
from vpo_jax.zoo import tiny

END = "<|im_end|>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Echo(vpo_jax.SingleTurnTask):
    name = "echo"

    def dimensions(self, record):
        return ("one",)

    def prompt(self, record):
        return record.get("prompt", "a")

    def parse(self, record, text):
        return text

    def reward(self, record, answer):
        return [float(answer) if answer == "crash" else 1]


class Listed(Echo):
    @classmethod
    def split(cls, reply, count):
        return [*(x.strip() for x in reply.rpartition(":")[2].split(";")), *[None] * count][:count]


class Lines(Echo):
    one_line = True


class Given:
    """Both the sampler, which has its reply in advance, and the scorer."""

    def __init__(self, task, reply):
        self.task, self.replies = task, [{0: reply}]

    def submit(self, requests):
        pass

    def results(self):
        while self.replies:
            yield self.replies.pop()

    def score(self, batches, pending):
        for job in itertools.chain(*batches):
            try:
                yield {job.id: self.task.step(job.state, job.text)}
            except ValueError as error:
                yield {job.id: Failure("crash", str(error))}


@pytest.fixture(scope="module")
def smol():
    return Chat.load(ModelSource.find(SMOL).folder)


def spanned(chat, ids, count, task=None, stop="stop", **record):
    """The text of each candidate's tokens."""
    task, ids = task or Echo(), chat.reply_ids(ids) if isinstance(ids, str) else ids
    given = Given(task, Reply(chat.reply_text(ids), ids, np.zeros(len(ids)), stop))
    limits = Limits(max_prompt_tokens=999, max_new_tokens=999, max_context_tokens=9999, free_form=True)
    problem = pose(task, chat, 0, record, Prompting(count))
    (group,) = Collector(task, chat, given, given, limits).sample([problem], 1, [(0,)])
    return [chat.tokenizer.decode(ids[slice(*x.span)]) for x in group.episodes[0].candidates]


def tagged(n, text):
    return f"<response_{n}>{text}</response_{n}>"


A, B, C = tagged(1, "né 中文 🦜"), tagged(2, "b"), tagged(3, "")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<think>Hm.</think>\n{A}", [f"<think>Hm.</think>\n{A}{END}"]),
        (f"{A}\n{B}\n{C}", [f"{A}\n", f"{B}\n", C + END]),
        (f"\n\n {A}\n{B}\nDone.", [f"\n\n {A}\n", f"{B}\nDone.{END}"]),
        (f"🦜 Here:\n{B}\n{A}", [A + END, f"{B}\n"]),
        (f"<think>{tagged(1, 'x')} {B}</think>\n{A}\n{B}", [f"{A}\n", B + END]),
        (f"I use `{B}` and\n{A}\n{B}\nas in `{B}`", [f"{A}\n", f"{B}\nas in `{B}`{END}"]),
        (f"{B}\n{A}\n{B}", [f"{A}\n", B + END]),
        (f"{A}\n<response_2>b\n{C}", [f"{A}\n<response_2>b\n", END, C + END]),
        (f"<think>{A}{B}", [f"<think>{A}{B}{END}"] * 2),
        (A + B, [A[:-1], f">{B}{END}"]),  # "><" is one token.
        (f"So\n{tagged(1, 'crash')}\n{B}", [f"{tagged(1, 'crash')}\n", B + END]),
    ],
)
def test_the_answers_part_a_free_reply_from_the_first_opening_tag_on(smol, reply, expected):
    assert spanned(smol, reply, len(expected)) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("né\nné\nné\n", ["né\n", "né\n", f"né\n{END}"]),
        ("a\nb\n\n", ["a\n", "b", f"\n\n{END}"]),
        ("<think>x\ny</think>\n\na\nb", ["a\n", f"b{END}", END]),
    ],
)
def test_answers_in_lines_have_their_lines(smol, reply, expected):
    assert spanned(smol, reply, 3, Lines()) == expected


def test_a_guided_reply_is_parted_where_the_sampler_opens_each_answer(smol):
    """It has no stop token, also where the policy drew one and the sampler wrote a closing tag in its place."""
    ids = filled(smol, blank_answers(Echo(), 3), f"{A}\n{B}\n{C}", closing_tags=True)[0][:-1]
    assert spanned(smol, ids, 3) == [f"{A}\n", f"{B}\n", C]


def test_tags_in_reasoning_that_the_prompt_opened_and_the_limit_cut_off_are_no_answers(smol):
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>"}]
    reply = f"So\n{A}\n{B}\n{C}"
    assert spanned(smol, smol.reply_ids(reply)[:-1], 3, stop="length", prompt=begun) == [reply] * 3


def test_answers_that_a_task_splits_its_own_way_begin_at_their_text(smol):
    assert spanned(smol, "Is it one or 中? So: one; one; 中", 4, Listed()) == [" one;", " one; ", f"中{END}", END]


def test_the_tiny_policys_words(tmp_path):
    reply = f"a , b {tagged(1, 'a b')} {tagged(3, 'b')}"
    tiny._write_description(tmp_path, collections.Counter(re.findall(tiny._WORD, reply)), {})
    expected = [tagged(1, " a b "), "<|end|>", tagged(3, " b ") + " <|end|>"]
    assert spanned(Chat(load_tokenizer(tmp_path), (0,)), reply, 3) == expected


def test_any_tokens_before_and_within_the_answers_leave_the_tags_where_they_are(smol):
    """Among them are pieces of characters, and padding, which the verifier does not see."""
    rng, texts = random.Random(0), smol.token_texts
    tokens = [i for i, x in enumerate(texts) if "\ufffd" in x] + [*range(1000, 1200)] + [smol.tokenizer.pad_token_id]
    tokens = [i for i in tokens if not set(texts[i]) & set("'\"`")]
    for _ in range(50):
        ids, starts = [*smol.text_ids("So"), *rng.choices(tokens, k=9)], []
        for n in (1, 2, 3):
            starts.append(len(ids))
            ids += [*smol.text_ids(f"<response_{n}>"), *rng.choices(tokens, k=9), *smol.text_ids(f"</response_{n}>")]
        answers = Echo().split(smol.reply_text(np.array(ids)), 3)
        assert answer_spans(smol, np.array(ids), answers, "response") == [*itertools.pairwise([*starts, len(ids)])]


def test_without_tokens_there_is_no_span(smol):
    assert answer_spans(smol, np.zeros(0, int), [""], "response") == [None]
    assert answer_spans(ServedChat(), np.array([4, -1, -1]), ["a", "b"], "response") == [None, None]
    assert answer_spans(ServedChat(), np.array([4, -1, -1]), ["a"], "response") == [(0, 3)]
