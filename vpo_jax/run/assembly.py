"""The parts that training and evaluation both put together from a config."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from vpo_jax.model.logprobs import Softmax
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.judge import Judge
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Distribution
from vpo_jax.sampling.sampler import Sampler
from vpo_jax.tasks.adapters.trl import TrlTask
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Record
from vpo_jax.verify.pool import VerifierPool


def with_tokenizer(task: Task, model_folder: Path) -> Task:
    """TRL's reward functions may read token ids, which are the policy's unless the task says otherwise."""
    if isinstance(task, TrlTask) and task.tokenizer is None and (model_folder / "tokenizer.json").exists():
        return make_task(task, {"tokenizer": str(model_folder.resolve())})
    return task


def records_checksum(records: Sequence[Record]) -> str:
    """Of all records; of a spread of them if they are generated on demand."""
    digest = hashlib.sha256(str(len(records)).encode())
    for index in range(0, len(records), 1 if isinstance(records, list) else len(records) // 16 + 1):
        digest.update(json.dumps(records[index], default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def make_sampler(config: Any, chat: Chat, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Sampler:
    distribution = Distribution(Softmax(temperature, chat.size), top_k, top_p)
    return Sampler(distribution, chat.stop_ids, config.max_new_tokens, config.cache_tokens)


def make_collector(config: Any, task: Task, chat: Chat, pool: VerifierPool, mesh: Mesh) -> Collector:
    truncation = {name: getattr(config, name) for name in ("top_k", "top_p") if hasattr(config, name)}
    sampler = make_sampler(config, chat, config.temperature, **truncation)
    sampler = dataclasses.replace(sampler, few_shapes=task.small and task.max_turns > 1)
    return Collector(task, chat, sampler, Judge(pool, chat, mesh, config.max_new_tokens), config.max_context_tokens)
