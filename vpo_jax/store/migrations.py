"""Every migration of a stored run, with the defaults of its day written out. docs/formats.md describes the formats."""

from vpo_jax.errors import UserError
from vpo_jax.types import Json, Record

RUN_FORMAT = 3

# Formats 1 and 2 stored the options of built-in methods as settings of their own.
_TURN_OPTIONS = {"path_penalty": 0.0, "path_bonus": 0.0, "shaping_steps": 0, "oracle_weight": 0.0}
_OPTIONS = _TURN_OPTIONS | {
    **{"alpha": 1.0, "final_alpha": None, "alpha_steps": 0, "num_weights": 100, "sobol": False, "k": None, "ddof": 0},
    **{"overlong_tokens": None, "turn_baseline": "batch", "value_rollouts": 100, "demonstrations": 1},
    **{"penalty": 0.25, "bonus": 0.25, "scripted_episode": True, "potential": False, "outcome_reward": True},
    **{"rebuild_every": None, "revision_share": 0.25, "verification_share": 0.25, "balance_verdicts": True},
}
_TURNS, _ALPHA = " ".join(_TURN_OPTIONS), "alpha final_alpha alpha_steps"
_READ_BY = {
    **dict.fromkeys(["grpo", "gdpo", "multi_rlvr", "outcome"], f"{_TURNS} ddof"),
    **dict.fromkeys(["max_at_k", "multi_axis"], f"{_TURNS} k ddof"),
    "sft": "alpha demonstrations",
    "dapo": "overlong_tokens ddof",
    "maxrl": _TURNS,
    "random_w": f"{_TURNS} {_ALPHA} ddof",
    "goal_cond": "alpha ddof",
    "vpo": f"{_TURNS} {_ALPHA} num_weights sobol ddof",
    "vpo_pool": f"{_TURNS} {_ALPHA} k num_weights sobol ddof",
    "vpr": "turn_baseline",
    "mc_pr": "value_rollouts turn_baseline",
    "rlvp": "scripted_episode penalty outcome_reward potential bonus shaping_steps",
    "reves": "rebuild_every revision_share verification_share balance_verdicts ddof",
    "vprm": "ddof",
}
# A run that was stored without one of these settings had this value.
_ADDED: Json = {
    **dict.fromkeys(["loss", "optimizer", "mixture", "table", "table_weights", "teacher"]),
    **{"importance_cap": 0.0, "free_form": True, "teacher_coef": 1.0, "table_front": False, "loss_options": {}},
}


def upgrade_description(stored: Record, place: object) -> Json:
    """A config.json in today's format. Its `format` stays the one that it was written in."""
    if stored["format"] > RUN_FORMAT:
        raise UserError(f"The run in {place} has format {stored['format']}, past {RUN_FORMAT}. Upgrade vpo_jax.")
    if stored["format"] == RUN_FORMAT:
        return dict(stored)
    old = _OPTIONS | _ADDED | stored["config"]
    options = old.get("method_options") or {name: old[name] for name in _READ_BY.get(old["method"], "").split()}
    prompting = {
        "candidates": 1 if old["method"] == "sft" else old["candidates"],
        "goal": "deployment" if old["method"] == "goal_cond" else None,
    }
    lacking: Json = {"id": None, "prompting": prompting, "devices": None}
    lacking |= {"code": {}, "probes": {}, "edits": [], "kept": []}
    config = {name: value for name, value in old.items() if name not in _OPTIONS} | {"method_options": options}
    return lacking | dict(stored) | {"config": config}


def upgrade_progress(stored: Record, place: object) -> Json:
    """A checkpoint's progress in today's format."""
    run = upgrade_description(stored["run"], place)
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
