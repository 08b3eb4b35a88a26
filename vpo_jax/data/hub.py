"""Data sets that `datasets` loads, from the hub or from a folder, written as owner/name[:config][:split]."""

import contextlib
import os
import re
from collections.abc import Collection

from vpo_jax.data.rows import Rows
from vpo_jax.errors import UserError
from vpo_jax.types import Split

_SPLIT_NAMES = {"train": ("train",), "test": ("test", "validation", "dev")}


def split_source(source: str | os.PathLike[str]) -> list[str]:
    """The name, and then what follows each colon. A slice such as train[:100] keeps its own colon."""
    return re.split(r":(?![^\[]*\])", os.fspath(source))


def config_and_split(name: str, suffixes: list[str], known_splits: Collection[str] = ()) -> tuple[str, str]:
    """Each is "" if it is not named. The data set is asked which a lone word is, unless that is in `known_splits`."""
    if len(suffixes) == 1 and (suffixes[0].partition("[")[0] in known_splits or not _is_config(name, suffixes[0])):
        return "", suffixes[0]
    config, split, *_ = *suffixes, "", ""
    return config, split


def dataset_rows(name: str, suffixes: list[str], split: Split) -> Rows:
    """`split` is taken where `suffixes` names none."""
    if len(suffixes) > 2:
        raise UserError(f"{':'.join([name, *suffixes])}: write a data set as owner/name[:config][:split].")
    import datasets

    config, chosen = config_and_split(name, suffixes)
    try:
        if not chosen:
            splits = datasets.get_dataset_split_names(name, config or None)
            chosen = next((option for option in _SPLIT_NAMES[split] if option in splits), "")
            if not chosen:
                raise UserError(f"{name} has no {split} split. Write {name}:SPLIT, with one of: {', '.join(splits)}.")
        dataset = datasets.load_dataset(name, config or None, split=chosen)
    except UserError:
        raise
    except Exception as error:  # `datasets` and its HTTP client share no base class.
        if problem := access_problem(name, error):
            raise UserError(problem) from error
        what = "cannot be loaded as a data set" if os.path.isdir(name) else "no such file, and the hub did not give it"
        raise UserError(f"{name}: {what} ({error}). Check the name, or pass a local file.") from error
    for number, row in enumerate(dataset, 1):
        yield f"{name}, split {chosen}, row {number}", row


def _is_config(name: str, word: str) -> bool:
    import datasets

    try:
        configs = datasets.get_dataset_config_names(name)
    except Exception:  # Loading the data set will say what is wrong.
        return True
    if configs == ["default"]:  # Offline it always says so, and only opening a config shows that it is cached.
        with contextlib.suppress(ValueError):
            return bool(datasets.load_dataset_builder(name, word).config.name == word)
    return word in configs


def access_problem(name: str, error: BaseException | None) -> str | None:
    """What to tell the user, if the hub refused a request because of who made it."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    login = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError) and error.response.status_code == 401:
        return f"{name} is gated, and you are not logged in. Accept its licence on its page of the hub, and {login}."
    if isinstance(error, GatedRepoError):
        return f"{name} is gated, and your account has no access yet. Accept its licence on its page of the hub."
    if isinstance(error, RepositoryNotFoundError):
        return f"{name} is not here, and the hub does not show it. Check the name. If it is private, {login}."
    if error is not None and error.response.status_code in (401, 403) and "token" in str(error):
        return f"The hub refused your token for {name} ({error.server_message}). Give it access, or {login} anew."
    return None
