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
from vpo_jax.tasks.base import SingleTurnTask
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
    with endpoint.listen(config.host, config.port) as listener:
        source, small, task = ModelSource.find(name, config.step), takes_small_tasks(name), None
        if candidates > 1 or not source.exists:
            if config.task is None:
                cause = "A reply with several answers" if source.exists else f"The model {name}"
                raise UserError(f"{cause} depends on the task. Pass --task.")
            task = open_task(config.task, config.task_options, small=small)
        if task and candidates > 1 and not isinstance(task, SingleTurnTask):
            if asked:
                raise UserError(f"Task {task.name!r} takes one action a turn. Leave out --candidates.")
            candidates = 1  # The run's were attempts, which are the client's to ask for.
        model = LocalModel.of(source, config)
        serving = Serving(
            seed=config.seed,
            candidates=candidates,
            free_form=bool(config.free_form),
            max_context_tokens=chat_limit(config.max_context_tokens, source.architecture.context),
            max_choices=config.max_choices,
            max_waiting=config.max_waiting,
        )
        sampling = Sampling(
            temperature=temperature_of(config, small),
            max_new_tokens=config.max_new_tokens or reply_tokens(candidates),
            cache_tokens=model.machine.cache_tokens,
        )
        model = model.made_for(task, 1, config.seed) if task else model
        chat = Chat.load(model.source.folder, thinking=model.thinking)
        backend = PolicyBackend(serving, sampling, model.load(), chat, task)
        with (
            endpoint.serving(listener, backend, name=str(name), max_request_bytes=config.max_request_bytes) as url,
            backend,
        ):
            yield url
