"""Whether the records named for testing are those that training reads."""

import os
from pathlib import Path

from vpo_jax.data.hub import config_and_split, split_source


def is_training_data(test: object, training: object) -> bool:
    """Each is what `--data` takes: a file, a data set with or without a split, the records themselves, or None."""
    if test is None or training is None:  # A task keeps its own splits apart.
        return False
    if not isinstance(test, str | os.PathLike) or not isinstance(training, str | os.PathLike):
        return test is training or (isinstance(test, list) and test == training)
    files = [Path(source).expanduser() for source in (test, training)]
    if any(file.is_file() for file in files):
        return all(file.is_file() for file in files) and files[0].samefile(files[1])
    (name, suffixes), (training_name, training_suffixes) = _locate(test), _locate(training)
    if name != training_name:
        return False
    config, split, rows = _selection(name, suffixes, "test")
    training_config, training_split, training_rows = _selection(name, training_suffixes, "train")
    overlap = rows == training_rows or not (rows and training_rows)  # Two different slices are the user's own split.
    return (config, split) == (training_config, training_split) and overlap


def _locate(source: str | os.PathLike[str]) -> tuple[str, list[str]]:
    name, *suffixes = split_source(source)
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name, suffixes


def _selection(name: str, suffixes: list[str], default: str) -> tuple[str, str, str]:
    """The config, the split and the slice in owner/name[:config][:split]."""
    config, split = config_and_split(name, suffixes, known_splits=("train", "test", "validation"))
    split, _, rows = (split or default).partition("[")
    return config or "default", split, rows
