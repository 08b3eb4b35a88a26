import numpy as np
import pytest

from vpo_jax.search import strategies
from vpo_jax.search.curves import budgets
from vpo_jax.search.rules import RULES, Seen, observe
from vpo_jax.types import WRONG, Candidate, Review


def replay(stop, answers, confidences):
    """How many tries the rule takes, and the one that it returns."""
    seen, rule = [], RULES[stop]
    for step, (answer, confidence) in enumerate(zip(answers, confidences, strict=True)):
        candidate = Candidate(answer, answer.strip() or None, (0.0,), False)
        seen.append(observe(stop, step, candidate, gain=0.0, confidence=confidence, verdict=None))
        if rule.stops(seen):
            break
    return len(seen), rule.choose(seen).step


@pytest.mark.parametrize(
    ("stop", "answers", "confidences", "expected"),
    [
        ("confidence", "abc", [3, 4, 9], (2, 1)),
        ("confidence", "abcd", [3, 3, 6.5, 9], (3, 2)),
        ("confidence", "abcd", [3, 2, 5, 4], (4, 2)),
        ("confidence", "a c", [3, 9, 2], (3, 0)),
        ("vote", "aaab", [1, 3, 2, 9], (3, 1)),
        ("vote", "abcab", [2, 3, 1, 2.5, 9], (4, 3)),
        ("vote", "aabc", [2, 2, 5, 1], (3, 2)),
        ("vote", "a  ab", [2, 9, 9, 3, 1], (5, 3)),
        ("vote", "abcde", [1, 2, 5, 4, 3], (5, 2)),
    ],
)
def test_the_confidence_rules_on_worked_cases(stop, answers, confidences, expected):
    assert replay(stop, answers, confidences) == expected


@pytest.mark.parametrize("review", [None, Review(True, 1.0, "fine"), Review(False, 0.5, "half")])
@pytest.mark.parametrize("stop", RULES)
def test_only_the_oracle_tells_a_right_answer_from_a_wrong_one(stop, review):
    right, wrong = (
        observe(stop, 0, Candidate("x", "x", (r,), r == 1, review), gain=r, confidence=3.0, verdict="True")
        for r in (1.0, 0.0)
    )
    assert (right == wrong) == (stop != "oracle")
    assert (wrong.feedback == WRONG) == (stop == "oracle" and not (review and not review.passed))


def test_budgets_double_and_end_at_the_budget():
    assert [budgets(n) for n in (1, 2, 8, 30)] == [[1], [1, 2], [1, 2, 4, 8], [1, 2, 4, 8, 16, 30]]


@pytest.mark.parametrize("strategy", ["mcts", "ab_mcts"])
def test_a_tree_climbs_where_revision_pays_and_leaves_the_global_generator_alone(strategy):
    def grow(seed):
        tree, seen = strategies.Tree(strategies.tree_algorithm(strategy, 4), [seed]), []
        for step in range(0, 60, 2):
            parent = tree.ask().parent
            score = parent.score if parent else 0.0
            seen += [Seen(step, "", "a", score=score + 0.3), Seen(step + 1, "", "a", score=score + 0.2)]
            tree.tell(seen[-2:])
        return [x.score for x in seen]

    np.random.seed(1)
    scores = grow(0)
    assert np.random.random() == np.random.RandomState(1).random_sample()
    assert max(scores) > 1 and scores == grow(0)
