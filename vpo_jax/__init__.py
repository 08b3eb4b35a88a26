"""Post-train language models with vector-valued verifiable rewards.

The public interface is the names in `__all__`, and `vpo_jax.kernels`. Each is imported on first use, so that verifier
workers and the kernels load only what they need.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:  # Editors and type checkers read the names here, and so does `__getattr__`.
    from vpo_jax import kernels as kernels
    from vpo_jax.config.evaluation import (
        EvalConfig as EvalConfig,
        SearchConfig as SearchConfig,
        ServeConfig as ServeConfig,
    )
    from vpo_jax.config.settings import TrainConfig as TrainConfig
    from vpo_jax.errors import UserError as UserError
    from vpo_jax.evaluation.candidates import read_candidates as read_candidates
    from vpo_jax.evaluation.diagnose import diagnose as diagnose
    from vpo_jax.evaluation.evaluate import evaluate as evaluate
    from vpo_jax.evaluation.metrics import summarize as summarize
    from vpo_jax.evaluation.report import write_report as write_report
    from vpo_jax.evaluation.runs import read_metrics as read_metrics
    from vpo_jax.methods.base import method as method
    from vpo_jax.methods.step import Setup as Setup, Step as Step
    from vpo_jax.model.policy import Policy as Policy
    from vpo_jax.sampling.generate import generate as generate
    from vpo_jax.search.run import run_search as run_search
    from vpo_jax.serving.serve import serve as serve
    from vpo_jax.store.export import export as export
    from vpo_jax.store.loading import load_policy as load_policy
    from vpo_jax.tasks.adapters.custom import task as task, trl_task as trl_task
    from vpo_jax.tasks.adapters.tools import tool_task as tool_task
    from vpo_jax.tasks.base import SingleTurnTask as SingleTurnTask
    from vpo_jax.tasks.environment import (
        Environment as Environment,
        Move as Move,
        credit as credit,
        violation as violation,
    )
    from vpo_jax.tasks.live import LiveEnvironment as LiveEnvironment
    from vpo_jax.tasks.registry import task_class as task_class
    from vpo_jax.training.sweep import sweep as sweep
    from vpo_jax.training.train import train as train
    from vpo_jax.training.trainer import Trainer as Trainer
    from vpo_jax.types import (
        Advantages as Advantages,
        Attempt as Attempt,
        Candidate as Candidate,
        Episode as Episode,
        Group as Group,
        Head as Head,
        Problem as Problem,
        Prompting as Prompting,
        Record as Record,
        Reply as Reply,
        Review as Review,
        Rewards as Rewards,
        Tokens as Tokens,
        Turn as Turn,
    )
    from vpo_jax.verify.callback import host_callback as host_callback
    from vpo_jax.zoo.studies.run import run_study as run_study
    from vpo_jax.zoo.tasks.judge.answers import Judge as Judge
    from vpo_jax.zoo.tasks.python_tool import python_tool as python_tool
else:
    _IMPORTS = [x for x in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(x, ast.ImportFrom)]
    _HOMES = {x.name: line.module for line in _IMPORTS for x in line.names if line.module.startswith("vpo_jax.")}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "kernels":
            return importlib.import_module("vpo_jax.kernels")
        if name not in _HOMES:
            raise AttributeError(f"module 'vpo_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "kernels"]
