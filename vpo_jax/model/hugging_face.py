"""Hugging Face folders: finding one, reading its weights straight into their shards, and writing one."""

import atexit
import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from vpo_jax import hosts
from vpo_jax.data.hub import access_problem
from vpo_jax.errors import UserError
from vpo_jax.files import read_json, write_bytes
from vpo_jax.model import peft
from vpo_jax.model.adapters import quantized_params
from vpo_jax.model.decoder import ModelSpec, Params, abstract_params, is_stacked, undivided_axes
from vpo_jax.model.families import text_config
from vpo_jax.model.policy import Policy
from vpo_jax.model.quantized import is_projection
from vpo_jax.model.sharding import on
from vpo_jax.model.tensors import Piece, pieces, plain_name
from vpo_jax.types import Tree

SMALL_TASKS_MARKER = "vpo_jax.json"  # in the folder of a model that is to get short prompts and small problems
_INDEX = "model.safetensors.index.json"
_OF_THE_MODEL = "config.json", "generation_config.json", SMALL_TASKS_MARKER
_DESCRIPTION = (
    *(*_OF_THE_MODEL, "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model"),
    *("vocab.json", "merges.txt", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_FILE_BYTES = 2**32


def find_model(name: str, *, weights: bool) -> Path:
    """The folder of a local or hub model. Weights are downloaded only when asked for, so that checks come first."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    remedy = "Name a Hugging Face folder, a run folder, a hub model such as Qwen/Qwen3-1.7B, or tiny."
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and Path(name).parent.is_dir()):
        raise UserError(f"The model folder {name} does not exist. {remedy}")

    import huggingface_hub

    patterns = [*_DESCRIPTION, peft.CONFIG, *([_INDEX, "model*.safetensors", peft.WEIGHTS] if weights else [])]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            access_problem(f"The model {name!r}", error)
            or f"The model {name!r} is no folder here, and the hub did not give it ({cause}). {remedy}"
        ) from error


def read_weights(folder: Path, spec: ModelSpec, dtype: str, *, check_tie: bool = True) -> Policy:
    """Loads the weights as `dtype`. Each process reads only its devices' slices, and quantizes layer by layer."""
    if axes := undivided_axes(spec):
        sizes = ", ".join(f"{axis}={spec.architecture.axes[axis][0]}" for axis in axes)
        logging.getLogger(__name__).warning("The mesh does not divide %s, so those axes are replicated.", sizes)
    shapes, params = abstract_params(dataclasses.replace(spec, quantize=None)), Params()
    with _open_tensors(folder) as tensors:
        stored = {name: pieces(spec.architecture, shapes, name, tensors) for name in shapes}
        for tensor, shape, *_ in (piece for own in stored.values() for piece in own.values()):
            if tensor not in tensors:
                raise UserError(f"{folder} lacks the tensor {tensor}. Download or export the model again.")
            if (found := tuple(tensors[tensor].get_shape())) != shape:
                raise UserError(f"{folder}: {tensor} has shape {found}, but config.json implies {shape}.")
        if check_tie and spec.architecture.tied and "lm_head.weight" in tensors:
            _check_tie(folder, tensors)
    for name, like in shapes.items():
        with _open_tensors(folder) as tensors:  # What has been read stays in memory until its file is closed.
            if spec.quantize and is_projection(name):
                one = like.update(shape=like.shape[1:], sharding=on(spec.mesh, *like.sharding.spec[1:]))
                layers = ({key[1:]: x for key, x in stored[name].items() if key[0] == i} for i in range(like.shape[0]))
                params |= quantized_params(spec, name, (_read(tensors, own, one, "float32") for own in layers))
            else:
                params[name] = _read(tensors, stored[name], like, dtype)
    return Policy(spec, params)


def _read(tensors: Tree, own: dict[tuple[int, ...], Piece], like: jax.ShapeDtypeStruct, dtype: str) -> jax.Array:
    def read(index: Tree) -> np.ndarray:
        spans = [range(size)[span] for size, span in zip(like.shape, index, strict=True)]
        leading, shard = len(next(iter(own))), np.empty(list(map(len, spans)), dtype)
        for entry, key in zip(np.ndindex(shard.shape[:leading]), itertools.product(*spans[:leading]), strict=True):
            shard[entry] = _read_piece(tensors, own[key], spans[leading], index[leading + 1 :])
        return shard

    return jax.make_array_from_callback(like.shape, like.sharding, read)


def _read_piece(tensors: Tree, piece: Piece, rows: range, rest: tuple[slice, ...]) -> Tree:
    index = slice(piece.first_row + rows.start, piece.first_row + rows.stop), *rest
    if piece.expert is None:
        return tensors[piece.tensor][index]
    return tensors[piece.tensor][slice(piece.expert, piece.expert + 1), *index][0]


def _check_tie(folder: Path, tensors: Tree) -> None:
    if not np.array_equal(tensors["lm_head.weight"][:8], tensors["model.embed_tokens.weight"][:8]):
        raise UserError(
            f"{folder} has an lm_head of its own, but its config ties the head to the embedding. To use that head, "
            "set tie_word_embeddings to false in config.json."
        )


def copy_description(source: Path, target: Path) -> None:
    """Copies all of a model but its weights: config, tokenizer and chat template."""
    for path in _description(source):
        write_bytes(target / path.relative_to(source), path.read_bytes())


def adapted_description(base: Path, adapter: Path) -> Path:
    """A folder with the base's config, and with the adapter's tokenizer if it has one. It lasts as the process does."""
    if not (adapter / "tokenizer_config.json").exists():
        return base
    folder = Path(tempfile.mkdtemp(prefix="vpo_jax-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for path in (base / name for name in _OF_THE_MODEL if (base / name).exists()):
        shutil.copyfile(path, folder / path.name)
    copy_description(adapter, folder)
    return folder


def remove_description(folder: Path) -> None:
    for path in _description(folder):
        path.unlink()


def _description(folder: Path) -> list[Path]:
    return [path for pattern in _DESCRIPTION for path in folder.glob(pattern)]


def write_weights(policy: Policy, folder: Path) -> None:
    """Adds the weights to a folder that holds the description. Every process of the mesh calls this; one writes.

    The description of a model with a vision tower becomes that of its text model.
    """
    writes = hosts.is_first_host() or policy.params["norm.weight"].is_fully_addressable
    files, shapes = _share_out(policy), abstract_params(policy.spec)
    index: dict[str, str] = {}
    stored = {name: pieces(policy.spec.architecture, shapes, name) for name in shapes}
    for number, weights in enumerate(files, 1):
        file = "model.safetensors" if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for name, layer in weights:
            values = hosts.to_host(policy.params[name][layer])
            for key, piece in stored[name].items():
                if key[:1] == layer:
                    rows = values[key[1:]]
                    tensor = tensors.setdefault(piece.tensor, np.empty(piece.shape, values.dtype))
                    tensor[piece.first_row : piece.first_row + len(rows)] = rows
        index |= dict.fromkeys(tensors, file)
        if writes:
            try:
                safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
            except safetensors.SafetensorError as error:
                raise OSError(str(error).rpartition("error: ")[2]) from error
            shutil.copymode(folder / "config.json", folder / file)  # safetensors ignores the umask.
    if writes:
        if len(files) > 1:
            size = sum(weight.nbytes for weight in policy.params.values())
            (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": index}, indent=2))
        config = dict(text_config(read_json(folder / "config.json")))
        config.pop("torch_dtype", None)
        config["dtype"] = str(policy.params["norm.weight"].dtype)
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _share_out(policy: Policy) -> list[list[tuple[str, tuple[int, ...]]]]:
    """For each file, its weights, with the index of a layer if they are stacked. No layer spans two files."""
    stacks, params = policy.spec.architecture.stacks, policy.params
    units: list[list[tuple[str, tuple[int, ...]]]] = [[(name, ())] for name in params if not is_stacked(name)]
    for stack in stacks.values():
        names = [name for name in params if name.startswith(f"{stack.name}.")]
        units += [[(name, (i,)) for name in names] for i in range(len(stack.layers))]
    files, used = units[:0], _FILE_BYTES
    for unit in units:
        size = sum(params[name].nbytes // (len(params[name]) if layer else 1) for name, layer in unit)
        if used + size > _FILE_BYTES:
            files, used = [*files, []], 0
        files[-1] += unit
        used += size
    return files


@contextlib.contextmanager
def _open_tensors(folder: Path) -> Iterator[Tree]:
    files = set(read_json(folder / _INDEX)["weight_map"].values()) if (folder / _INDEX).exists() else None
    with contextlib.ExitStack() as stack:
        tensors: Tree = {}
        for path in (folder / file for file in sorted(files or ["model.safetensors"])):
            try:
                opened = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"Cannot read {path} ({error}). The model needs whole safetensors files.") from error
            tensors |= {plain_name(name): opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        yield tensors
