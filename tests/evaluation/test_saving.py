import dataclasses
import errno
import json
import shutil
from pathlib import Path

import pytest

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.saving import check_folder, save_results

STORED = Path(__file__).parents[1] / "stored"
ROW = CandidateRow("0", 0, 0, "UP", {"gold": 1.0}, 1.0, True, seconds=0.5)
RESULTS = {"model": "m", "task": "maze", "step": 1, "top_k": 0, "metrics": {}, "intervals": {}}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_exact_repeat_replaces_an_evaluation(tmp_path):
    save_results(tmp_path, [ROW], RESULTS)
    save_results(tmp_path, [dataclasses.replace(ROW, seconds=0.1)], RESULTS | {"metrics": {"seconds@1": 0.1}})
    first = files(tmp_path)
    assert len(first) == 2
    save_results(tmp_path, [dataclasses.replace(ROW, text="DOWN")], RESULTS)  # Other weights can lie at the same path.
    save_results(tmp_path, [dataclasses.replace(ROW, text="DOWN")], RESULTS | {"top_k": 5})
    assert files(tmp_path / "earlier/1") == first and len(files(tmp_path)) == 6
    assert check_folder(tmp_path)["top_k"] == 5 and check_folder(tmp_path / "earlier/2")["top_k"] == 0


def test_training_replaces_only_its_own_evaluation_of_another_step(tmp_path):
    own = RESULTS | {"during_training": True}
    for results in (own, own | {"step": 2}, RESULTS | {"step": 2}, own | {"step": 3}, own | {"step": 4, "top_k": 1}):
        save_results(tmp_path, [ROW], results)
    kept = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("earlier/*/results.json"))]
    assert [(x["step"], "during_training" in x) for x in kept] == [(2, True), (2, False), (3, True)]


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_earlier_releases_evaluation_is_known_and_kept(tmp_path, release):
    before = files(folder := shutil.copytree(STORED / release / "full" / "eval", tmp_path / "eval"))
    save_results(folder, [ROW], check_folder(folder) | {"during_training": True})
    assert files(folder / "earlier/1") == before


@pytest.mark.parametrize("beside_an_evaluation", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", b'{"accuracy": 0.9}'),
        ("results.json", b'{"format": 1, "study": "maze", "task": "maze", "methods": {}}'),
        ("results.json", b"[1]"),
        ("results.json", b"\xff"),
        ("candidates.jsonl", b'{"prompt_id": 1, "reward": 1}\n'),
        ("earlier", b"notes"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, name, content, beside_an_evaluation):
    if beside_an_evaluation:
        save_results(tmp_path, [ROW], RESULTS)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is no part of an evaluation"):
        check_folder(tmp_path)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    save_results(tmp_path, [ROW], RESULTS)
    assert files(tmp_path / "earlier") == {"1/results.json": b"mine"}


@pytest.mark.parametrize("full_at", ["candidates", "results"])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, full_at):
    save_results(tmp_path, [ROW], RESULTS)
    before, write = files(tmp_path), Path.write_bytes

    def fill_the_disk(path, content):
        write(path, content)
        if path.name.startswith(full_at):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left on device\. Free"):
        save_results(tmp_path, [ROW], RESULTS | {"top_k": 5})
    assert files(tmp_path) == before
