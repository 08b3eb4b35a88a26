"""Async rewards in the pool. Their calls meet in a folder, so no test depends on how long anything takes."""

import os
import sys

import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool

REWARDS = '''
import asyncio, os, signal, sys, time, uuid
import vpo_jax

async def meet(folder, count):
    """Waits until `count` calls have begun, and gives the most that were under way at once."""
    name, most = f"{folder}/{uuid.uuid4()}", 0
    open(name + ".on", "w").close()
    for _ in range(3):
        while len(names := os.listdir(folder)) < int(count):
            await asyncio.sleep(0.01)
        most = max(most, sum(x.endswith(".on") for x in names))
        await asyncio.sleep(0.01)
    os.rename(name + ".on", name)
    return most

@vpo_jax.task(dimensions=["most"])
async def own(record, answer):
    return await meet(record["folder"], answer)

class Callable:
    _vpo_extras = {"dimensions": ["most"]}

    async def __call__(self, record, answer):
        return await meet(record["folder"], answer)

instance = Callable()

@vpo_jax.task(dimensions=["most"])
async def verl(solution_str, folder):
    return {"most": await meet(folder, solution_str)}

async def slow(completions, folder):
    return [await meet(folder[0], completions[0])] * len(completions)

def with_alarm(completions):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math_verify does, which only a main thread may
    return [1] * len(completions)

trl = [slow, with_alarm]

@vpo_jax.task(dimensions=["pid"], deadline=1)
async def moody(record, answer):
    await asyncio.sleep(0.05)
    if answer == "wait":
        try:
            await asyncio.sleep(600)
        finally:
            open(record["folder"] + "/cancelled", "w").close()
    time.sleep({"block": 600, "slow": 0.2}.get(answer, 0))
    if answer == "refuse":
        raise vpo_jax.UserError("mine")
    {"exit": sys.exit, "die": os._exit, "raise": len}.get(answer, int)(3)
    return os.getpid()
'''


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    (path := tmp_path_factory.mktemp("async") / "rewards.py").write_text(REWARDS)
    before = list(sys.path)
    yield lambda name: make_task(f"{path}:{name}")
    sys.path[:] = before


def score(pool, task, folder, replies):
    state = task.start({"prompt": "?", "folder": str(folder)}, Prompting())[1]
    if hasattr(task, "step_group"):
        outcomes = [own[0] for own in pool.step_groups([state] * len(replies), [[x, x] for x in replies])]
    else:
        outcomes = pool.step([state] * len(replies), replies)
    return [getattr(outcome, "kind", None) or outcome.candidates[0].rewards[0] for outcome in outcomes]


@pytest.mark.parametrize(
    ("name", "workers", "concurrency"),
    [("own", 1, None), ("own", 2, 5), ("own", 4, 1), ("instance", 1, 4), ("verl", 1, 4), ("trl", 1, 4)],
)
def test_calls_run_together_up_to_the_concurrency(rewards, tmp_path, name, workers, concurrency):
    limit = concurrency or 64
    with VerifierPool(task := rewards(name), workers=workers, concurrency=concurrency) as pool:
        assert max(score(pool, task, tmp_path, [str(limit)] * (limit + 7))) == limit
    assert len(os.listdir(tmp_path)) == limit + 7


@pytest.fixture(scope="module")
def moody(rewards):
    with VerifierPool(task := rewards("moody"), workers=1) as pool:
        yield lambda folder, *replies: score(pool, task, folder, replies)


def test_a_call_that_overruns_is_cancelled_and_costs_no_other_and_no_worker(moody, tmp_path):
    first, *failures, last = moody(tmp_path, "fine", "wait", "raise", "exit", "fine")
    assert failures == ["timeout", "crash", "crash"]
    with pytest.raises(UserError, match="mine"):
        moody(tmp_path, "fine", "refuse", "fine")
    assert [first, last] == moody(tmp_path, "fine") * 2 and (tmp_path / "cancelled").exists()


def test_time_for_which_other_calls_block_the_loop_is_not_counted(moody, tmp_path):
    assert moody(tmp_path, "fine") * 7 == moody(tmp_path, *["slow"] * 7)


@pytest.mark.parametrize(("reply", "kind"), [("die", "crash"), ("block", "timeout")])
def test_of_the_calls_that_a_worker_dies_with_only_the_one_at_fault_fails(moody, tmp_path, reply, kind):
    outcomes = moody(tmp_path, "fine", "fine", reply, "fine", "fine")
    assert [outcome if isinstance(outcome, str) else None for outcome in outcomes] == [None, None, kind, None, None]


def test_bad_settings_are_refused(rewards):
    with pytest.raises(UserError, match="concurrency is 0"):
        VerifierPool(rewards("own"), concurrency=0)
    for deadline in (0, -1, "30", True, float("nan")):
        with pytest.raises(UserError, match="number of seconds"):
            task(deadline=deadline)
