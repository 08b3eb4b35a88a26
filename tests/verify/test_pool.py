import concurrent.futures
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import vpo_jax
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.base import Task
from vpo_jax.types import Candidate, Feedback
from vpo_jax.verify.pool import Failure, VerifierPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def make_task(*, setup="", seconds=30.0, **attributes):
    """A task that runs each reply as Python and observes its `out`. The class is local, like one in a notebook cell."""

    @dataclasses.dataclass(frozen=True)
    class Scripted(Task):
        name = "scripted"
        deadline = seconds

        def dimensions(self, record):
            return ("one",)

        def start(self, record, ask):
            return [], record

        def load(self):
            exec(setup, {})

        def step(self, state, reply):
            scope = {"state": state, "os": os, "sys": sys, "time": time}
            exec(reply, scope)
            return Feedback((Candidate(reply, reply, (1.0,), True),), scope.get("out"), state)

    for name, value in attributes.items():
        setattr(Scripted, name, value)
    return Scripted()


def run(pool, *replies, **options):
    return pool.step(list(range(len(replies))), replies, **options)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def hang_with_a_child(pid_file):
    """A reply that starts a child in another session, writes down both ids, and sticks in C code."""
    return textwrap.dedent(f"""
        import subprocess
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        with open({str(pid_file)!r} + ".part", "w") as file:
            print(os.getpid(), child.pid, file=file)
        os.rename(file.name, {str(pid_file)!r})
        sum(range(10**10))
    """)


@pytest.fixture(scope="module")
def pool():
    with VerifierPool(make_task(), workers=2) as pool:
        pool.wait_ready()
        yield pool


def test_results_equal_direct_calls_and_keep_their_order(pool):
    states, replies = list(range(500)), [f"out = str(state * {i % 7})" for i in range(500)]
    assert pool.step(states, replies) == list(map(make_task().step, states, replies))
    assert pool.step([], []) == []


def test_threads_share_the_pool(pool):
    def call(number):
        states = [(number, i) for i in range(40)]
        return [feedback.state for feedback in pool.step(states, ["pass"] * 40)] == states

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(40)))


def test_small_calls_from_many_threads_pass_a_slow_one(pool, tmp_path):
    waiting = f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        slow = threads.submit(run, pool, waiting)
        assert list(threads.map(lambda i: pool.step([i], ["pass"])[0].state, range(1000))) == list(range(1000))
        (tmp_path / "go").touch()
        assert isinstance(slow.result()[0], Feedback)


def test_slow_jobs_in_one_chunk_spread_over_the_workers(pool):
    run(pool, *["pass"] * 1000)  # Chunks are now large.
    results = run(pool, *["time.sleep(0.1); out = os.getpid()"] * 6, *["pass"] * 6)
    assert len({result.observation for result in results[:6]}) == 2


def test_jobs_run_on_a_main_thread_without_jax(pool):
    reply = "import threading as t; out = t.current_thread() is t.main_thread(), 'jax' in sys.modules"
    results = run(pool, reply, "out = os.environ['JAX_PLATFORMS']")
    assert [result.observation for result in results] == [(True, False), "cpu"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("from vpo_jax.tasks.base import NoVerdictError; raise NoVerdictError('no idea')", "NoVerdictError: no idea"),
        ("raise TimeoutError('of its own')", "of its own"),
        ("sys.exit(4)", "SystemExit"),
        ("out = (i for i in [])", "cannot pickle"),
        ("os._exit(3)", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os._exit(5) if os.fork() else time.sleep(60)", "exit status 5"),
    ],
)
def test_a_crash_costs_only_its_job(pool, reply, message):
    results = run(pool, *["pass"] * 5, reply, *["pass"] * 14)
    failure = results.pop(5)
    assert failure.kind == ("unscored" if "NoVerdict" in reply else "crash")
    assert message in failure.message
    assert [result.state for result in results] == [i for i in range(20) if i != 5]


def test_a_timeout_costs_only_its_job_and_leaves_no_process(tmp_path):
    with VerifierPool(make_task(seconds=1), workers=1) as pool:
        run(pool, *["pass"] * 20)
        before, failure, after = run(pool, "pass", hang_with_a_child(tmp_path / "pids"), "pass")
        assert (before.state, failure.kind, after.state) == (0, "timeout", 2)
        assert not any(map(alive, (tmp_path / "pids").read_text().split()))


HALF_A_MESSAGE = """
import gc
from multiprocessing.connection import Connection, Pipe
(channel,) = [x for x in gc.get_objects() if isinstance(x, Connection)]
reader, writer = Pipe()
writer.send("a whole message")
os.write(channel.fileno(), os.read(reader.fileno(), 10))
"""


@pytest.mark.parametrize(("then", "kind"), [("time.sleep(600)", "timeout"), ("os._exit(3)", "crash")])
def test_a_worker_that_stops_halfway_through_a_message_costs_only_its_job(then, kind):
    with VerifierPool(make_task(seconds=1), workers=1) as pool:
        before, failure, after = run(pool, "pass", HALF_A_MESSAGE + then, "pass")
    assert (before.state, failure.kind, after.state) == (0, kind, 2)


def test_a_worker_that_stops_reading_is_timed_out():
    with VerifierPool(make_task(seconds=1), workers=1) as pool:
        os.kill(run(pool, "out = os.getpid()")[0].observation, signal.SIGSTOP)
        assert pool.step([bytes(10**7)], ["pass"])[0].kind == "timeout"
        assert pool.step([bytes(10**7)], ["pass"])[0].state == bytes(10**7)


def test_a_default_timeout_for_sockets_does_not_reach_the_workers(request):
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(0.01)
    with VerifierPool(make_task(seconds=float("inf")), workers=1) as pool:
        assert run(pool, "time.sleep(0.1); out = 'slept'")[0].observation == "slept"


def test_the_deadline_counts_candidates_and_not_loading():
    with VerifierPool(make_task(setup="import time; time.sleep(0.6)", seconds=0.4), workers=1) as pool:
        assert isinstance(run(pool, "pass")[0], Feedback)
        assert isinstance(run(pool, "time.sleep(0.6)", candidates=20)[0], Feedback)
        assert isinstance(run(pool, "time.sleep(0.6)")[0], Failure)


def test_each_worker_loads_once_and_the_task_caps_their_number(tmp_path):
    task = make_task(setup=f"open({str(tmp_path / 'log')!r}, 'a').write('x')", max_workers=2)
    with VerifierPool(task, workers=5) as pool:
        pool.wait_ready()
        run(pool, *["1 / 0", "pass"] * 10)
    assert (tmp_path / "log").read_text() == "xx"


def test_a_user_error_in_a_job_is_raised(pool):
    with pytest.raises(FieldError, match="field 'gold' is odd"):
        run(pool, "pass", "from vpo_jax.errors import FieldError; raise FieldError('gold', 'is odd')", "pass", "pass")
    assert [result.state for result in run(pool, *["pass"] * 9)] == list(range(9))


@pytest.mark.parametrize(
    ("setup", "error", "message"),
    [
        ("from vpo_jax.errors import UserError; raise UserError('no model')", UserError, "^no model$"),
        ("open('/no/such/model')", FileNotFoundError, "/no/such/model"),
        ("import os; os._exit(7)", RuntimeError, "died while it loaded.*exit status 7"),
    ],
)
def test_a_failure_to_load_is_raised(setup, error, message):
    with VerifierPool(make_task(setup=setup), workers=1) as pool:
        with pytest.raises(error, match=message):
            pool.wait_ready()
        with pytest.raises(error, match=message):
            run(pool, "pass")


def test_a_user_error_in_unpickling_is_raised():
    class Refuses:
        def __reduce__(self):
            return exec, ("from vpo_jax.errors import UserError; raise UserError('file changed')", {})

    with VerifierPool(make_task(part=Refuses()), workers=1) as pool, pytest.raises(UserError, match="file changed"):
        run(pool, "pass")


def test_what_does_not_pickle_is_refused(pool):
    with pytest.raises(UserError, match=r"task cannot be sent.*lock"):
        VerifierPool(make_task(lock=threading.Lock()))
    with pytest.raises(UserError, match="state cannot be sent"):
        pool.step([threading.Lock()], ["pass"])
    with pytest.raises(UserError, match="1 or more"):
        VerifierPool(make_task(), workers=0)


def test_a_worker_that_died_idle_costs_no_job():
    with VerifierPool(make_task(), workers=1) as pool:
        worker, guardian = run(pool, "out = os.getpid(), os.getppid()")[0].observation
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: not alive(guardian))
        assert isinstance(run(pool, "pass")[0], Feedback)


def test_closing_ends_a_busy_call(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        with VerifierPool(make_task(), workers=1) as pool:
            call = threads.submit(run, pool, hang_with_a_child(tmp_path / "pids"))
            wait_until((tmp_path / "pids").exists)
        assert not any(map(alive, (tmp_path / "pids").read_text().split()))
        with pytest.raises(RuntimeError, match="closed"):
            call.result()


SCRIPT = """
import os, signal, sys, time
from vpo_jax.types import Feedback
from vpo_jax.tasks.base import Task
from vpo_jax.verify.pool import VerifierPool

class Mine(Task):
    dimensions = start = None

    def step(self, state, reply):
        exec(reply, {"os": os, "signal": signal, "time": time})
        return Feedback((), "judged")

print("started")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
pool = VerifierPool(Mine(), workers=1)
print(pool.step([None], [sys.argv[1]])[0].observation)
"""


def start_script(folder, reply):
    """Starts a script that has no __main__ guard and never closes its pool, in a process group of its own."""
    (folder / "script.py").write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, folder / "script.py", reply],
        env={**os.environ, "PYTHONPATH": str(Path(vpo_jax.__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_an_unguarded_script_runs_once_and_its_verifier_prints_to_stderr(tmp_path):
    with start_script(tmp_path, "print('chatter'); os.write(1, b'more')") as script:
        assert script.communicate(timeout=60) == ("started\njudged\n", "chatter\nmore")


def test_workers_outlast_signals_to_the_parents_group_and_to_themselves(tmp_path):
    reply = f"open({str(tmp_path / 'busy')!r}, 'w').close(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.5)"
    with start_script(tmp_path, reply) as script:
        wait_until((tmp_path / "busy").exists)
        os.killpg(script.pid, signal.SIGINT)
        os.killpg(script.pid, signal.SIGTERM)
        assert script.communicate(timeout=60) == ("started\njudged\n", "")


def test_a_stuck_worker_and_its_children_die_with_a_killed_parent(tmp_path):
    with start_script(tmp_path, hang_with_a_child(tmp_path / "pids")) as script:
        wait_until((tmp_path / "pids").exists)
        pids = (tmp_path / "pids").read_text().split()
        assert all(map(alive, pids))
        script.kill()
        wait_until(lambda: not any(map(alive, pids)))
