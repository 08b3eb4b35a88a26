"""A question's paragraphs and which of them support its answer, in each layout that is published."""

from vpo_jax.data.fields import field, has_field, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.types import Record


def read_paragraphs(record: Record) -> tuple[list[str], list[int]]:
    """Each paragraph's text, after its title, and the positions of the supporting ones."""
    if has_field(record, "context") and not has_field(record, "paragraphs"):  # HotpotQA and 2WikiMultihopQA
        name, context = "supporting_facts", _pairs(record, "context", "sentences", "content")
        titles = [field(context, f"context.{i}.0", str, "") for i in range(len(context["context"]))]
        texts = [" ".join(field(context, f"context.{i}.1", list[str], [])) for i in range(len(titles))]
        facts = _pairs(record, name, "sent_id")
        named = [field(facts, f"{name}.{i}.0", str) for i in range(len(facts[name]))]
        supporting = [_position(f"{name}.{i}", title, titles, texts) for i, title in enumerate(named)]
    else:
        name, own = "supporting", {"paragraphs": field(record, "paragraphs", list)}
        titles, texts, supporting = [], [], []
        for i, given in enumerate(own["paragraphs"]):
            place, plain = f"paragraphs.{i}", not isinstance(given, dict)
            key = "" if plain else ".paragraph_text" if has_field(given, "paragraph_text") else ".text"
            titles.append("" if plain else field(own, f"{place}.title", str, ""))
            texts.append(field(own, place + key, str))
            supporting += [i] * (not plain and field(own, f"{place}.is_supporting", bool, False))
        for i, given in enumerate(field(record, name, list, [])):
            supporting.append(_position(f"{name}.{i}", given, titles, texts))
    if not supporting:
        raise FieldError(name, "names no paragraph. List those that the answer needs, by position from 0 or by title.")
    return [f"{title}\n{text}".strip() for title, text in zip(titles, texts, strict=True)], supporting


def _pairs(record: Record, name: str, *columns: str) -> Record:
    """A list of [title, value] under `name`. Hub data sets hold the titles and the values as two columns."""
    given = raw_field(record, name)
    if not (isinstance(given, dict) or str(given).lstrip().startswith("{")):  # A CSV cell holds JSON as text.
        return {name: field(record, name, list)}
    column = next((x for x in columns if has_field(field(record, name, dict), x)), columns[0])
    titles, values = (field(record, f"{name}.{x}", list) for x in ("title", column))
    if len(titles) != len(values):
        raise FieldError(name, f"has {len(titles)} titles and {len(values)} of {column}. Give as many of each.")
    return {name: [list(pair) for pair in zip(titles, values, strict=True)]}


def _position(place: str, given: object, titles: list[str], texts: list[str]) -> int:
    if isinstance(given, int | float) and not isinstance(given, bool) and given in range(len(texts)):
        return int(given)
    found = [i for i, names in enumerate(zip(titles, texts, strict=True)) if given and given in names]
    if len({texts[i] for i in found}) != 1:
        raise FieldError(
            place,
            f"is {given!r:.60}, which names {'several' if found else 'none'} of the {len(texts)} paragraphs. Give one "
            "paragraph's position from 0, its title or its text, or remove the record.",
        )
    return found[0]
