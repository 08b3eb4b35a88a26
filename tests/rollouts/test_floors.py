"""A reply cannot escape its penalty by breaking the verifier. The replies are given, and the workers are real."""

import contextlib
import dataclasses
import functools
import sys

import jax
import numpy as np
import pytest

import vpo_jax
from tests.rollouts.test_attempts import Given
from tests.support import SMOL, plan_of
from vpo_jax.errors import UserError
from vpo_jax.evaluation.pools import rows_of
from vpo_jax.methods.step import Step
from vpo_jax.model.hugging_face import find_model
from vpo_jax.rollouts.collector import Collector, check_verifier
from vpo_jax.rollouts.metrics import step_metrics
from vpo_jax.rollouts.problems import limits_for, pose
from vpo_jax.rollouts.revision import sample_chains
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.search.searcher import ProblemSearch, Searcher, SearchPlan
from vpo_jax.search.strategies import Resample
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.advantages import gather_rewards
from vpo_jax.training.assembly import epochs_of
from vpo_jax.training.batching import minibatches
from vpo_jax.verify.failures import Watch

RECORD = {"prompt": "Name a digit."}
TASKS = """
import os, socket, time
import vpo_jax

def number(text):
    if text == "hang":
        time.sleep(60)
    if text == "die":
        os._exit(3)
    if text == "out":
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            socket.create_connection(closed.getsockname())
    return None if text == "none" else float(text) if text in ("nan", "inf") else int(text)

def check(public, answer):
    return 1 / (answer != "7") < 0

@vpo_jax.task(dimensions=["digit"], deadline=1, review=check)
def raising(record, answer):
    return None if (value := number(answer)) is None else value / 9

@vpo_jax.task(dimensions=["digit"])
def zero(record, answer):
    return int(answer) / 9 if answer.isdecimal() else 0

def verl(solution_str):
    return -number(solution_str)

@vpo_jax.task(deadline=1)
def trl(completions, **_):
    values = [number(text or "0") for text in completions]
    return [value - sum(values) / len(values) for value in values]

def pairwise(completions, **_):
    values = [int(text) for text in completions]
    return [sum(1 / (x + y) for y in values[:i] + values[i + 1 :]) / (len(values) - 1) for i, x in enumerate(values)]

def staged(completions, trainer_state):
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

def no_mud(world, action):
    return vpo_jax.violation("mud") if action == "mud" else vpo_jax.credit("map") if action == "map" else None

class Walk(vpo_jax.Environment):
    '''Each turn costs 1, and coming home pays 10.'''

    objectives, rules, default_turns, growing_chat = ("gain",), (no_mud,), 4, True

    def reset(self, record):
        return 0, "Walk."

    def parse(self, world, reply):
        return reply

    def oracle(self, world, action):
        return float(action == "home")

    def act(self, world, action):
        gain = {"home": 10, "coin": 3, "walk": 0, "mud": 0, "map": 0}[action] - 1
        return vpo_jax.Move(world, "Go on.", action == "home", action == "home", {"gain": gain})
"""


@pytest.fixture(scope="module")
def chat():
    return Chat.load(find_model(SMOL, weights=False))


@pytest.fixture(scope="module")
def bench(tmp_path_factory, chat):
    """Gives a task's part of a run, and a collector whose episodes follow these scripts."""
    (path := tmp_path_factory.mktemp("floors") / "breakable.py").write_text(TASKS)
    before = list(sys.path)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(name):
            task = make_task(f"{path}:{name}")
            return task, stack.enter_context(PoolScorer(task, workers=1, shared=False))

        def make(name, *scripts, method="grpo", **settings):
            task, scorer = opened(name)
            part = plan_of(task=task, method=method, max_new_tokens=16, prompts_per_step=1, **settings).parts[""]
            return part, Collector(task, chat, Given(chat, scripts), scorer, part.plan.limits)

        yield make
    sys.path[:] = before


def posed(collector, **prompting):
    return pose(collector.task, collector.chat, 0, RECORD, vpo_jax.Prompting(**prompting))


def play(bench, name, *replies, **prompting):
    part, collector = bench(name, *(x if isinstance(x, list) else [x] for x in replies))
    return part, collector.sample([posed(collector, **prompting)], len(replies), [(0,)])[0]


def step_of(number, part, collector, watch):
    part = part._replace(setup=dataclasses.replace(part.setup, records=[RECORD]))
    return Step(number, part.setup, None, epochs_of(part, collector.chat), collector, watch)


def rewards(group):
    return [None if x.unscored else x.rewards[:, 0].tolist() for x in group.episodes]


def several(*answers):
    return "".join(f"<response_{i}>{x}</response_{i}>" for i, x in enumerate(answers, 1) if x)


def advantages(part, group):
    return np.asarray(part.method.estimator(jax.random.key(0), gather_rewards([group], part.setup, 1)))


def test_junk_that_raises_trains_and_is_measured_as_junk_that_scores_0(bench):
    def outcome(name):
        part, group = play(bench, name, "9", "junk", "3", "more junk", "0", "x")
        rows = [(x.text, x.rewards, x.score, x.solved) for x in rows_of(part.setup.task, group, 0)]
        return advantages(part, group).tolist(), rows, step_metrics([group])

    raising, zero = outcome("raising"), outcome("zero")
    assert raising == (*zero[:2], zero[2] | {"verifier_failures": 0.5})
    assert zero[0][0][1] < 0 and len(zero[1]) == 6


def test_the_update_trains_on_a_failed_reply_and_not_on_an_unscored_one(bench, chat):
    part, group = play(bench, "raising", "9", "junk", "none")
    (rows,) = minibatches([group], vpo_jax.Advantages(advantages(part, group)), plan_of().plan.batching)
    assert [chat.reply_text(row.tokens) for row in rows] == ["9", "junk"]


def test_only_an_outage_none_or_nan_leaves_a_reply_unscored(bench):
    part, group = play(bench, "raising", "9", "junk", "inf", "hang", "die", "out", "none", "nan")
    assert rewards(group) == [[1], *[[0]] * 4, *[None] * 3]
    assert [x.stop for x in group.episodes] == ["done", "crash", "crash", "timeout", "crash", *["unscored"] * 3]
    assert [(x.failed, len(x.candidates)) for x in group.episodes] == [(0, 1), *[(1, 1)] * 4, *[(0, 0)] * 3]
    assert gather_rewards([group], part.setup, 1).mask.tolist() == [[True] * 5 + [False] * 3]
    metrics = step_metrics([group])
    assert [metrics[x] for x in ("reward", "verifier_failures", "unscored")] == [0.2, 4 / 8, 3 / 8]


@pytest.mark.parametrize("name", ["raising", "trl"])
def test_a_reply_that_a_service_never_gave_is_unscored(bench, name):
    class Flaky(Given):
        def results(self):
            for batch in super().results():
                yield {row: dataclasses.replace(x, error="No reply." * (row == 1)) for row, x in batch.items()}

    _, collector = bench(name)
    collector = dataclasses.replace(collector, sampler=Flaky(collector.chat, [["9"], ["die"], ["9"]]))
    episodes = collector.sample([posed(collector)], 3, [(0,)])[0].episodes
    assert [(x.unscored, x.error) for x in episodes] == [(False, ""), (True, "No reply."), (False, "")]


@pytest.mark.parametrize("bad", ["junk", "die", "hang"])
def test_one_bad_answer_of_a_reply_costs_only_itself(bench, bad):
    _, group = play(bench, "raising", several("9", bad, None), candidates=3)
    assert rewards(group) == [[1, 0, 0]] and group.episodes[0].failed
    assert [(x.text, bool(x.error)) for x in group.episodes[0].candidates] == [("9", 0), (bad, 1), ("", 0)]


@pytest.mark.parametrize("bad", ["junk", "die", "hang"])
def test_a_group_is_scored_without_its_bad_answer_which_gets_the_lowest_reward(bench, bad):
    assert rewards(play(bench, "trl", "1", bad, "5")[1]) == [[-2], [-2], [2]]


def test_a_group_of_several_answers_a_reply_keeps_its_sound_and_its_missing_ones(bench):
    _, group = play(bench, "trl", several("8", "junk"), several(None, "1"), candidates=2)
    assert rewards(group) == [[5, -3], [-3, -2]]


def test_a_function_that_needs_two_answers_blames_only_those_at_fault(bench):
    _, group = play(bench, "pairwise", "0", "junk", "1", "0")  # The two zeros fail only together.
    assert rewards(group) in ([[1], [0], [1], [0]], [[0], [0], [1], [1]])


def test_an_outage_in_a_group_call_costs_no_reply_its_reward(bench):
    assert rewards(play(bench, "trl", "1", "out", "5")[1]) == [None] * 3


def test_without_a_stated_floor_a_failure_gets_the_groups_lowest(bench):
    part, group = play(bench, "verl", "1", "junk", "5")
    assert rewards(group) == [[-1], [-5], [-5]]
    assert [row.score for row in rows_of(part.setup.task, group, 0)] == [-1, -5, -5]


def test_an_answer_that_breaks_the_review_gets_the_floors(bench):
    assert rewards(play(bench, "raising", "9", "7", review=True)[1]) == [[1], [0]]


def test_a_failed_answer_is_revised_like_a_wrong_one_and_its_chain_is_floored(bench):
    _, collector = bench("verl", ["5", "junk"], ["junk", "2"])
    (group,) = sample_chains(collector, [posed(collector)], 2, (0,), 1)
    assert rewards(group) == [[-5], [-2]] and all(x.failed for x in group.episodes)


def test_search_gives_a_failure_the_lowest_of_its_problems_tries_and_stops_if_nothing_is_scored(bench):
    def scores(*replies):
        _, collector = bench("verl", replies)
        plan = SearchPlan(stop="oracle", budget=len(replies), width=1, candidates=1, seed=0)
        Searcher(plan, collector, lambda _: None).search([search := ProblemSearch(posed(collector), Resample())])
        return [x.row and x.row.score for x in search.tries]

    assert scores("out", "junk", "3", "1") == [None, -3, -3, -1]
    with pytest.raises(UserError, match="2 of 2 answers could not be scored"):
        scores("out", "out")


def test_the_value_of_a_state_counts_the_rollouts_that_break_the_verifier(bench):
    scripts = [["walk", "home", "home", "home"], ["break", "break"], ["break"], ["break"]]
    part, collector = bench("Walk", *scripts, method="mc_pr", group_size=2, value_rollouts=2)
    (group,) = part.method.collect(step_of(1, part, collector, Watch()))
    assert [turn.signals["value"] for turn in group.episodes[0].turns] == [9 / 2, 0]
    assert rewards(group) == [[8], [-4]] and advantages(part, group)[0, 1, 0] < 0


WALKS = ["walk", "home"], ["mud", "mud", "walk", "walk"], ["break"], ["coin", "map", "break"]


def test_breaking_an_environment_costs_as_much_as_playing_on_badly(bench):
    part, group = play(bench, "Walk", *WALKS)
    assert rewards(group) == [[8], [-4], [-4], [-4]]
    totals = [row.rewards for row in rows_of(part.setup.task, group, 0)]
    assert [(x["violations"], x["credits"]) for x in totals] == [(0, 0), (2, 0), (2, 0), (2, 0)]
    assert [x.turns[-1].signals["oracle"] for x in group.episodes] == [1, 0, -1, -1]
    assert rewards(play(bench, "Walk", ["walk", "home"], ["break"])[1]) == [[8], [-4]]  # Nobody has played on badly.


@pytest.mark.parametrize("method", ["grpo", "maxrl", "vpo_pool", "rlvp", "vpr"])
def test_no_method_prefers_the_turn_that_breaks_to_a_bad_turn(bench, method):
    part, _ = bench("Walk", method=method, group_size=4, **{"scripted_episode": False} if method == "rlvp" else {})
    found = advantages(part, play(bench, "Walk", *WALKS)[1])[0]
    good, bad, broken, _ = found if found.ndim == 1 else (found[0, 1], *found[1:, 0])
    assert broken <= bad < good


def test_small_steps_with_much_junk_go_on_and_a_verifier_that_always_fails_stops_them(bench, caplog):
    def steps(replies):
        part, collector = bench("raising", *replies)
        watch = Watch()
        for number in range(len(replies[0])):
            (step := step_of(number + 1, part, collector, watch)).sample(step.problems(), len(replies))

    steps([["junk"] * 3 + ["1"] * 2] * 4)
    assert sum("get the floors" in x and "invalid literal" in x for x in caplog.messages) == 1
    with pytest.raises(UserError, match=r"(?s)verifier failed.*Traceback.*breakable\.py.*invalid literal"):
        steps([["junk"] * 4] * 4)


def test_a_trl_functions_schedule_advances_with_the_step(bench):
    part, collector = bench("staged", ["1"], steps=8)
    step = step_of(3, part, collector, Watch())
    assert rewards(step.sample([posed(collector)], 1)[0]) == [[2 / 8]]


def test_an_evaluation_stops_if_the_verifier_fails_on_nearly_everything_or_scores_nothing(bench):
    assert len(check_verifier([play(bench, "raising", *["junk"] * 16, *["1"] * 4)[1]])) == 16
    with pytest.raises(UserError, match="failed on 16 of 16"):
        check_verifier([play(bench, "raising", *["junk"] * 16, *[""] * 16)[1]])
    with pytest.raises(UserError, match=r"(?s)2 of 2 answers could not be scored.*ConnectionRefusedError"):
        check_verifier([play(bench, "raising", "out", "out")[1]])


def test_more_answers_than_a_reply_can_hold_are_refused_but_attempts_are_not():
    def check_room(task, candidates, tokens):
        limits_for(task, candidates, 4096, None, tokens, None, free_form=False)

    check_room(make_task("maze"), 8, 8)
    check_room(make_task("courier"), 1000, 8)
    with pytest.raises(UserError, match="8 tokens cannot hold 1000 answers"):
        check_room(make_task("maze"), 1000, 8)
