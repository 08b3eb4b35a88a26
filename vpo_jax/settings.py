"""Settings that training and evaluation share. A field's help, group and range are stated once, here, and the
command line is made from them. Nothing here imports JAX, so that help answers at once."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

from vpo_jax.errors import UserError, check_choice


def setting(
    group: str,
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    choices: tuple[str, ...] = (),
    may_change: bool = False,
) -> Any:
    """A config field. With `may_change` it does not alter what a step computes, so a run resumes under any value."""
    rules = {"minimum": minimum, "above": above, "maximum": maximum, "choices": choices}
    return dataclasses.field(
        default=default, metadata={"group": group, "help": help, "may_change": may_change, **rules}
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """None means a default that depends on the task, the method or the model."""

    task: Any = setting("What", None, "a task's name, or path/to/file.py:name")
    task_options: Mapping[str, Any] | None = setting("What", None, "the task's settings, as in size=7,squared=true")
    model: str | None = setting("What", None, "a hub name, a model folder, a run folder, or tiny")
    data: Any = setting("What", None, "records: a file or a hub id (default: the task's own)")
    out: str | None = setting("What", None, "the folder for the results", may_change=True)
    seed: int = setting("What", 0, "all randomness derives from it", minimum=0, maximum=2**31 - 1)

    candidates: int | None = setting("Sampling", None, "answers in one reply (vpo, multi_rlvr, sft: 3)", minimum=1)
    max_new_tokens: int | None = setting(
        "Sampling", None, "tokens in a reply (512; 1024 for several answers)", minimum=1
    )
    max_prompt_tokens: int | None = setting("Sampling", None, "longer prompts are dropped and counted", minimum=1)
    max_context_tokens: int | None = setting("Sampling", None, "a longer chat ends (default: the model's)", minimum=2)
    thinking: bool | None = setting("Sampling", None, "let the chat template turn on thinking (default: off)")

    mesh: str = setting("Machine", "", "as in fsdp=2,tp=2 (default: all devices on fsdp)", may_change=True)
    dtype: str = setting("Machine", "float32", "of the arithmetic", choices=("float32", "bfloat16"))
    cache_tokens: int = setting("Machine", 65536, "the sampler's cache on an fsdp shard", minimum=1, may_change=True)
    workers: int | None = setting(
        "Machine", None, "verifier processes (default: CPUs, up to 16)", minimum=1, may_change=True
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, field.name, os.fspath(value))
            elif value is not None:
                _check(field.name, value, str(field.type), field.metadata)


def _check(name: str, value: Any, kind: str, rules: Mapping[str, Any]) -> None:
    if rules["choices"]:
        check_choice(name, value, rules["choices"])
    if rules["minimum"] is None and rules["above"] is None:
        return
    whole = "int" in kind and "float" not in kind
    for number in value if isinstance(value, tuple | list) else [value]:
        if not isinstance(number, int if whole else int | float) or not math.isfinite(number):
            raise UserError(f"{name} must be a {'whole' if whole else 'finite'} number, not {number!r}.")
        if rules["minimum"] is not None and number < rules["minimum"]:
            raise UserError(f"{name} is {number}. Make it at least {rules['minimum']}.")
        if rules["above"] is not None and number <= rules["above"]:
            raise UserError(f"{name} is {number}. Make it more than {rules['above']}.")
        if rules["maximum"] is not None and number > rules["maximum"]:
            raise UserError(f"{name} is {number}. Make it at most {rules['maximum']}.")
