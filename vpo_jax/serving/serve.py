"""`serve`: a run or any model behind an OpenAI-compatible endpoint."""

import contextlib
from collections.abc import Iterator

from vpo_jax.config.evaluation import ServeConfig
from vpo_jax.config.plan import Sampling
from vpo_jax.errors import UserError, import_extra
from vpo_jax.evaluation.plan import LocalModel, inherit, temperature_of
from vpo_jax.rollouts.problems import chat_limit, reply_tokens
from vpo_jax.sampling.chat import Chat
from vpo_jax.store.loading import ModelSource, takes_small_tasks
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.registry import open_task


@contextlib.contextmanager
def serve(config: ServeConfig) -> Iterator[str]:
    """Answers chat completions for as long as the `with` lasts, and gives the base URL for a client."""
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")
    from vpo_jax.serving import endpoint
    from vpo_jax.serving.backend import PolicyBackend, Serving

    asked, (config, _) = config.candidates, inherit(config)
    name, candidates = config.model or "", config.candidates or 1
    small = takes_small_tasks(name)
    task = _task(config, small, "A reply with several answers") if candidates > 1 else None
    if task and not isinstance(task, SingleTurnTask):
        if asked:
            raise UserError(f"Task {task.name!r} takes one action a turn. Leave out --candidates.")
        candidates = 1  # The run's were attempts, which are the client's to ask for.
    with endpoint.listen(config.host, config.port) as listener:
        model = LocalModel.of(source := ModelSource.find(name, config.step), config)
        serving = Serving(
            seed=config.seed,
            candidates=candidates,
            free_form=bool(config.free_form),
            closing_tags=bool(config.closing_tags),
            max_context_tokens=chat_limit(config.max_context_tokens, source.architecture.context),
            max_choices=config.max_choices,
            max_waiting=config.max_waiting,
        )
        sampling = Sampling(
            temperature=temperature_of(config, small),
            max_new_tokens=config.max_new_tokens or reply_tokens(candidates),
            cache_tokens=model.machine.cache_tokens,
        )
        if not source.exists:
            model = model.made_for(task or _task(config, small, f"The model {name}"), 1, config.seed)
        chat = Chat.load(model.source.folder, thinking=model.thinking)
        backend = PolicyBackend(serving, sampling, model.load(), chat, task)
        with (
            endpoint.serving(listener, backend, name=str(name), max_request_bytes=config.max_request_bytes) as url,
            backend,
        ):
            yield url


def _task(config: ServeConfig, small: bool, subject: str) -> Task:
    if config.task is None:
        raise UserError(f"{subject} depends on the task. Pass --task.")
    return open_task(config.task, config.task_options, small=small)
