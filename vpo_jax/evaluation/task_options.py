"""A task's options as results state them, and as a later command takes them over from a run or a table."""

from vpo_jax.credentials import without_secrets
from vpo_jax.types import Json, Record


def label_options(options: Record | None) -> Json:
    """Spelt as flags, without secrets."""
    return {name: _as_flag(x) for name, x in without_secrets(options or {}).items() if name != "uncontained"}


def inherited_options(stored: Record | None, given: Record | None) -> Json | None:
    """Given task options take the place of the stored ones, unless they only supply what is never inherited."""
    kept = {name: x for name, x in (stored or {}).items() if name != "uncontained"}
    return (kept if given is None or (given and only_access(given)) else {}) | dict(given or {}) or None


def only_access(options: Record | None) -> bool:
    """Whether each is a secret or `uncontained`, which say nothing about results."""
    hidden = without_secrets(options or {})
    return all(name == "uncontained" or hidden[name] != x for name, x in (options or {}).items())


def _as_flag(value: object) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_as_flag, value))
    return str(value).lower() if str(value) in ("True", "False", "None") else str(value)
