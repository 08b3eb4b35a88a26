"""The collector on a live environment, with a sampler that says what each test tells it to."""

import dataclasses
import types

import numpy as np
import pytest

from tests.rollouts.test_collector import chat  # noqa: F401
from tests.rollouts.test_scorer import two_hosts  # noqa: F401
from tests.verify.shell import Log, Shell
from tests.verify.test_pool import wait_until
from vpo_jax.config.plan import Limits
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.training.signals import Stopped, StopRequest
from vpo_jax.types import Prompting, Reply

# ruff: noqa: F811
LIMITS = Limits(max_prompt_tokens=100, max_new_tokens=4, max_context_tokens=400)


class Recital:
    """Each row replies with the words of its line, one a turn. At a function, it calls that."""

    def __init__(self, chat, lines):
        self.chat, self.lines, self.requests = chat, [list(line) for line in lines], []

    def submit(self, requests):
        self.requests += requests

    def keep(self, ids):
        pass

    def results(self):
        while self.requests:
            request = self.requests.pop()
            text = word() if callable(word := self.lines[request.id].pop(0)) else word
            ids = self.chat.reply_ids(text, request.prompt)
            yield {request.id: Reply(text, ids, np.zeros(len(ids), np.float32), "stop")}


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture(scope="module")
def scorer():
    with PoolScorer(Shell(replayable=True), workers=2, shared=False) as scorer:
        yield scorer


def play(chat, scorer, problem, *lines):
    collector = Collector(Shell(), chat, Recital(chat, lines), scorer, LIMITS)
    return collector.sample([problem], len(lines), [(0,)])[0].episodes


def posed(chat, log):
    return pose(Shell(), chat, 0, log.record, Prompting())


def seen(episode):
    return [turn.feedback.observation for turn in episode.turns]


def test_a_world_is_closed_as_soon_as_its_episode_ends_in_any_way(chat, scorer, log):
    def last():
        wait_until(lambda: len(log.of("close")) == 3)
        return "1"

    lines = ["4", "6"], ["1", "raise"], ["1", "ramble"], ["1", "2", "3", last]
    episodes = play(chat, scorer, posed(chat, log), *lines)
    assert [episode.stop for episode in episodes] == ["done", "crash", "context", "turn_limit"]
    assert seen(episodes[3]) == ["1", "3", "6", "7"]
    wait_until(lambda: log.closed(4))
    assert not log.leftovers()


def test_each_attempt_in_a_chat_has_a_new_world(chat, scorer, log):
    problem = dataclasses.replace(posed(chat, log), prompting=Prompting(3), restarts=("Again.",) * 2)
    (episode,) = play(chat, scorer, problem, [*"1111", "4", "6", *"2222"])
    assert seen(episode) == [*"1234", "4", None, *"2468"]
    wait_until(lambda: log.closed(3))


def test_an_attempt_that_kills_its_worker_has_the_floors_and_the_chat_goes_on(chat, log):
    problem = dataclasses.replace(posed(chat, log), prompting=Prompting(3), restarts=("Again.",) * 2)
    with PoolScorer(Shell(), workers=1, shared=False) as scorer:
        (episode,) = play(chat, scorer, problem, ["10", "1", "die", "10"])
    assert episode.failed and episode.rewards.tolist() == [[1], [0], [1]]


def test_a_stop_signal_closes_the_worlds_of_the_rollout_that_it_abandons(chat, scorer, log):
    stop = StopRequest()

    def signalled():
        stop._note(15, None)
        return "1"

    with pytest.raises(Stopped):
        stoppable = types.SimpleNamespace(score=lambda *given: stop.between(scorer.score(*given)))
        play(chat, stoppable, posed(chat, log), ["1", signalled], ["1", "1"])
    wait_until(lambda: log.closed(2))


def test_rollouts_from_the_middle_of_an_episode_each_replay_it(chat, scorer, log):
    (episode,) = play(chat, scorer, problem := posed(chat, log), ["3", "7"])
    first, second = episode.turns
    middle = dataclasses.replace(problem, prompt=second.context, state=first.feedback.state, turns_taken=1)
    assert list(map(seen, play(chat, scorer, middle, ["7"], ["1", "6"]))) == [[None], ["4", None]]
    wait_until(lambda: log.closed(3))


@pytest.mark.parametrize(
    ("noise", "replies", "stop"), [(0, "442", "done"), (0.5, "1111", "turn_limit"), (1, ["raise"], "unscored")]
)
def test_the_script_reads_the_live_world_with_its_own_settings(chat, scorer, log, noise, replies, stop):
    collector = Collector(Shell(script_noise=noise), chat, None, scorer, LIMITS)
    for group in collector.demonstrate([posed(chat, log)] * 2, (0,)):
        (episode,) = group.episodes
        assert ([turn.reply.text for turn in episode.turns], episode.stop) == (list(replies), stop)
    wait_until(lambda: log.closed(2))


def test_a_reset_that_raises_is_no_fault_of_the_reply(chat, scorer):
    problem = pose(Shell(), chat, 0, {"log": "/no/such/folder/log"}, Prompting())
    ((scripted,),) = [x.episodes for x in Collector(Shell(), chat, None, scorer, LIMITS).demonstrate([problem], (0,))]
    for episode in (scripted, *play(chat, scorer, problem, "1")):
        assert episode.unscored and "/no/such/folder" in episode.error


def test_each_episode_lives_on_one_host(chat, log, two_hosts):
    problem = posed(chat, log)

    def rollouts(scorer):
        scripted = Collector(Shell(), chat, None, scorer, LIMITS).demonstrate([problem] * 2, (0,))
        return [*map(seen, play(chat, scorer, problem, "1111", "2222")), *(seen(x.episodes[0]) for x in scripted)]

    assert two_hosts(Shell(), rollouts) == [[list("1234"), list("2468"), *[["4", "8", None]] * 2]] * 2
    assert log.closed(4) and len({worker for _, _, worker in log.of("open")}) == 2
