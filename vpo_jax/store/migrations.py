"""Every migration of stored work, with the defaults of its day written out. docs/formats.md describes the formats."""

from collections.abc import Collection, Sequence

from vpo_jax.credentials import without_secrets
from vpo_jax.errors import UserError
from vpo_jax.types import Json, Record

RUN_FORMAT, RESULTS_FORMAT = 3, 1

# Formats 1 and 2 stored the options of built-in methods as settings of their own.
_TURN_OPTIONS = {"path_penalty": 0.0, "path_bonus": 0.0, "shaping_steps": 0, "oracle_weight": 0.0}
_OPTIONS = _TURN_OPTIONS | {
    **{"alpha": 1.0, "final_alpha": None, "alpha_steps": 0, "num_weights": 100, "sobol": False, "k": None, "ddof": 0},
    **{"overlong_tokens": None, "turn_baseline": "batch", "value_rollouts": 100, "demonstrations": 1},
    **{"penalty": 0.25, "bonus": 0.25, "scripted_episode": True, "potential": False, "outcome_reward": True},
    **{"rebuild_every": None, "revision_share": 0.25, "verification_share": 0.25, "balance_verdicts": True},
    **{"repeats": True, "credit": "greedy"},  # These were not stored.
}
_TURNS, _ALPHA = " ".join(_TURN_OPTIONS), "alpha final_alpha alpha_steps"
_READ_BY = {
    **dict.fromkeys(["grpo", "gdpo", "multi_rlvr", "outcome"], f"{_TURNS} ddof"),
    **dict.fromkeys(["max_at_k", "multi_axis"], f"{_TURNS} k ddof"),
    "sft": "alpha demonstrations repeats",
    "dapo": "overlong_tokens ddof",
    "maxrl": _TURNS,
    "random_w": f"{_TURNS} {_ALPHA} ddof",
    "goal_cond": "alpha ddof",
    "vpo": f"{_TURNS} {_ALPHA} num_weights sobol ddof",
    "vpo_pool": f"{_TURNS} {_ALPHA} k credit num_weights sobol ddof",
    "vpr": "turn_baseline",
    "mc_pr": "value_rollouts turn_baseline",
    "rlvp": "scripted_episode penalty outcome_reward potential bonus shaping_steps",
    "reves": "rebuild_every revision_share verification_share balance_verdicts ddof",
    "vprm": "ddof",
}
# A run that was stored without one of these settings had this value.
_ADDED: Json = {
    **dict.fromkeys(["loss", "optimizer", "mixture", "table", "table_weights", "teacher", "eval_fold"]),
    **{"importance_cap": 0.0, "free_form": True, "teacher_coef": 1.0, "table_front": False, "loss_options": {}},
    **{"closing_tags": True, "staleness": 0, "sampler_devices": 0, "quantize": None, "curriculum": "uniform"},
}
# Episodes with exactly these rewards were stored before tables had a `signals` column. All but the first are signals.
_EPISODE_REWARDS = "success", "oracle", "violations", "credits", "progress"


def check_format(stored: Record, newest: int, subject: object) -> None:
    if isinstance(version := stored.get("format"), int) and version > newest:
        raise UserError(f"{subject} has format {version}, past {newest}. Upgrade vpo_jax.")


def upgrade_description(stored: Record, location: object) -> Json:
    """A config.json in today's format. Its `format` stays the one that it was written in."""
    check_format(stored, RUN_FORMAT, f"The run in {location}")
    if stored["format"] == RUN_FORMAT:
        return dict(stored)
    old, method = _OPTIONS | _ADDED | stored["config"], stored["config"].get("method")
    options = old.get("method_options") or {name: old[name] for name in _READ_BY.get(method, "").split()}
    prompting = {
        "candidates": 1 if method == "sft" else old.get("candidates"),
        "goal": "deployment" if method == "goal_cond" else None,
    }
    lacking: Json = {"id": None, "prompting": prompting, "devices": None, "frozen_rank": 0}
    lacking |= {"code": {}, "probes": {}, "edits": [], "kept": []}
    config = {name: value for name, value in old.items() if name not in _OPTIONS} | {"method_options": options}
    return lacking | dict(stored) | {"config": config}


def upgrade_progress(stored: Record, location: object) -> Json:
    """A checkpoint's progress in today's format."""
    run = upgrade_description(stored["run"], location)
    if run["format"] == RUN_FORMAT:
        return dict(stored)
    mixed = bool(run["config"]["mixture"])
    positions, memory = (stored.get(name) if mixed else {"": stored.get(name)} for name in ("position", "memory"))
    return {
        "step": stored["step"],
        "sampled_tokens": stored["sampled_tokens"],
        "sources": {name: {"position": position} for name, position in (positions or {}).items()},
        "memory": memory,
        "skips_left": 2,
        "best": stored.get("best"),
        "unlogged": stored.get("unlogged"),
        # A run that started from this one took no copy of its weights, so its last checkpoint must stay.
        "run": run | {"kept": [stored["step"]]},
    }


def upgrade_results(stored: Record, location: object, run: Record | None = None) -> Json:
    """A results.json as it is written today. `run` has the settings of the run in whose folder it lies.

    The evaluations of a run of format 1 left it to the run's config to say what they were of.
    """
    check_format(stored, RESULTS_FORMAT, location)
    lacking = {name: run.get(name) for name in ("task", "task_options")} if run else {}
    if run:
        lacking |= {"data": run.get("eval_data") or run.get("data"), "temperature": run.get("eval_temperature")}
    results = hide_stored_secrets(lacking | dict(stored))
    if isinstance(options := results.get("task_options"), dict):
        options.pop("uncontained", None)
    return results


def hide_stored_secrets(stored: Record) -> Json:
    """Earlier releases stored the keys among a task's options. Resuming uses them, so only what is shown hides them."""
    return {name: without_secrets(x) if isinstance(x, dict) else x for name, x in stored.items()}


def identifies_problems(results: Record) -> bool:
    """Results of Python records did not, until they stated their `pool` and their rows had checksums."""
    return "data" in results and (results["data"] != "python:records" or "pool" in results)


def logged_evaluations(history: Sequence[Record]) -> list[Json]:
    """Lines of evaluations.jsonl from those of metrics.jsonl, where alone format 1 has them, without intervals."""
    return [
        {"step": line["step"], "metrics": metrics}
        for line in history
        if (metrics := {name.removeprefix("eval/"): x for name, x in line.items() if name.startswith("eval/")})
    ]


def counted_signals(run_format: int | None, history: Sequence[Record]) -> bool:
    """Whether a run logged diversity and weighted best@k with an environment's signals counted as objectives."""
    return run_format == 1 and "variance/oracle" in history[0]


def implied_signals(row: Record, rewards: Collection[str]) -> tuple[str, ...]:
    """The signals of a candidate table's row that has no such column."""
    return _EPISODE_REWARDS[1:] if "turns" in row and set(rewards) == set(_EPISODE_REWARDS) else ()
