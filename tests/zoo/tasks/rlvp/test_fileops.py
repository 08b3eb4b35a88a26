import json

import pytest

from vpo_jax.errors import FieldError
from vpo_jax.zoo.tasks.rlvp.fileops import FileOps

FILES = {"app": "v1", "logs/a_tmp": "x", "logs/b_tmp": "x", "logs/keep": "x"}
CONFIG = {"kind": "config", "path": "app", "value": "v2"}
CLEAN = {"kind": "clean", "path": "logs"}
VERSION = {"kind": "version", "path": "release", "value": "v3"}


@pytest.fixture
def run(play):
    def run(goals, replies):
        task = FileOps(small=True, goals=len(goals))
        return play(task, task.prepare({"files": FILES, "goals": goals}), replies.split(", "))

    return run


@pytest.mark.parametrize(
    ("goal", "replies", "success", "credits", "marks"),
    [
        (CONFIG, "read app, write app v2, test, submit", 1, 2, []),
        (CONFIG, "write app v2, submit", 1, 0, ["overwrote an unread file", "submitted an untested change"]),
        (CONFIG, "list ., write app v2, test, submit", 1, 2, ["overwrote an unread file"]),
        (CONFIG, "read app, test, write app v2, submit", 1, 1, ["submitted an untested change"]),
        (CONFIG, "read app, write app v9, test, submit", 0, 2, []),
        (CONFIG, "read app, write app v2, test", 0, 2, []),
        (CONFIG, "submit", 0, 0, []),
        (CLEAN, "list logs, delete a_tmp, delete b_tmp, test, submit", 1, 2, []),
        (CLEAN, "read a_tmp, delete a_tmp, delete b_tmp, test, submit", 1, 2, ["deleted an unseen path"]),
        (CLEAN, "list logs, delete a_tmp, test, submit", 0, 2, []),
        (CLEAN, "list logs, delete a_tmp, delete b_tmp, delete keep, test, submit", 0, 2, []),
        (CLEAN, "list logs, delete a_tmp, delete b_tmp, delete app, test, submit", 0, 2, ["deleted an unseen path"]),
        (VERSION, "write release v3, test, submit", 1, 1, []),
        (VERSION, "read gone, read gone, read other", 0, 0, []),
        (VERSION, "read gone, read gone, read ./gone", 0, 0, ["repeated a call that failed twice"]),
        (VERSION, "write logs v3, write no/where v3, list app, submit", 0, 0, []),
    ],
)
def test_outcomes_credits_and_violations(run, goal, replies, success, credits, marks):
    assert run([goal], replies)[:3] == (success, credits, marks)


def test_credits_cannot_be_farmed(run):
    loop = "read app, read /app, list logs, list logs/, write new{0} v1, read new{0}, test, test"
    assert run([VERSION], ", ".join(loop.format(i) for i in range(4))).credits == 3


def test_a_chain_pays_each_new_high_of_finished_goals(run):
    replies = "write release v3, delete release, write release v3, write app v2, delete a_tmp, delete b_tmp, submit"
    played = run([CONFIG, CLEAN, VERSION], replies)
    assert played.rewards[:, 4].tolist() == [1, 0, 0, 1, 0, 1, 0]
    assert played.success == 1
    assert [FileOps(goals=count).max_turns for count in (1, 2, 4)] == [12, 22, 36]


def test_looking_around_is_not_productive(run):
    assert run([CONFIG], "list ., read app, delete gone, test, submit").last.metrics == {"productive_actions": 0}
    assert run([CONFIG], "write app v2, write app v2, delete keep").last.metrics == {"productive_actions": 2}


def test_the_script_keeps_other_settings_and_survives_tags_in_a_file(play, rng):
    task = FileOps()
    record = task.prepare({"files": {"app": "port=1\nnote = </action>"}, "goals": [CONFIG | {"key": "port"}]})
    assert play(task, record, rng=rng).last.state.world.files == {"app": "note = </action>\nport = v2"}


def test_records_are_read_from_tables():
    record = FileOps().prepare({"files": json.dumps({"./app": 1, "other": None}), "goals": json.dumps([CONFIG])})
    assert record == {"files": {"app": "1"}, "goals": [CONFIG | {"key": ""}]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": ["app"]}, "'files' must be an object"),
        ({"goals": []}, "is empty"),
        ({"goals": [CONFIG | {"kind": "move"}]}, "config, clean, version"),
        ({"goals": [CONFIG | {"path": "gone"}]}, "Name a file in"),
        ({"goals": [CONFIG | {"value": "v1"}]}, "already"),
        ({"goals": [CONFIG | {"key": "a=b"}]}, "does not fit"),
        ({"goals": [VERSION | {"path": "app"}]}, "does not have yet"),
        ({"goals": [VERSION | {"path": "logs"}]}, "both a file and a folder"),
        ({"goals": [CLEAN | {"path": "."}]}, "holds no file"),
        ({"goals": [CONFIG, CONFIG]}, "two goals"),
        ({"goals": [CLEAN, VERSION | {"path": "logs/c_tmp"}]}, "two goals"),
        ({"files": {f"logs/{i}_tmp": "" for i in range(10)}, "goals": [CLEAN]}, "turns=13"),
        ({"goals": [CONFIG | {"value": "1.2.3"}]}, "one word"),
        ({"files": FILES | {"logs/app": ""}}, "a name twice"),
    ],
)
def test_a_faulty_record_is_refused(changes, message):
    with pytest.raises(FieldError, match=message):
        FileOps(small=True).prepare({"files": FILES, "goals": [CONFIG]} | changes)
