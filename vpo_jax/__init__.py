"""Post-train language models with vector-valued verifiable rewards.

The public interface is the names in `__all__`, and `vpo_jax.kernels`. Each is imported on first use, so that verifier
workers and the kernels load only what they need.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Environment": "tasks.environment",
    "EvalConfig": "run.config",
    "Move": "tasks.environment",
    "Review": "types",
    "SearchConfig": "search.config",
    "ServeConfig": "search.config",
    "SingleTurnTask": "tasks.base",
    "TrainConfig": "run.config",
    "UserError": "errors",
    "credit": "tasks.environment",
    "diagnose": "evaluation.diagnose",
    "evaluate": "run.evaluate",
    "export": "run.loading",
    "host_callback": "verify.callback",
    "load_policy": "run.loading",
    "read_candidates": "evaluation.candidates",
    "read_metrics": "evaluation.runs",
    "run_search": "search.run",
    "run_study": "studies.run",
    "serve": "serving.serve",
    "summarize": "evaluation.metrics",
    "task": "tasks.adapters.custom",
    "task_class": "tasks.registry",
    "train": "run.train",
    "trl_task": "tasks.adapters.custom",
    "violation": "tasks.environment",
    "write_report": "evaluation.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("vpo_jax.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'vpo_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vpo_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "kernels"]
