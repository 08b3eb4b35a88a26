"""How large a decode batch is: the cache that the devices can hold, shared out among prompts and pages."""

import dataclasses
import functools
import logging

from vpo_jax import hosts
from vpo_jax.model import backends, decoding_weights as weights
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import bytes_per_device
from vpo_jax.sampling import cache
from vpo_jax.sampling.padding import bucket, coarse_bucket

STEPS = 64  # token steps in one call of the device, at most
_CACHE_TOKENS = 65536  # where the device does not tell its memory
_CPU_PAGE, _PAGE = 64, 256  # tokens
_MAXIMUM_ROWS = 1024  # on a device; more gain nothing, since the products are then bound by arithmetic
_PREFILL_TOKENS = 4096  # on a device at a time


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The shapes of a decode batch, on each `fsdp` shard."""

    prompts: int  # B, held at a time
    group: int  # G
    positions: int  # P, for each prompt
    prefilled: int  # prompts at a time
    rows: tuple[int, ...]  # the values of R, from the first and largest; each is compiled
    page: int  # S, the tokens in one
    pages: int  # the largest N, unless chats outgrow it
    longest: int  # M, the pages of a reply of full length
    ahead: int  # tokens for which a row has pages before a call. With fewer, calls end sooner.
    per_layer: bool  # whether the caches are lists of layers
    reads_all: bool  # whether attention reads unused pages too. If so, N starts small and doubles.
    chats: bool  # whether a row may go on after its reply
    fixed: bool = False  # whether N is R × M, and M doubles only once every chat needs that


def lay_out(
    spec: ModelSpec, cache_tokens: int, *, count: int, group: int, positions: int, room: int, chats: bool = False
) -> Layout:
    """A batch for `count` prompts of `positions` tokens, each with `group` rows that may gain `room` tokens."""
    count, page = -(-count // spec.mesh.shape["fsdp"]), min(room, _CPU_PAGE)
    if not spec.on_cpu:  # Kernels need round sizes, and there is memory to spend on fewer shapes.
        positions, page = coarse_bucket(positions), min(bucket(max(room, 16)), _PAGE)
    longest = -(-room // page)
    prompts = groups = count
    pages = count * group * longest
    state = cache.state_tokens(spec)  # Each prompt has one, and each row.
    prompt = positions + state
    if count * (prompt + group * state) + pages * page > cache_tokens or count * group > _MAXIMUM_ROWS:
        # Replies are seldom all long, so a row is budgeted half of its room. A chat cannot start again, and gets all.
        share = group * (longest if chats else -(-longest // 2)) * page
        groups = max(min(cache_tokens // (2 * prompt + share + group * state), _MAXIMUM_ROWS // group, count), 1)
        left = cache_tokens - groups * group * state
        # A prompt stays until its longest reply ends, so more prompts are held than the rows could serve in full.
        prompts = min(max((left - groups * share) // prompt, groups), 3 * groups, count)
        pages = min(max((left - prompts * prompt) // page, groups * share // page), groups * group * longest)
    rows = groups * group
    smaller = [-(-rows // x) for x in (2, 4, 8) if rows >= 4 * x] if spec.on_cpu else [rows // 4] * (rows >= 256)
    per_layer = weights.per_layer(spec) or not spec.on_cpu
    if prompts > groups or prompts < count:
        prefilled = max(min(_PREFILL_TOKENS // positions, prompts // 4), 1)
    else:
        prefilled = -(-prompts // -(-prompts // max(_PREFILL_TOKENS // positions, 1))) if per_layer else prompts
    return Layout(
        prompts=prompts,
        group=group,
        positions=positions,
        prefilled=prefilled,
        rows=(rows, *smaller),
        page=page,
        pages=max(pages, longest),
        longest=longest,
        ahead=1 if spec.on_cpu else STEPS,
        per_layer=per_layer,
        reads_all=not backends.fused(spec, "decoding"),
        chats=chats,
    )


def free_cache_tokens(policy: Policy) -> int:
    """The keys and values that fit into each device's free memory."""
    if not (memory := weights.device_memory(policy.spec)):
        return _CACHE_TOKENS
    return _announce(min(hosts.gather(cache_tokens_in(policy, memory["bytes_limit"], memory["bytes_in_use"]))))


def cache_tokens_in(policy: Policy, limit: int, used: int) -> int:
    """The tokens that fit a device with `limit` bytes, beside `used` ones, the weights' copy and some scratch.

    Memory is counted in sixteenths, so that every step of a run gets the same number, and the same compiled shapes.
    """
    unit = limit // 16
    units = (limit - used - bytes_per_device(weights.abstract_copy(policy))) // unit - 1
    return max(units * unit // cache.token_bytes(policy.spec), 1)


@functools.cache
def _announce(tokens: int) -> int:
    logging.getLogger(__name__).info("The device's free memory gives --cache_tokens=%d.", tokens)
    return tokens
