"""Loading a model's tokenizer, and checking that text survives it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from vpo_jax.errors import UserError
from vpo_jax.files import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TRIAL = "Is the sum 12.5, or not?\n\n    x = f(a_b)\té 中 ✓"
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(x): x for x in _PRINTABLE} | {chr(i): x for i, x in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)}


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    """The class that the folder names, unless that garbles text which tokenizer.json, taken as it is, does not.

    DeepSeek's distilled Llamas name a SentencePiece class, though their file holds a byte-level tokenizer.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    remedy = "Add the model's tokenizer files to it."
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise UserError(f"{folder} has no tokenizer. {remedy}")
    try:
        tokenizer: PreTrainedTokenizerFast = _unlimited(AutoTokenizer.from_pretrained(folder))
        rebuilt = type(tokenizer) is not PreTrainedTokenizerFast and (folder / "tokenizer.json").exists()
        if rebuilt and _round_trip(tokenizer, _TRIAL) != _TRIAL:
            tokenizer = _unlimited(PreTrainedTokenizerFast.from_pretrained(folder))
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer in {folder} ({error}). {remedy}") from error
    if not has_whole_words(tokenizer):
        _check(tokenizer, folder)
    # Models with a vision tower may keep their template here, where transformers looks only for a processor's.
    if not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        if not isinstance(template := read_json(path).get("chat_template"), str | dict):
            raise UserError(f'{path} holds no template. Write it as {{"chat_template": "..."}}, or remove the file.')
        tokenizer.chat_template = template
    return tokenizer


def has_whole_words(tokenizer: "PreTrainedTokenizerFast") -> bool:
    """Such a vocabulary keeps no spacing, and cannot spell a word that it lacks."""
    return isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.WordLevel)


def lacking_characters(tokenizer: "PreTrainedTokenizerFast", text: str = _TRIAL) -> set[str]:
    """The characters of a text that the vocabulary cannot spell. A vocabulary of whole words is not asked."""
    if has_whole_words(tokenizer):
        return set()
    return {x for x in set(text) - {" "} if set(_encode(tokenizer, x)) <= {tokenizer.unk_token_id}}


def token_bytes(tokenizer: "PreTrainedTokenizerFast", token: int) -> bytes:
    """The token is decoded after another, since some decoders drop the space before a text's first word."""
    backend, before = tokenizer.backend_tokenizer, _encode(tokenizer, "a")
    start, whole = (backend.decode(ids, skip_special_tokens=False) for ids in (before, [*before, token]))
    if "\ufffd" in whole:
        spelt = backend.id_to_token(token)
        if single := re.fullmatch("<0x(..)>", spelt):
            return bytes.fromhex(single[1])
        if set(spelt) <= _BYTES.keys():
            return bytes(_BYTES[x] for x in spelt)
    return str(whole).removeprefix(start).encode()


def _check(tokenizer: "PreTrainedTokenizerFast", folder: Path) -> None:
    """A small vocabulary may lack some characters, but those that it has must come back as they were."""
    lacking = lacking_characters(tokenizer)
    text = "".join(x for x in _TRIAL if x not in lacking)
    if (back := _round_trip(tokenizer, text)) != text.lstrip(" "):
        raise UserError(
            f"The tokenizer in {folder} garbles text: {text!r} is encoded and decoded as {back!r}. "
            "Put the model's original tokenizer.json and tokenizer_config.json there, or upgrade transformers."
        )


def _unlimited(tokenizer: "PreTrainedTokenizerFast") -> "PreTrainedTokenizerFast":
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: "PreTrainedTokenizerFast", text: str) -> list[int]:
    try:
        return list(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
    except Exception:  # A plain one, for a character that it lacks if it has no token for the unknown either.
        return []


def _round_trip(tokenizer: "PreTrainedTokenizerFast", text: str) -> str:
    """Some tokenizers put a space before the first word."""
    return str(tokenizer.backend_tokenizer.decode(_encode(tokenizer, text))).lstrip(" ")
