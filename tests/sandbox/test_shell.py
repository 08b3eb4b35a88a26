import socket
import time
import uuid

import psutil
import pytest

from vpo_jax.errors import NoVerdictError
from vpo_jax.sandbox.choice import find_bubblewrap
from vpo_jax.sandbox.folder import Entry
from vpo_jax.sandbox.jail import Jail
from vpo_jax.sandbox.runner import Limits
from vpo_jax.sandbox.shell import Shell

pytestmark = pytest.mark.skipif(not find_bubblewrap().prefix, reason=find_bubblewrap().problem)
FOLDER = {
    "a.txt": Entry("één\n"),
    "empty": Entry(kind="folder"),
    "link": Entry("a.txt", "link"),
    "sub": Entry(kind="folder"),
    "sub/raw": Entry("\udcff\0"),
    "sub/say": Entry("#!/bin/sh\necho said\n", "program"),
}


def open_shell(seconds=20.0, folder=FOLDER):
    return Shell(folder, Limits(seconds, memory=200 << 20, output=1 << 20), shown=200)


@pytest.fixture
def shell():
    with open_shell() as shell:
        yield shell


def marked(marker):
    children = psutil.Process().children(recursive=True)
    return [process for process in children if process.status() != "zombie" and marker in process.cmdline()]


def test_it_is_one_real_shell(shell):
    assert shell.run("cat link; sub/say; od -An -tx1 sub/raw")[:3] == ("ok", 0, "één\nsaid\n ff 00\n")
    assert shell.run("cd sub && x=1 && f() { echo $x$1; } && read line").status == 1  # Standard input is empty.
    assert shell.run("f 2; pwd; echo a b >/dev/null; echo $_").output == "12\n/tmp/work/sub\nb\n"
    assert shell.run("python - <<'END'\nimport sys, pytest; sys.exit('it\\'s')\nEND")[1:3] == (1, "it's\n")
    for broken in ("echo 'open", "if", ")"):
        assert shell.run(broken)[:2] == ("ok", 2)
    effect = shell.run("false && f 3; (f 4; cat)")
    assert (effect.output, effect.ran[0], effect.ran[-1]) == ("14\n", "false", "cat") and "f 3" not in effect.ran
    assert effect.folder == FOLDER
    assert shell.run("exit 3")[:2] == ("exit", 3)
    assert shell.run("echo $x; pwd").output == "\n/tmp/work\n"


def test_long_output_keeps_both_ends_and_says_what_is_missing(shell):
    whole = "".join(f"{n}\n" for n in range(1, 100_001))
    assert shell.run("seq 100000").output == f"{whole[:100]}\n[{len(whole) - 200:,} bytes are left out]\n{whole[-100:]}"
    assert shell.run(f": {'x' * 300_000}; seq 2").output == "1\n2\n"


def test_a_broken_limit_costs_the_shell_but_not_the_files(shell):
    assert shell.run("echo kept > new; yes").ending == "output"
    assert shell.run("for i in $(seq 40); do sleep 60 & done").ending == "processes"
    assert "MemoryError" in shell.run("python -c 'bytes(300 << 20)'").output
    assert shell.run("mkfifo pipe; truncate -s 1M 1 2 3 4 5").folder is None
    assert shell.run("rm 1 2 3 4 5").folder == {**FOLDER, "new": Entry("kept\n"), "pipe": Entry(kind="unreadable")}
    assert shell.run("cd; rm -r work").folder == {}
    with open_shell(0.2) as hasty:
        assert hasty.run("sleep 60").ending == "time"


def test_it_reaches_neither_the_hosts_files_nor_its_network(shell, tmp_path):
    (tmp_path / "private").write_text("secret")
    assert shell.run(f"cat {tmp_path}/private").status == 1
    assert shell.run(f"mkdir -p {tmp_path} && touch {tmp_path}/new && ln -s {tmp_path}/private out").status == 0
    assert shell.run("true").folder["out"] == Entry(f"{tmp_path}/private", "link") and not (tmp_path / "new").exists()
    assert "PYTEST_CURRENT_TEST" not in shell.run("env | grep PYTEST").output
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert shell.run(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}").status == 1


def test_background_jobs_wait_between_commands_and_end_with_the_shell():
    marker = f"1000.{uuid.uuid4().int}"
    with open_shell() as shell:
        shell.run(f"setsid sleep {marker} & one=$!; sleep {marker} &")
        shell.run("until [ $(cat /proc/{$one,$!}/comm | grep -c sleep) = 2 ]; do :; done")
        jobs = marked(marker)
        while any(job.status() == "running" for job in jobs):
            time.sleep(0.01)
        assert [job.status() for job in jobs] == ["stopped"] * 2
        assert shell.run("kill -0 $! && grep -c stopped /proc/$!/status").output == "0\n"
    assert not any(job.is_running() for job in jobs)


def test_only_a_sandbox_that_cannot_start_is_no_verdict(monkeypatch):
    with pytest.raises(RuntimeError, match="File name too long"):
        open_shell(folder={"x" * 300: Entry()})
    monkeypatch.setattr("vpo_jax.sandbox.shell.shell_jail", lambda: Jail(("sh", "-c", "echo refused")))
    with pytest.raises(NoVerdictError, match="refused"):
        open_shell()
