"""`serve`: a run or any model behind an OpenAI-compatible endpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vpo_jax.errors import UserError, import_extra
from vpo_jax.model.sharding import make_mesh
from vpo_jax.run import defaults
from vpo_jax.run.loading import is_tiny
from vpo_jax.run.testbed import find_source, inherit
from vpo_jax.sampling.chat import Chat
from vpo_jax.search.config import ServeConfig
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.registry import make_task


@contextlib.contextmanager
def serve(config: ServeConfig) -> Iterator[str]:
    """Answers chat completions for as long as the `with` lasts, and gives the base URL for a client."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")
    from vpo_jax.serving import endpoint
    from vpo_jax.serving.engine import Engine

    filled: Any = config if config.run is None else inherit(config)[0]
    if filled.model is None:
        raise UserError("No policy is given. Pass --run=RUN or --model.")
    filled = defaults.fill(filled, candidates=1, dtype="float32", thinking=False)
    task, mesh = _task(filled), make_mesh(filled.mesh)
    with endpoint.listen(filled.host, filled.port) as listener:
        source = find_source(filled.model, task, filled.seed)
        filled = _fill_limits(filled, source.architecture.context)
        chat = Chat.load(source.folder, thinking=filled.thinking)
        engine = Engine(filled, source.load(mesh, filled.dtype), chat, task)
        name, limit = filled.model, filled.max_request_bytes
        with endpoint.serving(listener, engine, name=name, max_request_bytes=limit) as url, engine:
            yield url


def _task(config: Any) -> Task | None:
    if config.candidates == 1 and config.model != "tiny":
        return None
    if config.task is None:
        raise UserError("The tiny policy, and a reply with several answers, depend on the task. Pass --task.")
    task = make_task(config.task, config.task_options, small=is_tiny(config.model))
    if config.candidates > 1 and not isinstance(task, SingleTurnTask):
        raise UserError(f"Task {task.name!r} takes one action a turn. Leave out --candidates.")
    return task


def _fill_limits(config: Any, context: int) -> Any:
    reply, temperature = 512 if config.candidates == 1 else 1024, 1.0 if is_tiny(config.model) else 0.7
    config = defaults.fill(config, max_context_tokens=context, max_new_tokens=reply, temperature=temperature)
    if config.max_context_tokens > context:
        raise UserError(f"max_context_tokens is past the model's context. Make it at most {context}.")
    return config
