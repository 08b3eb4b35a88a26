import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from vpo_jax.errors import NoVerdictError
from vpo_jax.sandbox.choice import find_bubblewrap, find_landlock
from vpo_jax.sandbox.jail import Jail
from vpo_jax.sandbox.runner import Limits, Sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")


@pytest.fixture(params=[find_bubblewrap, find_landlock, Jail], ids=["bubblewrap", "landlock", "uncontained"])
def jail(request):
    if (jail := request.param()).problem:
        pytest.skip(jail.problem)
    return jail


def open_sandbox(jail, seconds=20.0, **options):
    return Sandbox(Limits(seconds, memory=200 << 20, output=1 << 20), jail, **options)


def run(jail, source):
    with open_sandbox(jail) as sandbox:
        return sandbox.run([source], b"")


def processes_with(marker):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [file] * (marker.encode() in file.read_bytes())
    return found


@pytest.mark.parametrize(
    ("source", "seconds", "ending"),
    [
        ("while True: pass", 0.3, "time"),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.alarm(0); time.sleep(60)", 0.3, "time"),
        ("while True: print('x' * 999)", 20, "output"),
        ("open('big', 'wb').write(bytes(2 << 20))", 20, "output"),
        ("hoard = [bytes(1 << 20) for _ in range(999)]", 20, "memory"),
        ("os.fork(); os.fork(); hoard = b'x' * (70 << 20); time.sleep(60)", 20, "memory"),
        ("subprocess.run(['sleep', MARKER])", 0.3, "time"),
        ("subprocess.Popen(['sleep', MARKER], start_new_session=True)", 20, "processes"),
        ("[subprocess.Popen(['sleep', MARKER]) for _ in range(40)]; time.sleep(60)", 20, "processes"),
        ("1 / 0", 20, "error"),
        ("def (", 20, "error"),
    ],
)
def test_a_bad_run_is_stopped_leaves_no_process_and_spares_the_next(jail, source, seconds, ending):
    marker = f"60.{uuid.uuid4().int}"
    with open_sandbox(jail, seconds, preload="import subprocess") as sandbox:
        result = sandbox.run([f"import os, signal, subprocess, time; MARKER = {marker!r}", source], b"")
        assert result.ending == ending
        assert len(result.output) <= 1 << 20
        assert not processes_with(marker)
        assert sandbox.run(["print(1)"], b"") == ("ok", b"1\n")


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
        "import os; os.write(1, os.read(0, os.fstat(0).st_size))",
        "out = open(1, 'wb'); out.write(open(0, 'rb').read())",
        "open('/dev/stdout', 'wb').write(open('/dev/stdin', 'rb').read())",
    ],
)
def test_binary_input_and_output(jail, source):
    with open_sandbox(jail) as sandbox:
        assert sandbox.run([source], bytes(range(256)) * 999) == ("ok", bytes(range(256)) * 999)


def test_the_environment_is_empty(jail, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2")
    source = "import os; print(dict(os.environ), b'hunter2' in open('/proc/self/environ', 'rb').read())"
    assert run(jail, source) == ("ok", b"{} False\n")


def test_each_sandbox_has_an_empty_scratch_folder_that_goes_with_it(jail, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(2):
        assert run(jail, "import os; print(os.path.exists('note')); open('note', 'w')") == ("ok", b"False\n")
    assert not list(tmp_path.iterdir())


def test_runs_share_no_python_state_and_order_sets_alike(jail):
    source = "import sys; print(hasattr(sys, 'seen'), hash('a')); sys.seen = 1"
    with open_sandbox(jail) as sandbox:
        assert sandbox.run([source], b"") == sandbox.run([source], b"") == run(jail, source)


@pytest.mark.parametrize(
    "source",
    [
        "import numpy; assert numpy.linalg.det(numpy.eye(200) @ numpy.eye(200)) == 1",
        "from concurrent.futures import ThreadPoolExecutor; assert ThreadPoolExecutor().submit(abs, -1).result() == 1",
        "import asyncio; asyncio.run(asyncio.sleep(0.01))",
        "import multiprocessing as m; a, b = m.Pipe(); p = m.Process(target=a.send, args=[1]); p.start(); b.recv()",
        "import multiprocessing as m; p = m.Process(target=time.sleep, args=[60]); p.start(); p.terminate(); p.join()",
        "assert subprocess.check_output('echo b a | tr \" \" \"\\n\" | sort >x; cat x', shell=True) == b'a\\nb\\n'",
        "p = subprocess.Popen(['sleep', '60'], start_new_session=True); p.kill(); assert p.wait() == -9",
        "subprocess.run([sys.executable, '-c', 'import json'], check=True)",
        "import signal; got = []; signal.signal(10, lambda *_: got.append(1)); signal.raise_signal(10); assert got",
        "import tempfile\nwith tempfile.TemporaryDirectory() as d, tempfile.TemporaryFile() as f: open(d + '/a', 'w')",
        "import shutil; os.mkdir('a'); open('a/b', 'w'); shutil.copytree('a', 'c'); shutil.move('c/b', 'd')",
        "assert subprocess.run(['timeout', '0.01', 'sleep', '60']).returncode == 124",
        "import mimetypes; mimetypes.init()",
        "import sqlite3; sqlite3.connect('db').execute('create table t (x)')",
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99)); os.nice(1); open('/proc/cpuinfo')",
    ],
)
def test_an_ordinary_program_works(jail, source):
    with Sandbox(Limits(20, memory=2 << 30, output=1 << 20), jail) as sandbox:
        assert sandbox.run(["import os, subprocess, sys, time", source], b"").ending == "ok", sandbox.fault


@pytest.mark.parametrize(
    "source",
    [
        "for i in range(300): open(str(i), 'wb').write(bytes(1 << 20))",
        "x = [TemporaryFile(dir='.') for _ in range(300)]; [f.write(bytes(1 << 20)) for f in x]; time.sleep(9)",
    ],
)
def test_the_scratch_folder_is_bounded(jail, source):
    with open_sandbox(jail) as sandbox:
        assert sandbox.run(["import time; from tempfile import *", source], b"").ending == (
            "error" if jail.prefix else "output"
        )
        assert sandbox.run(["print(1)"], b"") == ("ok", b"1\n")


def test_a_scratch_folder_goes_however_deep_it_is(jail, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    run(jail, "import os\nfor _ in range(1200): os.mkdir('a', 0o300); os.chdir('a')")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("guard", ["", "guardian.fork_under_guard()"])
def test_a_scratch_folder_goes_when_its_owner_is_killed(guard, tmp_path):
    script = f"""
from vpo_jax.sandbox import guardian, jail, runner
import os
{guard}
sandbox = runner.Sandbox(runner.Limits(20, 1 << 30, 99), jail.Jail())
print(sandbox.run(["open('note', 'w')"], b"").ending, sandbox._process.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, env=environment) as owner:
        ending, warden = owner.stdout.read().split()
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(int(warden)).status() != "zombie":
            time.sleep(0.01)
    assert ending == b"ok" and not list(tmp_path.iterdir())


def test_a_program_that_kills_its_warden_gains_nothing(jail):
    with open_sandbox(jail) as sandbox:
        first = sandbox.run(["import os, time; os.kill(os.getppid(), 9); time.sleep(0.1); 1 / 0"], b"")
        second = sandbox.run(["pass"], b"")
    assert (first.ending, second.ending) == ("error", "error" if jail == Jail() else "ok")


def test_a_sandbox_that_does_not_start_is_no_verdict(jail):
    with open_sandbox(jail, preload="import missing") as sandbox, pytest.raises(NoVerdictError, match="'missing'"):
        sandbox.run(["pass"], b"")
