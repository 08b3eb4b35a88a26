"""What evaluation, diagnosis and search store and show, with a script in the place of the model."""

import dataclasses
import itertools
import json

import pytest

import vpo_jax
from tests.support import SMOL
from vpo_jax import EvalConfig, SearchConfig, UserError
from vpo_jax.cli.main import main

TASK = """
import dataclasses
from vpo_jax.tasks.base import SingleTurnTask

@dataclasses.dataclass(frozen=True, kw_only=True)
class Digit(SingleTurnTask):
    name = "digit"
    api_key: str = ""
    def dimensions(self, record): return ("size",)
    def prompt(self, record): return record["prompt"]
    def parse(self, record, text): return text
    def reward(self, record, answer): return [float("nan") if answer == "?" else int(answer[0]) / 9]
"""


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "digit.py").write_text(TASK)
    (tmp_path / "test.jsonl").write_text("".join(f'{{"prompt": "Digit {n}?"}}\n' for n in range(10)))
    own = {"task": f"{tmp_path}/digit.py:Digit", "data": str(tmp_path / "test.jsonl"), "out": tmp_path / "out"}
    return {"model": SMOL, "mesh": "fsdp=1", "workers": 1, "max_new_tokens": 4, **own}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def in_turn(*texts):
    replies = itertools.cycle(texts)
    return lambda *_: next(replies)


def stored(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("command", ["eval --pool=8", "diagnose --pool=8", "search --strategy=best_of_n --stop=oracle"])
def test_failed_replies_score_the_floor_and_both_counts_are_shown(script, settings, command, capsys, caplog):
    script(in_turn("9", "9", "junk", "9", "?", "junk", "9", "9"))
    assert main([*command.split(), *flags(settings), "--task_options=api_key=hunter2"]) == 0
    results, shown = stored(settings["out"]), capsys.readouterr().out + caplog.text
    assert results["replies"] == {"sampled": 80, "truncated": 0, "failed": 20, "unscored": 10}
    assert "20 of 80 replies (25.0%) broke the verifier" in shown and "10 of 80 replies (12.5%) went unscored" in shown
    rows = vpo_jax.read_candidates(settings["out"] / "candidates.jsonl")
    assert vpo_jax.summarize(rows).metrics["best@1"] == pytest.approx(5 / 7)
    assert [row.failed for row in rows] == [row.text == "junk" for row in rows]
    assert "hunter2" not in json.dumps(results) and "api_key" in results["task_options"]


def test_an_evaluation_that_an_outage_stops_keeps_its_finished_work_apart(script, settings):
    script(lambda prompt, _: "9" if "Digit 0" in prompt else "?")
    with pytest.raises(UserError, match="could not be scored"):
        vpo_jax.evaluate(EvalConfig(**settings, pool=8))
    assert [path.name for path in settings["out"].iterdir()] == ["unfinished"]
    assert len(vpo_jax.read_candidates(settings["out"] / "unfinished/candidates.jsonl")) == 8


def test_the_token_limit_is_named_first_when_most_replies_hit_it(script, settings, capsys):
    script(in_turn(*["1 2 3 4 5"] * 37, *"789"))
    for command in ("eval", "diagnose"):
        assert main([command, "--pool=8", *flags(settings)]) == 0
    evaluation, diagnosis = capsys.readouterr().out.split("Verdict: ")
    assert evaluation.startswith("74 of 80 replies (92.5%) hit the token limit")
    assert diagnosis.startswith("truncated\n") and "Hit the token limit: 74." in diagnosis
    found = vpo_jax.diagnose(vpo_jax.read_candidates(settings["out"] / "candidates.jsonl"))
    assert (found.verdict, found.truncated) == ("truncated", 0.925)
    assert stored(settings["out"])["metrics"]["truncated"] == 0.925


def test_evaluations_on_an_edited_file_are_both_kept_and_paired_where_equal(script, settings, tmp_path):
    shown, config, out = script(lambda *_: "3"), EvalConfig(**settings, pool=2), settings["out"]
    vpo_jax.evaluate(config)
    (data := tmp_path / "test.jsonl").write_text('{"prompt": "New?"}\n' + data.read_text().replace("7", "x"))
    with pytest.raises(UserError, match="problems that these records lack"):
        vpo_jax.run_search(SearchConfig(**settings | {"out": None}, stop="oracle", unsolved_in=out))
    vpo_jax.evaluate(dataclasses.replace(config, top_k=5))
    assert [stored(x)["top_k"] for x in (out / "earlier/1", out)] == [0, 5]
    vpo_jax.write_report([out / "earlier/1", out], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "the content of the test data differs; top_k is 5 against 0" in page and "on the 9 that they share" in page

    shown.clear()
    (out / "results.json").write_text("{}")
    for command in (
        lambda: vpo_jax.evaluate(config),
        lambda: vpo_jax.run_search(SearchConfig(**settings, stop="vote")),
    ):
        with pytest.raises(UserError, match="no part of an evaluation"):
            command()
    assert not shown


@pytest.mark.parametrize("command", ["eval", "diagnose", "search --stop=vote"])
def test_more_answers_than_tokens_are_refused_at_once(command, capsys):
    assert main(f"{command} --task=maze --model=tiny --candidates=1000 --max_new_tokens=8".split()) == 2
    assert "max_new_tokens" in capsys.readouterr().err
