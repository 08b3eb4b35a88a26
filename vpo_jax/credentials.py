"""Keys and passwords among a task's or a method's options, which reach the user's code and no file or log."""

import re
from collections.abc import Mapping

from vpo_jax.errors import UserError
from vpo_jax.types import Json, Record, Value

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|credentials?|auth|authorization|bearer|cookie|webhook|dsn)$", re.I
)
# These name a record's field or a model's token. They decide what a run learns, so they must stay on record.
_PLAIN_NAME = re.compile(
    r"(answer|question|prompt|input|output|label|target|gold|text|field|column|data|record|reward|score|sort|id"
    r"|stop|start|end|[eb]os|pad|sep|think)[_-]?(key|token)$",
    re.I,
)
_WITHIN_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # a URL's user and password
    r"|(?<=[?&])[\w-]*(key|token|secret|password|sig|signature)=[^&\s]+"
    r"|\b(sk-|hf_|ghp_|github_pat_|xox[bp]-|AIza|AKIA|Bearer )[\w.-]{16,}",
    re.I,
)


def is_secret(name: object) -> bool:
    return bool(_SECRET_NAME.search(str(name)) and not _PLAIN_NAME.search(str(name)))


def without_secrets(options: Record) -> Json:
    """The options with `HIDDEN` for the text of each that is named like a secret, and for a secret within others."""
    return {name: _hidden(value, is_secret(name)) for name, value in options.items()}


def restore(stored: Record | None, given: Record | None, flag: str = "task_options") -> Json:
    """A run's options with the given ones laid over them, which must supply what the run did not store."""
    options = {**(stored or {}), **(given or {})}
    for name in (name for name, value in options.items() if HIDDEN in repr(value)):
        raise UserError(f"The run does not store its option {name!r}, which is a secret. Pass --{flag}={name}=VALUE.")
    return options


def _hidden(value: Value, secret: bool) -> Value:
    if isinstance(value, Mapping):
        return {name: _hidden(x, secret or is_secret(name)) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(x, secret) for x in value] if isinstance(value, list) else (*_hidden([*value], secret),)
    if isinstance(value, str) and value.lower() not in ("", "none", "true", "false"):
        return HIDDEN if secret else _WITHIN_TEXT.sub(HIDDEN, value)
    return value
