"""`--model=tiny`: the same decoder, small, with a word-level tokenizer and a cached supervised warm start."""

import collections
import dataclasses
import functools
import hashlib
import json
import logging
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from jax.sharding import Mesh

from vpo_jax.cache import cache_folder
from vpo_jax.model import hugging_face
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.policy import Policy, random_params
from vpo_jax.model.sharding import make_mesh
from vpo_jax.rollouts.collector import script
from vpo_jax.run import assembly
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.defaults import fill_training
from vpo_jax.run.progress import progress_bar
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.training.collection import ask_every_way
from vpo_jax.training.trainer import Trainer, problem_stream
from vpo_jax.types import Record
from vpo_jax.verify.pool import VerifierPool

CONTEXT = 8192

_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": CONTEXT,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_WARM_START: dict[str, Any] = {"prompts_per_step": 32, "learning_rate": 4e-3, "group_size": 1}
_MOST_STEPS, _MOST_TOKENS = 1500, 4_000_000  # A task with long texts gets fewer steps.
_END, _UNKNOWN, _REPLY = _SPECIAL = "<|end|>", "<|unknown|>", "<|reply|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ '<|end|>' if m.role == 'assistant' else '<|reply|>' }} {% endfor %}"
)
_WORD = r"</?\w+>|\d\.\d\b|\w+|[^\w\s]"  # a tag, a goal's weight, a word or a sign
_MOST_WORDS = 4096
_EPISODES_READ = 2000

_log = logging.getLogger(__name__)


def warm_start(task: Task, records: Sequence[Record], *, seed: int, steps: int | None = None) -> Path:
    """The folder of the tiny policy after supervised training on the task's demonstrations."""
    mesh = make_mesh(devices=jax.local_devices()[:1])  # so that every mesh and host starts from the same weights
    config = fill_training(TrainConfig(task=task, method="sft", seed=seed, **_WARM_START), task, CONTEXT, mesh)
    texts = _read_demonstrations(config, task, records)
    words = collections.Counter(word for text in texts for word in re.findall(_WORD, text))
    if steps is None:
        step_tokens = config.prompts_per_step * words.total() / len(texts)
        steps = min(_MOST_STEPS, max(round(_MOST_TOKENS / step_tokens), 1))
    identity = [_MODEL, _WARM_START, _WORD, seed, steps, texts, assembly.records_checksum(records)]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    target = cache_folder() / "tiny" / digest
    if not target.exists():
        with hugging_face.new_folder(target) as folder:
            _write_description(folder, words, {"format": 1, "task": task.name, "seed": seed, "steps": steps})
            hugging_face.write_weights(_train(config, task, records, folder, steps, mesh), folder)
    return target


def _read_demonstrations(config: TrainConfig, task: Task, records: Sequence[Record]) -> list[str]:
    """The text of scripted episodes, which the vocabulary is taken from. No test problem is read."""
    rng, asks = random.Random(0), functools.cache(lambda: np.random.default_rng(0))
    texts: list[str] = []
    size = 0
    while len(texts) < _EPISODES_READ and size < _MOST_TOKENS:
        index = len(texts) % len(records)
        messages, state = task.start(records[index], ask_every_way(config, task, records[index], asks))
        parts = [message["content"] for message in messages]
        for turn in range(1, task.max_turns + 1):
            parts.append(script(task, index, state, rng))
            if turn == task.max_turns or (feedback := task.step(state, parts[-1])).observation is None:
                break
            parts.append(feedback.observation)
            state = feedback.state
        texts.append(" ".join(parts))
        size += len(texts[-1])
    return texts


def _write_description(folder: Path, words: collections.Counter[str], marker: dict[str, Any]) -> None:
    from transformers import PreTrainedTokenizerFast

    if len(words) > _MOST_WORDS:
        _log.warning("The tiny policy knows the %d commonest of the task's %d words.", _MOST_WORDS, len(words))
    known = {word for word, _ in words.most_common(_MOST_WORDS)} | {f"{tenths / 10}" for tenths in range(11)}
    vocabulary = {word: i for i, word in enumerate([*_SPECIAL, *sorted(known)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _UNKNOWN))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD), "removed", invert=True)
    backend.add_special_tokens(list(_SPECIAL))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END, unk_token=_UNKNOWN)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_MODEL | {"vocab_size": len(vocabulary)}))
    (folder / hugging_face.TINY_MARKER).write_text(json.dumps(marker))


def _train(config: TrainConfig, task: Task, records: Sequence[Record], folder: Path, steps: int, mesh: Mesh) -> Policy:
    spec = ModelSpec(read_architecture(folder), mesh, remat="none")
    policy = Policy(spec, random_params(abstract_params(spec), config.seed))
    if not steps:
        return policy
    chat, config = Chat.load(folder), dataclasses.replace(config, steps=steps, decay_steps=steps)
    with VerifierPool(task, workers=1) as pool, progress_bar("warm start", steps) as bar:
        collector = assembly.make_collector(config, task, chat, pool, spec.mesh)
        trainer = Trainer(config, problem_stream(config, task, chat, records), collector, policy)
        for _ in range(steps):
            bar.set_postfix(loss=(trainer.step() or {})["loss"], refresh=False)
            bar.update()
    return trainer.learner.policy
