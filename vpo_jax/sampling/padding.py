"""Ragged ids as arrays of a few sizes, so that few shapes are compiled."""

from collections.abc import Sequence

import numpy as np

from vpo_jax.model.logprobs import Prompts
from vpo_jax.types import Tree


def bucket(length: int) -> int:
    """The next of 4, 16, 32, 48, 64, 96, 128, 192, ... From 1,024 on, where padding costs most, four to a doubling."""
    octave = power_of_two(max(length, 16))
    step = max(octave // (8 if octave > 1024 else 4), 16)
    return 4 if length <= 4 else round_up(length, step)


def coarse_bucket(length: int) -> int:
    """The next of 64, 128, 256, 512 and the multiples of 1,024."""
    return min(power_of_two(max(length, 64)), round_up(length, 1024))


def power_of_two(count: int) -> int:
    """The next one."""
    return 1 << (count - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def prompt_bucket(prompt: np.ndarray) -> int:
    """The positions that a prompt takes: its last token belongs to the continuations."""
    return bucket(len(prompt) - 1)


def pad_prompts(prompts: Sequence[np.ndarray], rows: int) -> Prompts:
    """Host arrays for `rows` prompts; those beyond the given ones are empty."""
    tokens: Tree = np.zeros((rows, max(map(prompt_bucket, prompts))), np.int32)
    lengths: Tree = np.zeros(rows, np.int32)
    last: Tree = np.zeros(rows, np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt) - 1], lengths[row], last[row] = prompt[:-1], len(prompt) - 1, prompt[-1]
    return Prompts(tokens, lengths, last)
