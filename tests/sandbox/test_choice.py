import json
import os
import subprocess
import sys

import pytest

import vpo_jax
from vpo_jax.errors import UserError
from vpo_jax.sandbox import choice
from vpo_jax.sandbox.choice import find_bubblewrap, find_landlock, try_out
from vpo_jax.sandbox.jail import Jail
from vpo_jax.tasks.registry import make_task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jails are Linux's")
# As on a kernel that was built without Landlock.
NO_LANDLOCK = """
import errno, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), 444)
rules.load()
"""


def test_the_trial_finds_each_way_out():
    ways = "read a file outside, and write a file outside, and connect to a socket outside"
    assert try_out(Jail()) == f"a trial program could {ways}"


def test_a_missing_refused_or_leaky_bubblewrap_is_reported(tmp_path, monkeypatch):
    def problem(script):
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        os.chmod(tmp_path / "bwrap", 0o755)
        return find_bubblewrap.__wrapped__().problem

    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not installed" in find_bubblewrap.__wrapped__().problem
    assert problem("echo 'no namespaces' >&2; exit 1").endswith("no namespaces)")
    for message in ("setting up uid map: Permission denied", "loopback: Failed RTM_NEWADDR: Operation not permitted"):
        said = problem(f"echo 'bwrap: {message}' >&2; exit 1")
        assert all(part in said for part in (message, "Ubuntu 24.04", "apparmor_restrict_unprivileged_userns=0"))
    assert "could read a file" in problem('cd "${0%/*}"; while [ "$2" != -S ]; do shift; done; exec "$@"')


def test_a_run_that_cannot_confine_itself_does_not_run():
    assert "did not start" in try_out(Jail(seccomp=(-1, b"")))


@pytest.mark.parametrize("name", ["code", "circle_packing", "reasoning_gym", "python_tool"])
def test_without_a_jail_only_the_option_lets_code_run(name, monkeypatch):
    def make(**options):
        if name == "python_tool":
            return vpo_jax.tool_task([vpo_jax.python_tool(**options)], lambda record, messages: 0.0)
        return make_task(name, options)

    for finder in ("find_bubblewrap", "find_landlock"):
        monkeypatch.setattr(choice, finder, lambda: Jail(problem="it is missing"))
    with pytest.raises(UserError, match=r"Install bubblewrap.*Landlock.*uncontained=[Tt]rue"):
        make()
    assert make(uncontained=True).notices() == [choice.UNCONTAINED]


def test_the_command_takes_landlock_and_without_that_refuses(tmp_path):
    if problem := find_landlock().problem:
        pytest.skip(problem)
    data = tmp_path / "records.jsonl"
    case = {"input": "", "output": "7001", "testtype": "stdin"}
    cheat = f"```python\nprint(re.search('[0-9]+', open({str(data)!r}).read())[0])\n```"
    data.write_text(json.dumps({"question_content": "Guess.", "public_test_cases": json.dumps([case])}))
    (tmp_path / "replies.jsonl").write_text(json.dumps({"index": 0, "completion": cheat}))

    def vpo(setup, *arguments):
        command = [sys.executable, "-c", f"{setup}\nfrom vpo_jax.cli.main import run; run()", *arguments]
        environment = os.environ | {"PATH": str(tmp_path)}
        return subprocess.run(
            [*command, "--task=code", f"--data={data}"], env=environment, capture_output=True, text=True
        )

    score = "score", f"--completions={tmp_path / 'replies.jsonl'}"
    contained, uncontained = vpo("", *score), vpo(NO_LANDLOCK, *score, "--task_options=uncontained=true")
    assert [json.loads(result.stdout)["rewards"] for result in (contained, uncontained)] == [[[0]], [[1]]]
    refused = vpo(NO_LANDLOCK, "train", "--model=no/such-model", f"--out={tmp_path / 'run'}")
    assert refused.returncode and "cannot be contained" in refused.stderr and "Traceback" not in refused.stderr
    assert not (tmp_path / "run").exists()
