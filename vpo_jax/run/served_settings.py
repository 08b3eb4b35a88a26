"""Which settings go with `--endpoint`."""

from vpo_jax.client import ENDPOINT_KEY, check_url
from vpo_jax.errors import UserError
from vpo_jax.settings import is_given
from vpo_jax.types import Record

_NOT_SERVED = {
    ("run", "step"): "the server has the weights, which `vpo export` can write for it",
    ("mesh", "dtype", "cache_tokens"): "the server decides how its model runs",
    ("max_prompt_tokens", "max_context_tokens"): "only the server can count a prompt's tokens",
}


def check_served(url: str, settings: Record) -> None:
    check_url(url, "--endpoint", ENDPOINT_KEY)
    for names, reason in _NOT_SERVED.items():
        for name in (x for x in names if is_given(settings[x])):
            raise UserError(f"--{name} does not go with --endpoint: {reason}. Leave it out.")
    if settings["free_form"] is False:
        raise UserError("A server cannot be made to write the answers' tags. Leave out --nofree_form.")
