"""Weights & Biases, through its real client in offline mode."""

import json

import pytest

from tests.support import metrics_of

wandb = pytest.importorskip("wandb")


def records_in(path):
    """What the client would upload. Its log is in LevelDB's format: blocks of 32 KiB, and 7 bytes before each part."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        parts += data[place + 7 : place + 7 + size]
        place += 7 + size
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_continues_the_same_wandb_run_with_curves_config_and_episodes(
    run, tmp_path, monkeypatch, request
):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    request.addfinalizer(wandb.teardown)
    settings = {"log_to": ["wandb"], "eval_every": 3, "eval_prompts": 4, "eval_pool": 8}
    run(**settings)
    folder = run(**settings, steps=3)

    records = [record for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for record in records_in(path)]
    started = [record.run for record in records if record.HasField("run")]
    assert len(started) == 2 and {x.run_id for x in started} == {json.loads((folder / "config.json").read_text())["id"]}
    assert [values(x.config.update)["steps"] for x in records if "steps" in values(x.config.update)] == [2, 3]
    history = [values(record.history.item) for record in records if record.HasField("history")]
    curve = [(line["step"], line["reward"]) for line in history if "reward" in line]
    assert curve == [(line["step"], line["reward"]) for line in metrics_of(folder)]
    assert [line["step"] for line in history if "eval/best@8" in line] == [0, 2, 3]
    tables = [json.loads(path.read_text()) for path in folder.glob("wandb/offline-run-*/files/media/table/*.json")]
    assert sorted(row[0] for table in tables for row in table["data"]) == [1] * 8 + [2] * 8 + [3] * 8
    assert tables[0]["columns"] == ["step", "prompt", "completion", "rewards"] and not (folder / "tensorboard").exists()
