"""`generate`: text from a policy, with no task."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vpo_jax.config.fields import Checked, Count, NonNegative, Probability, Seed, Whole
from vpo_jax.config.plan import Sampling
from vpo_jax.data.messages import as_messages, read_tools
from vpo_jax.errors import UserError
from vpo_jax.model.policy import Policy
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Request, replies_to
from vpo_jax.types import Message, Record, Reply


@dataclasses.dataclass(frozen=True)
class _Arguments(Checked):
    n: Count
    max_new_tokens: Count
    temperature: NonNegative
    top_k: Whole
    top_p: Probability
    seed: Seed


def generate(
    policy: Policy,
    prompts: Sequence[str | Sequence[Message]],
    *,
    n: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    thinking: bool | None = None,
    tools: Sequence[Record] | None = None,
) -> list[list[Reply]]:
    """Samples `n` replies to each prompt, through the model's chat template. `replies[i][j]` answers prompt `i`.

    A reply depends on its prompt, its number and the seed, and not on the other prompts or the mesh. A prompt that is
    listed twice gets other replies the second time.

    Args:
      policy: from `load_policy`, or a trainer's.
      prompts: each is text, which becomes one user message, or a list of messages. A last message of the
        assistant's is continued.
      temperature: 0 is greedy.
      top_k: draw among this many of the likeliest tokens; 0 for all.
      top_p: draw among the likeliest tokens that hold this much probability.
      thinking: whether the template turns on thinking. By default it is as in training, or else off.
      tools: the JSON schemas of functions, which the template shows with every prompt.
    """
    _Arguments(n, max_new_tokens, temperature, top_k, top_p, seed)
    if not isinstance(policy, Policy):
        raise UserError(f"generate takes a policy, not {policy!r:.80}. Get one from `vpo_jax.load_policy`.")
    if isinstance(prompts, str) or not all(isinstance(prompt, str | list | tuple) for prompt in prompts):
        raise UserError("generate takes a list of prompts, each text or a list of messages. Write [prompt] for one.")
    folder, context = policy.origin.require(), policy.spec.architecture.context
    chat = _load_chat(folder, policy.origin.thinking if thinking is None else thinking, folder.stat().st_mtime_ns)
    schemas = read_tools(tools or [], "tools")
    requests: list[Request] = []
    seen: collections.Counter[int] = collections.Counter()
    for i, prompt in enumerate(prompts):
        ids = chat.prompt_ids(as_messages(prompt, f"prompts[{i}]", schemas))
        if not 0 < len(ids) <= context - max_new_tokens:
            raise UserError(
                f"Prompt {i} has {len(ids)} tokens. It needs at least one, and with max_new_tokens={max_new_tokens} "
                f"it must fit the model's context of {context}."
            )
        seen[checksum := zlib.crc32(ids.tobytes())] += 1
        seeds = np.random.SeedSequence([seed, checksum, seen[checksum]]).generate_state(2 * n).reshape(n, 2)
        requests += [Request(i * n + j, i, ids, seeds[j]) for j in range(n)]
    sampling = Sampling(temperature=temperature, max_new_tokens=max_new_tokens, top_k=top_k, top_p=top_p)
    replies = replies_to(Engine(policy, chat, sampling), requests)
    return [replies[start : start + n] for start in range(0, len(replies), n)]


@functools.lru_cache(maxsize=4)
def _load_chat(folder: Path, thinking: bool, modified: int) -> Chat:
    return Chat.load(folder, thinking=thinking)
