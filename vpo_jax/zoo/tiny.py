"""`--model=tiny`: the same decoder, small, with a word-level tokenizer and a cached supervised warm start."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import random
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import tokenizers

from vpo_jax.config.settings import PartConfig, TrainConfig
from vpo_jax.data.messages import Demonstration
from vpo_jax.errors import naming
from vpo_jax.files import FolderTakenError, cache_folder, new_folder, write_json
from vpo_jax.model import hugging_face
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import abstract_params
from vpo_jax.model.policy import Policy, random_params
from vpo_jax.progress_bar import progress_bar
from vpo_jax.rollouts.collector import script
from vpo_jax.sampling.chat import Chat
from vpo_jax.store.description import records_checksum
from vpo_jax.store.loading import Lesson, ModelSource
from vpo_jax.tasks.attempts import open_chat
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.live import Holdings
from vpo_jax.training.assembly import assemble
from vpo_jax.training.planning import OpenTask, Part, Run, plan_run
from vpo_jax.training.trainer import Trainer
from vpo_jax.types import Json, Value

_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_WARM_START: Json = {"prompts_per_step": 32, "learning_rate": 4e-3, "group_size": 1}
_MAX_STEPS, _MAX_TOKENS = 1500, 4_000_000  # A task with long texts gets fewer steps.
_END, _UNKNOWN, _REPLY = _SPECIAL = "<|end|>", "<|unknown|>", "<|reply|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ '<|end|>' if m.role == 'assistant' else '<|reply|>' }} {% endfor %}"
)
_WORD = r"</?\w+>|\d\.\d\b|\w+|[^\w\s]"  # a tag, a goal's weight, a word or a sign
_MAX_WORDS = 4096
_EPISODES_READ = 2000

_log = logging.getLogger(__name__)


class _Unmade(ModelSource):
    exists = False

    def made_for(self, lessons: Mapping[str, Lesson], seed: int, steps: int | None = None) -> ModelSource:
        made = ModelSource.find(warm_start(lessons, seed=seed, steps=steps))
        return dataclasses.replace(made, is_transient=True)


def _architecture() -> Architecture:
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), _MODEL | {"vocab_size": _MAX_WORDS})
        return read_architecture(Path(folder))


SOURCE = _Unmade("tiny", Path(), _architecture())


def warm_start(lessons: Mapping[str, Lesson], *, seed: int, steps: int | None = None) -> Path:
    """The folder of the tiny policy after supervised training on the demonstrations of each part of a run.

    A single-turn task's always teach several answers too. An environment's teach chats of several attempts only if
    its `candidates` ask for them, since those are as many times as long. Each part gets as many prompts in a step as
    it would alone.
    """
    texts = []
    for name, part in _plan(lessons, seed).parts.items():
        with naming(name):
            texts += _read_demonstrations(part)
    words = collections.Counter(word for text in texts for word in re.findall(_WORD, text))
    if steps is None:
        step_tokens = _WARM_START["prompts_per_step"] * words.total() / len(texts)
        steps = min(_MAX_STEPS, max(round(_MAX_TOKENS / step_tokens), 1))
    identity = [
        _MODEL,
        _WARM_START,
        _WORD,
        seed,
        steps,
        texts,
        *(records_checksum(x.records) for x in lessons.values()),
    ]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    target = cache_folder() / "tiny" / digest
    if not target.exists():
        with contextlib.suppress(FolderTakenError), new_folder(target) as folder:
            tasks = "+".join(lesson.task.name for lesson in lessons.values())
            _write_description(folder, words, {"format": 1, "task": tasks, "seed": seed, "steps": steps})
            hugging_face.write_weights(_train(_plan(lessons, seed, steps), folder, steps), folder)
    return target


def _plan(lessons: Mapping[str, Lesson], seed: int, steps: int = 0) -> Run:
    tasks = {}
    for name, (task, records, candidates) in lessons.items():
        attempts = None if candidates == 1 or isinstance(task, SingleTurnTask) else candidates
        tasks[name] = OpenTask(PartConfig(task=task, candidates=attempts), task, records)
    settings = _WARM_START | {"prompts_per_step": _WARM_START["prompts_per_step"] * len(tasks)}
    settings |= {"method": "sft", "repeats": True}  # A set then starts as no better than separate answers.
    config = TrainConfig(**settings, seed=seed, steps=steps or None, decay_steps=steps, remat="none", workers=1)
    # One device, so that every mesh and host starts from the same weights.
    return plan_run(config, tasks, SOURCE.architecture, jax.local_devices()[:1])


def _read_demonstrations(plan: Part) -> list[str]:
    """The text of scripted episodes, which the vocabulary is taken from. No test problem is read."""
    task, records, rng, formats = plan.setup.task, plan.setup.records, random.Random(0), np.random.default_rng(0)
    texts: list[str] = []
    size = 0
    while len(texts) < _EPISODES_READ and size < _MAX_TOKENS:
        index = len(texts) % len(records)
        prompting = plan.method.prompting(plan.setup, records[index], formats)
        messages, state, restarts = open_chat(task, records[index], prompting)
        parts = [message["content"] for message in messages] + _play_script(task, index, state, rng)
        for restart in restarts:
            parts += [restart, *_play_script(task, index, state, rng)]
        texts.append(" ".join(parts))
        size += len(texts[-1])
    return texts


def _play_script(task: Task, index: int, state: Value, rng: random.Random) -> list[str]:
    """The replies of one scripted attempt, and the observations between them."""
    parts: list[str] = []
    with Holdings():
        for turn in range(1, task.max_turns + 1):
            text = script(task, index, state, rng)
            parts += [x["content"] for x in text.messages] if isinstance(text, Demonstration) else [text]
            if turn == task.max_turns or (feedback := task.step(state, parts[-1])).observation is None:
                break
            parts.append(feedback.observation)
            state = feedback.state
    return parts


def _write_description(folder: Path, words: collections.Counter[str], marker: Json) -> None:
    from transformers import PreTrainedTokenizerFast

    if len(words) > _MAX_WORDS:
        _log.warning("The tiny policy knows the %d commonest of the task's %d words.", _MAX_WORDS, len(words))
    known = {word for word, _ in words.most_common(_MAX_WORDS)} | {f"{tenths / 10}" for tenths in range(11)}
    vocabulary = {word: i for i, word in enumerate([*_SPECIAL, *sorted(known)])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _UNKNOWN))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD), "removed", invert=True)
    backend.add_special_tokens(list(_SPECIAL))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END, unk_token=_UNKNOWN)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_MODEL | {"vocab_size": len(vocabulary)}))
    (folder / hugging_face.SMALL_TASKS_MARKER).write_text(json.dumps(marker))


def _train(run: Run, folder: Path, steps: int) -> Policy:
    spec = run.spec(read_architecture(folder))
    policy = Policy(spec, random_params(abstract_params(spec), run.plan.seed))
    with Trainer(assemble(run, Chat.load(folder), policy)) as trainer, progress_bar("warm start", steps) as advance:
        for _ in range(steps):
            advance(1, loss=trainer.step()["loss"])
    return trainer.policy
