import concurrent.futures
import threading

import pytest

from tests.verify.test_pool import make_task
from vpo_jax import hosts
from vpo_jax.errors import UserError
from vpo_jax.rollouts import scorer as scorer_module
from vpo_jax.rollouts.scorer import Job, PoolScorer
from vpo_jax.tasks.registry import make_task as task_of
from vpo_jax.types import Prompting


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(scorer_module, "_PATIENCE", 0.02)


@pytest.fixture
def two_hosts(monkeypatch):
    """Runs a function of a shared scorer in two threads, which gather as hosts do."""
    own, values, barrier = threading.local(), [None, None], threading.Barrier(2, timeout=60)

    def gather(value):
        values[own.host] = value
        barrier.wait()
        both = list(values)
        barrier.wait()
        return both

    def run(task, function):
        def on(host):
            own.host = host
            with PoolScorer(task, workers=1, shared=True) as scorer:
                return function(scorer)

        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            return list(threads.map(on, range(2)))

    monkeypatch.setattr(hosts, "gather", gather)
    monkeypatch.setattr(scorer_module.jax, "process_index", lambda: own.host)
    monkeypatch.setattr(scorer_module.jax, "process_count", lambda: 2)
    return run


def test_a_caller_can_stop_while_every_call_hangs(caplog):
    with PoolScorer(make_task(seconds=600), workers=1, shared=False) as scorer:
        scorer.pool.wait_ready()
        parts = scorer.score([Job(i, None, "time.sleep(600)", 1)] for i in range(200))
        assert [next(parts) for _ in range(3)] == [{}] * 3
    assert not caplog.records  # Killing the workers is no failure of theirs.


def test_hosts_get_the_same_parts_and_the_same_error(two_hosts):
    def score(scorer):
        parts = list(scorer.score([[], [Job(0, 0, "pass", 1)], [], [Job(1, 1, "time.sleep(0.3)", 1)]]))
        with pytest.raises(UserError, match="mine"):
            list(scorer.score([[Job(0, 0, "from vpo_jax import UserError; raise UserError('mine')", 1)]]))
        return parts

    first, second = two_hosts(make_task(), score)
    assert first == second and {} in first
    assert sorted(outcome.state for part in first for outcome in part.values()) == [0, 1]


def test_one_host_scores_a_whole_group_in_one_call_and_in_the_order_of_its_rows(two_hosts):
    task = task_of(lambda completions: [int("".join(completions)) + int(text) / 10 for text in completions])
    state = task.start({"prompt": "?"}, Prompting())[1]

    def score(scorer):
        batches = ([Job(i, state, str(i + 1), 1, 3) for i in rows] for rows in ([4, 2], [], [3, 0, 5], [1]))
        return {i: x.candidates[0].rewards[0] for part in scorer.score(batches) for i, x in part.items()}

    assert two_hosts(task, score) == [dict(enumerate([123.1, 123.2, 123.3, 456.4, 456.5, 456.6]))] * 2


def test_the_first_timeout_and_the_first_death_are_shown_before_their_call_ends(caplog):
    replies = ["1 / 0", "os._exit(3)", "os._exit(4)", "time.sleep(600)", *["time.sleep(600)"] * 999]
    with PoolScorer(make_task(seconds=0.5), workers=1, shared=False) as scorer:
        for part in scorer.score([[Job(i, None, reply, 1) for i, reply in enumerate(replies)]]):
            assert len(part) < 5
            if len(caplog.messages) == 2:
                break
    assert "exit status 3" in caplog.messages[0] and "more than 0.5 s" in caplog.messages[1]
