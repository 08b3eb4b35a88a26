import dataclasses
import random

import pytest

import vpo_jax
from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Attempt, Candidate, Prompting, Review

RECORD = {"prompt": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "A number?"}]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Number(SingleTurnTask):
    name = "number"

    def dimensions(self, record):
        return ("value", "answered")

    def floors(self, record):
        return (-5.0, 0.0)

    def prompt(self, record):
        return record["prompt"]

    def parse(self, record, text):
        return text.removeprefix("=") if text.startswith("=") else None

    def reward(self, record, answer):
        return [float(answer), 1]

    def example(self, record, rng):
        return None if record.get("hard") else f"={rng.randrange(1000)}"


def play(reply, candidates=1):
    return Number().step(Number().start(RECORD, Prompting(candidates))[1], reply)


def demonstrate(record, candidates):
    return Number().demonstrate(Number().start(record, Prompting(candidates))[1], random.Random(0))


def test_a_demonstrated_set_has_different_answers_as_far_as_there_are_any():
    class Few(Number):
        def example(self, record, rng):
            return f"={rng.randrange(record['examples'])}"

    def sizes(examples, **prompting):
        task = Few()
        state = task.start(RECORD | {"examples": examples}, Prompting(3, **prompting))[1]
        sets = [task.split(task.demonstrate(state, random.Random(seed)), 3) for seed in range(30)]
        assert all(None not in own for own in sets)
        return {len(set(own)) for own in sets}

    assert (sizes(3), sizes(2), sizes(3, repeats=True)) == ({3}, {2}, {1, 2, 3})


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("a\nb\nc\n", ["a", "b", "c"]),
        ("a\n\nc\n", ["a", None, "c"]),
        ("<think>x\ny</think>\n\n a\r\n\nb\n\nc\nd", ["a", "b", "c"]),
        ("a", ["a", None, None]),
        ("", [None] * 3),
    ],
)
def test_answers_of_one_line_are_the_lines_of_a_reply(reply, answers):
    task = make_task(vpo_jax.task(lambda record, answer: {"long": len(answer)}, one_line=True))
    messages, state = task.start(RECORD, Prompting(3))
    assert "<" not in messages[-1]["content"] and [x.answer for x in task.step(state, reply).candidates] == answers


def test_drafts_in_the_reasoning_are_not_among_several_answers():
    drafts = "<think><response_1>=1</response_1><response_2>=2</response_2>"
    assert [x.answer for x in play(drafts, 2).candidates] == [None, None]
    assert [x.answer for x in play(drafts + "</think><response_2>=3</response_2>", 2).candidates] == [None, "3"]


def test_a_request_goes_to_the_user_and_not_into_a_begun_reply_or_a_result():
    for last in ({"role": "assistant", "content": "="}, {"role": "tool", "content": "7"}):
        messages = Number(small=True).start({"prompt": [*RECORD["prompt"], last]}, Prompting(2))[0]
        assert [message["content"] for message in messages] == ["Be kind.", "A number?\n\nx2", last["content"]]


def test_one_reply_ends_the_episode():
    feedback = play("=2")
    assert feedback.candidates == (Candidate("=2", "2", (2.0, 1.0), solved=True),)
    assert feedback.observation is None
    assert not play("=0.5").candidates[0].solved


def test_missing_and_unparsed_answers_get_the_floors():
    candidates = play("<response_3>=1</response_3><response_1>what</response_1><response_2>=9", 3).candidates
    assert [c.rewards for c in candidates] == [(-5, 0), (-5, 0), (1, 1)]
    assert [(c.text, c.answer) for c in candidates] == [("what", None), ("", None), ("=1", "1")]


def test_a_reward_under_its_floor_says_how_to_set_one():
    assert play("=-5").candidates[0].rewards == (-5, 1)
    with pytest.raises(UserError, match=r"'value' is -6, under its floor of -5.*floors="):
        play("=-6")


@pytest.mark.parametrize("reply", ["=nan", "=inf", "=-inf"])
def test_nan_is_no_verdict_and_an_infinite_reward_is_a_failure(reply):
    with pytest.raises(NoVerdictError if reply == "=nan" else OverflowError):
        play(reply)


def test_requests_go_in_the_last_message_and_leave_the_record_alone():
    prompting = Prompting(candidates=2, goal=(0.25, 0.75))
    system, user = Number().start(RECORD, prompting)[0]
    assert system == RECORD["prompt"][0]
    assert "value 0.25, answered 0.75" in user["content"] and "<response_2>" in user["content"]
    assert Number(small=True).start(RECORD, prompting)[0][1]["content"].split() == ["A", "number?", "0.2", "0.8", "x2"]
    assert Number().start(RECORD, Prompting())[0][1]["content"] == "A number?"


def test_demonstrations_parse_and_prefer_the_records_completion():
    assert len({candidate.answer for candidate in play(demonstrate(RECORD, 3), 3).candidates} - {None}) == 3
    assert demonstrate({**RECORD, "completion": "=7"}, 1) == "=7"
    assert demonstrate({**RECORD, "hard": True}, 2) is None


def test_defaults():
    assert Number().weights(RECORD) == (0.5, 0.5)
    with pytest.raises(UserError, match="--data"):
        Number().records("train")


class Hinted(Number):
    def public(self, record):
        return {"least": record["least"]} if "least" in record else None

    def review(self, public, answer):
        return Review(float(answer) >= public["least"], float(answer), f"saw {sorted(public)}")


def content(prompting, task=None):
    return (task or Number()).start(RECORD, prompting)[0][-1]["content"]


def test_a_revision_shows_the_problem_the_attempt_and_the_feedback_and_is_scored_as_any_answer():
    prompting = Prompting(revise=Attempt("={0}", "Too {low}."))
    assert (
        content(prompting).startswith("A number?")
        and "={0}" in content(prompting)
        and "Too {low}." in content(prompting)
    )
    assert content(prompting, Number(small=True)) == "A number?\n\ntried ={0} got Too {low}. again"
    assert Number().step(Number().start(RECORD, prompting)[1], "=2") == play("=2")


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("kind", ["revise", "verify"])
def test_no_prompt_tells_whether_the_attempt_was_right(kind, small):
    right, wrong = (content(Prompting(**{kind: Attempt("=1", solved=x)}), Number(small=small)) for x in (True, False))
    assert right == wrong and "=1" in right


@pytest.mark.parametrize("solved", [False, True])
def test_a_verdict_is_scored_against_the_attempt_and_never_under_silence(solved):
    prompting = Prompting(candidates=3, verify=Attempt("=1", "a hint", solved), review=True)
    assert "a hint" not in content(prompting) and "<response_1>" not in content(prompting)
    state = Number().start({**RECORD, "completion": "=7"}, prompting)[1]
    replies = Number().demonstrate(state, random.Random(0)), f"\\boxed{{{not solved}}}", "=2"
    assert [Number().step(state, reply).candidates for reply in replies] == [
        (Candidate(replies[0], str(solved), (-4, 1), solved=True),),
        (Candidate(replies[1], str(not solved), (-5, 0), solved=False),),
        (Candidate("=2", None, (-5, 0), solved=False),),
    ]


def test_each_candidate_is_reviewed_on_the_public_part_if_that_is_asked_for():
    def reviews(record, review):
        state = Hinted().start(record, Prompting(3, review=review))[1]
        return [
            x.review for x in Hinted().step(state, "<response_1>=3</response_1><response_2>=1</response_2>").candidates
        ]

    high, low, missing = reviews({**RECORD, "least": 2, "gold": 3}, True)
    assert (high, low) == (Review(True, 3, "saw ['least']"), Review(False, 1, "saw ['least']"))
    assert (missing.passed, missing.score) == (False, 0) and "No answer" in missing.feedback
    assert reviews({**RECORD, "least": 2}, False) == reviews(RECORD, True) == [None] * 3


def test_a_public_part_needs_a_review():
    class Half(Number):
        public = Hinted.public

    with pytest.raises(UserError, match="needs a `review`"):
        Half().step(Half().start({**RECORD, "least": 2}, Prompting(review=True))[1], "=1")
