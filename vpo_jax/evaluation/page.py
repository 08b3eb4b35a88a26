"""A self-contained HTML page from plain blocks. Every string in them is shown as text, never as markup."""

import base64
import dataclasses
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import jinja2

from vpo_jax.errors import UserError
from vpo_jax.evaluation.transcript import ALERT
from vpo_jax.files import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text. The first cell of a row is its label."""

    kind: ClassVar[str] = "table"
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Picture:
    """A figure, stored in the page."""

    kind: ClassVar[str] = "picture"
    figure: "Figure"
    caption: str


@dataclasses.dataclass(frozen=True)
class Notice:
    """Something that the page lacks, and the command that makes it, if one does."""

    kind: ClassVar[str] = "notice"
    text: str
    command: str = ""


@dataclasses.dataclass(frozen=True)
class Excerpt:
    """Labelled passages, shown verbatim under a title that folds them away. `ALERT` highlights one."""

    kind: ClassVar[str] = "excerpt"
    title: str
    passages: Sequence[tuple[str, str]]
    unfolded: bool = False


Block = str | Table | Picture | Notice | Excerpt  # A string is a paragraph.


def check_page(path: str | os.PathLike[str]) -> None:
    """Refuses a path at which a page would replace someone else's file. Every release's pages begin alike."""
    start = Path(__file__).with_name("page.html").read_bytes().partition(b"{{")[0]
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(len(start)) in (start, b""):
                return
    if os.path.exists(path):
        raise UserError(f"{path} is no page that vpo_jax wrote. Move it, or choose another --out.")


def write_page(path: str | os.PathLike[str], title: str, sections: Sequence[tuple[str, Sequence[Block]]]) -> None:
    """Writes (heading, blocks) sections. One without blocks is left out; one without a heading shows none."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vpo_jax.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["data_url"] = _data_url
    html = environment.get_template("page.html").render(title=title, sections=sections, alert=ALERT)
    check_page(path)
    try:
        write_bytes(Path(path).resolve(), html.encode(errors="replace"))
    except OSError as error:
        raise UserError(str(error)) from None


def _data_url(figure: "Figure") -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
