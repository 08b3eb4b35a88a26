"""Data sets that `datasets` loads, from the hub or from a folder, written as owner/name[:config][:split]."""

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


def config_and_split(name: str, parts: list[str], known_splits: Collection[str] = ()) -> tuple[str, str]:
    """Each is "" if it is not named. The data set is asked which a lone word is, unless that is in `known_splits`."""
    if len(parts) == 1 and (parts[0].partition("[")[0] in known_splits or not _is_config(name, parts[0])):
        return "", parts[0]
    config, split, *_ = *parts, "", ""
    return config, split


def dataset_rows(name: str, parts: list[str], split: Split) -> Rows:
    """`split` is taken where `parts` names none."""
    if len(parts) > 2:
        raise UserError(f"{':'.join([name, *parts])}: write a data set as owner/name[:config][:split].")
    import datasets

    config, chosen = config_and_split(name, parts)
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
        what = "cannot be loaded as a data set" if os.path.isdir(name) else "no such file, and the hub did not give it"
        raise UserError(f"{name}: {what} ({error}). Check the name, or pass a local file.") from error
    for number, row in enumerate(dataset, 1):
        yield f"{name}, split {chosen}, row {number}", row


def _is_config(name: str, word: str) -> bool:
    import datasets

    try:
        return word in datasets.get_dataset_config_names(name)
    except Exception:  # Loading the data set will say what is wrong.
        return True
