"""Two steps of every method give the metrics that release 20b09b8 gave.

`recorded/` holds those metrics, and a starting model of about 25,000 weights for each task. A method that is wired to
another estimator, collector or default fails here. Record a new case by running this file as a script.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import pytest

import vpo_jax

RECORDED = Path(__file__).with_name("recorded")
SHARED = {"steps": 2, "prompts_per_step": 4, "group_size": 6, "mesh": "fsdp=1", "workers": 1, "free_form": True}
TASKS = {
    "maze": {"task_options": {"train_size": 10}},
    "mini_sudoku": {"task_options": {"train_size": 20, "min_blanks": 3, "max_blanks": 5}},
    "tictactoe": {},
    "fileops": {"task_options": {"turns": 5}},
    "rob": {"task_options": {"train_size": 20}},
}
CASES = {
    **{name: ("maze", {"method": name}) for name in ("sft", "grpo", "gdpo", "maxrl", "max_at_k", "random_w")},
    **{name: ("maze", {"method": name}) for name in ("goal_cond", "multi_rlvr", "vpo", "vpo_pool")},
    "dapo": ("maze", {"method": "dapo", "max_new_tokens": 12, "overlong_tokens": 4}),
    "vpo, options": (
        "maze",
        {"method": "vpo", "alpha": (1, 2, 0.5, 1), "final_alpha": 0.1, "alpha_steps": 2, "sobol": True, "ddof": 1},
    ),
    "grpo, loss": (
        "maze",
        {"method": "grpo", "kl_coef": 0.1, "entropy_coef": 0.01, "average": "sequence", "ratio": "sequence"}
        | {"passes": 2, "minibatch_prompts": 2, "warmup_steps": 3, "decay_steps": 4, "mask_truncated": True},
    ),
    "sft, revisions": ("mini_sudoku", {"method": "sft", "prompts_per_step": 16}),
    "reves": ("mini_sudoku", {"method": "reves", "revisions": 3, "rebuild_every": 4}),
    "outcome, chains": ("mini_sudoku", {"method": "outcome", "revisions": 2}),
    "vpr": ("tictactoe", {"method": "vpr"}),
    "mc_pr": ("tictactoe", {"method": "mc_pr", "value_rollouts": 2}),
    "outcome": ("tictactoe", {"method": "outcome"}),
    "sft, turns": ("fileops", {"method": "sft"}),
    "rlvp": ("fileops", {"method": "rlvp", "potential": True}),
    "vprm": ("rob", {"method": "vprm"}),
}


def two_steps(case, out):
    task, settings = CASES[case]
    config = vpo_jax.TrainConfig(**SHARED | TASKS[task] | settings, task=task, model=RECORDED / task, out=out)
    lines = vpo_jax.read_metrics(vpo_jax.train(config))
    return [{name: x for name, x in line.items() if "seconds" not in name} for line in lines]


def corrected(case, recorded, found):
    """The recorded line, but for what that release got wrong."""
    recorded = {"unscored": 0} | recorded
    if "success" in recorded or "chains" in case:  # It saw a cut reply only if that ended the episode.
        assert found["truncated"] >= recorded["truncated"]
        recorded = recorded | {"truncated": found["truncated"]}
    if "success" in recorded:  # Its diversity counted the signals.
        assert found["diversity"] is None or found["diversity"] <= min(recorded["diversity"], 1)
        return recorded | {"diversity": found["diversity"]}
    if case.startswith("sft"):  # It scored the demonstrations.
        kept = {name: x for name, x in recorded.items() if not name.startswith("reward/")}
        return kept | dict.fromkeys(["reward", "diversity", "unparsed"])
    return recorded


@pytest.mark.parametrize("case", CASES)
def test_two_steps_give_the_recorded_metrics(case, tmp_path):
    recorded = json.loads((RECORDED / "metrics.json").read_text())[case]
    assert any(line["grad_norm"] > 0 for line in recorded)
    for line, found in zip(recorded, two_steps(case, tmp_path), strict=True):
        expected = corrected(case, line, found)
        assert found == {name: x if x is None else pytest.approx(x, rel=1e-3, abs=1e-5) for name, x in expected.items()}


def test_the_recorded_gradients_tell_the_methods_apart():
    recorded = json.loads((RECORDED / "metrics.json").read_text())
    norms = [[line["grad_norm"] for line in lines] for lines in recorded.values()]
    assert not any(a == pytest.approx(b, rel=3e-3) for a, b in itertools.combinations(norms, 2))


if __name__ == "__main__":
    path = RECORDED / "metrics.json"
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            known = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(known | {case: two_steps(case, folder)}, indent=1) + "\n")
