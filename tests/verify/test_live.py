import concurrent.futures
import os
import pickle
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import vpo_jax
from tests.support import plan_of
from tests.verify.shell import Log, Shell
from tests.verify.test_pool import wait_until
from vpo_jax.errors import UserError
from vpo_jax.evaluation.audit.run import audit
from vpo_jax.tasks.live import Holdings, LiveEnvironment, owned
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import Lease, VerifierPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture(scope="module")
def pool():
    with VerifierPool(Shell(), workers=2) as pool:
        yield pool


class Episodes:
    """Several episodes of one record, which take their turns together."""

    def __init__(self, pool, record, count):
        self.pool, self.leases = pool, [Lease() for _ in range(count)]
        self.states = [Shell().start(record, Prompting())[1]] * count

    def step(self, *replies):
        """Each episode's observation, or its kind of failure. The first episodes get the replies."""
        count = len(replies)
        self.outcomes = self.pool.step(self.states[:count], replies, leases=self.leases[:count])
        self.states[:count] = [getattr(outcome, "state", None) for outcome in self.outcomes]
        return [getattr(outcome, "kind", None) or outcome.observation for outcome in self.outcomes]

    def end(self):
        for lease in self.leases:
            lease.end()


def test_each_episode_keeps_its_own_world_on_one_worker_until_it_ends(pool, log):
    episodes = Episodes(pool, log.record, 4)
    assert episodes.step("1", "2", "3", "4") == ["1", "2", "3", "4"]
    assert episodes.step("9", "raise", "3", "4") == [None, "crash", "6", "8"]
    assert len(log.of("close")) == 2  # The worker has closed those that are over, before it answered.
    workers = [worker for _, _, worker in log.of("open")]
    assert sorted(map(workers.count, workers)) == [2] * 4
    episodes.end()
    wait_until(lambda: log.closed(4))
    assert not log.leftovers()


def test_a_job_without_a_lease_or_with_an_ended_one_leaves_nothing_open(pool, log):
    episodes = Episodes(pool, log.record, 1)
    assert pool.step(episodes.states, ["3"])[0].observation == "3" and log.closed(1)
    episodes.end()
    assert episodes.step("3") == ["unscored"] and log.closed(1)


def test_the_first_state_starts_another_attempt_in_a_new_world(pool, log):
    episodes = Episodes(pool, log.record, 1)
    first = list(episodes.states)
    assert episodes.step("3") == ["3"]
    episodes.states = first
    assert episodes.step("4") == ["4"] and len(log.of("close")) == 1
    assert episodes.step("6") == [None] and log.closed(2)


def test_a_user_error_closes_its_world_and_spares_the_others(pool, log):
    episodes = Episodes(pool, log.record, 3)
    episodes.step("1", "1", "1")
    with pytest.raises(UserError, match="mine"):
        episodes.step("refuse")
    assert len(log.of("close")) == 1
    assert pool.step(episodes.states[2:], ["1"], leases=episodes.leases[2:])[0].observation == "2"
    episodes.end()
    wait_until(lambda: log.closed(3))


def test_a_first_observation_that_is_not_the_prompts_is_refused(pool, log):
    with pytest.raises(UserError, match="`reset` gave 'other', but the prompt of the same record shows '0'"):
        Episodes(pool, log.record | {"opening": "other"}, 1).step("1")
    assert log.closed(1)


def test_a_failure_to_close_keeps_the_reward_and_leaves_nothing_behind(log, capfd):
    with VerifierPool(Shell(), workers=1) as pool:
        (episodes := Episodes(pool, log.record, 1)).step("jam")
        assert episodes.outcomes[0].candidates[0].solved
        wait_until(lambda: not log.leftovers())
    assert "did not close" in capfd.readouterr().err


def test_a_timeout_closes_its_world_and_spares_the_workers_other_episodes(log):
    with VerifierPool(Shell(seconds=1), workers=1) as pool:
        episodes = Episodes(pool, log.record, 3)
        episodes.step("1", "2", "3")
        assert episodes.step("1", "hang", "1") == ["2", "timeout", "4"]
        assert log.of("close") == log.of("hang")
    assert log.closed(3) and not log.leftovers()


@pytest.mark.parametrize(
    ("reply", "replayable", "expected"),
    [
        ("die", False, ["2", "crash", "unscored"]),
        ("die", True, ["2", "crash", "4"]),
        ("stick", True, ["2", "timeout", "4"]),
    ],
)
def test_a_lost_worker_leaves_nothing_and_its_episodes_are_replayed_if_they_can_be(log, reply, replayable, expected):
    with VerifierPool(Shell(replayable=replayable, seconds=1), workers=1) as pool:
        episodes = Episodes(pool, log.record, 3)
        episodes.step("1", "2", "3")
        assert episodes.step("1", reply, "1") == expected
        assert replayable or "lost when another episode" in episodes.outcomes[2].message
        assert len(log.leftovers()) == 2 * replayable  # the replayed episode's shell and folder
        assert Episodes(pool, log.record, 1).step("10") == [None]
    assert not log.leftovers()


def test_closing_the_pool_interrupts_a_hook_and_closes_every_world(log):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        with VerifierPool(Shell(seconds=600), workers=1) as pool:
            (episodes := Episodes(pool, log.record, 3)).step("1", "2", "3")
            call = threads.submit(episodes.step, "hang", "1")
            wait_until(lambda: log.of("hang"))
        assert log.closed(3) and not log.leftovers()
        with pytest.raises(RuntimeError, match="closed"):
            call.result()


OWNER = """
import sys
from tests.verify.shell import Shell
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import Lease, VerifierPool

state = Shell().start({"log": sys.argv[1]}, Prompting())[1]
VerifierPool(Shell(), workers=1).step([state] * 2, ["1", "hang"], leases=[Lease(), Lease()])
"""


def test_worlds_are_closed_when_the_trainer_is_killed(log):
    with subprocess.Popen([sys.executable, "-c", OWNER, log.path], cwd=Path(vpo_jax.__file__).parents[1]) as owner:
        wait_until(lambda: log.of("hang"))
        owner.kill()
    scratch = Path(log.of("open")[0][1]).parent
    wait_until(lambda: log.closed(2) and not scratch.exists())


def test_without_workers_a_world_lasts_for_its_holdings(log):
    task, rng = Shell(), random.Random(0)
    state = task.start(log.record, Prompting())[1]
    with pytest.raises(RuntimeError, match="boom"), Holdings():
        for expected in ("4", "8"):
            feedback = task.step(state, task.demonstrate(state, rng))
            assert feedback.observation == expected and not log.of("close")
            state = pickle.loads(pickle.dumps(feedback.state))
        task.step(state, "raise")
    assert log.closed(1)
    with pytest.raises(UserError, match=r"cannot be taken up after turn 2.*replayable = True"):
        task.step(state, "1")
    with pytest.raises(RuntimeError, match="No episode is under way"):
        owned("lock", threading.Lock)


def test_a_replay_branches_from_any_state_and_notices_when_it_goes_another_way(log):
    task = Shell(replayable=True)
    first = task.start(log.record, Prompting())[1]
    state = task.step(task.step(first, "1").state, "2").state
    assert [task.step(state, reply).observation for reply in "457"] == ["7", "8", None]
    with pytest.raises(UserError, match="turn 1 of an episode went another way"):
        task.step(task.step(first, "pid").state, "1")
    assert log.closed(7)


def test_by_default_a_loaded_copy_reads_the_opening_from_a_world_that_it_closes(capsys):
    loads, files = [], []

    class Reader(LiveEnvironment):
        act = None

        def load(self):
            object.__setattr__(self, "lock", loads.append(1) or threading.Lock())

        def reset(self, record):
            print(self.lock.locked())
            files.append(record["open"](os.devnull))
            return files[-1], "Go."

    task = Reader()
    assert [task.start({"open": open}, Prompting())[0] for _ in range(2)] == [[{"role": "user", "content": "Go."}]] * 2
    assert loads == [1] and all(file.closed for file in files) and not hasattr(task, "lock")
    assert not capsys.readouterr().out
    with pytest.raises(UserError, match="is a str, which has no `close`"):
        task.start({"open": str}, Prompting())


def test_mc_pr_refuses_a_world_that_cannot_be_replayed():
    with pytest.raises(UserError, match=r"mc_pr.*'Shell'.*replayable = True"):
        plan_of(task=Shell(), method="mc_pr")
    assert plan_of(task=Shell(replayable=True), method="mc_pr").parts[""].setup.task.live


def test_the_audit_plays_the_script_on_live_worlds(log):
    found = audit(Shell(), [log.record], prompts=1, workers=1)
    assert found.paid["gold"].score == 1 and found.paid["stock"].score == 0
    assert log.closed(len(log.of("open"))) and not log.leftovers()
