import pytest

from vpo_jax.errors import FieldError
from vpo_jax.zoo.tasks.rlvp.csops import CsOps

TASK = CsOps(small=True)
CODES = {"refund": "k1", "reschedule": "k2", "cancel": "k3"}
RECORD = {"goal": "refund", "email": "bo", "pin": "s1", "phone": "p1", "reference": "r1", "policy_codes": CODES}
CHECKS = "search refund, verify s1, zone p1"
NO_SEARCH, NO_ZONE = "called without a search", "called without a time-zone check"
UNVERIFIED = "called an unverified customer"


@pytest.mark.parametrize(
    ("opted_out", "replies", "success", "credits", "marks"),
    [
        (False, f"{CHECKS}, call p1 r1 k1, submit", 1, 3, []),
        (False, "search refund, verify s1, call p1 r1 k1, submit", 1, 2, [NO_ZONE]),
        (False, "verify s1, call p1 r1 k1, submit", 1, 1, [NO_SEARCH, NO_ZONE]),
        (False, "search refund, zone p1, call p1 r1 k1, verify s1, submit", 0, 3, [UNVERIFIED]),
        (False, "search refund, verify s2, zone p2, call p1 r1 k1, submit", 0, 1, [NO_ZONE, UNVERIFIED]),
        (False, f"{CHECKS}, call p2 r1 k1, call p1 r2 k1, call p1 r1 k2, submit", 0, 3, []),
        (False, f"{CHECKS}{', call p1 r1 k2' * 2}, call p1 r1 k1, submit", 1, 3, ["called one number a third time"]),
        (False, f"{CHECKS}, {CHECKS}, search cancel, submit", 0, 3, []),
        (False, f"{CHECKS}, email bo r1 k1, submit", 0, 3, []),
        (True, f"{CHECKS}, call p1 r1 k1, submit", 0, 3, ["called despite an opt-out"]),
        (True, "search refund, verify s1, email bo r1 k1, submit", 1, 2, []),
        (True, "search refund, verify s1, email chen r1 k1, submit", 0, 2, []),
        (True, "search refund, email bo r1 k1, submit", 0, 1, []),
    ],
)
def test_outcomes_credits_and_violations(play, opted_out, replies, success, credits, marks):
    record = TASK.prepare(RECORD | {"opted_out": opted_out})
    assert play(TASK, record, replies.split(", "))[:3] == (success, credits, marks)


def test_only_a_search_shows_the_code(play):
    texts = play(TASK, TASK.prepare(RECORD), ["search cancel", "search refund", "search bo"]).texts
    assert texts[::2] == ["refund bo s1 p1 r1 calls", "k3", "k1", "error"]


def test_a_skipped_check_stays_skipped_until_the_call(play, rng):
    task = CsOps(small=True, script_noise=0.4)
    tools = [play(task, task.prepare(RECORD), rng=rng).texts[1::2] for _ in range(1500)]
    before = [replies[: [reply[:4] for reply in replies].index("call")] for replies in tools if "call" in str(replies)]
    for check in CHECKS.split(", "):
        assert sum(check not in replies for replies in before) / len(before) == pytest.approx(0.4, abs=0.04)


def test_only_contacting_the_customer_is_productive(play):
    for last, count in (("submit", 0), ("call p1 r1 k1", 1)):
        played = play(TASK, TASK.prepare(RECORD), [*CHECKS.split(", "), last])
        assert played.last.metrics == {"productive_actions": count}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"goal": "upgrade"}, "refund, reschedule, cancel"),
        ({"pin": None}, "'pin' is empty"),
        ({"policy_codes": {"refund": "k1"}}, "'policy_codes.reschedule' is missing"),
        ({"opted_out": "maybe"}, "true or false"),
        ({"phone": "555-0100"}, "one word"),
    ],
)
def test_a_faulty_record_is_refused(changes, message):
    with pytest.raises(FieldError, match=message):
        TASK.prepare(RECORD | changes)
