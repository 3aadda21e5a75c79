"""What all pages share: the style of pictures, saving them, and the templates."""

import base64
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib import font_manager, rcsetup
from matplotlib.figure import Figure

from truestep.storage import files

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some more.
COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00"),
    *("#56B4E9", "#7A5195", "#8C6D31", "#B5BD00", "#555555"),
)
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's label is a dollar
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": rcsetup.cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "font.size": 9.5,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 120,
}
FULL_WIDTH, HALF_WIDTH, HEIGHT = 10.8, 5.4, 3.5  # inches
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("truestep.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)

_numbers: dict[str, int] = {}  # of the words on this page that the pictures' font lacks
_in_this_figure: dict[str, None] = {}


@dataclass
class Picture:
    name: str
    caption: str
    data: str  # the PNG, in base64
    wide: bool


class Gallery:
    """Pictures for a page. Each is embedded, and lies in the folder too, if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.pictures: list[Picture] = []

    def add(self, name: str, figure: Figure, caption: str) -> None:
        figure.savefig(png := io.BytesIO(), format="png")
        if self._folder is not None:
            with files.atomic_write(self._folder / f"{name}.png", durable=False) as file:
                file.write(png.getvalue())
        data = base64.b64encode(png.getvalue()).decode()
        wide = figure.get_figwidth() > 1.3 * HALF_WIDTH
        if key := ", ".join(f"[{_numbers[word]}] {word}" for word in _in_this_figure):
            caption = f"{caption} Key: {key}."
        _in_this_figure.clear()
        self.pictures.append(Picture(name, caption, data, wide))
        figure.clear()


@contextmanager
def drawing(folder: Path | None) -> Iterator[Gallery]:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it announces its font cache
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # missing glyphs, overflow in a diverged run's axes
        _numbers.clear()
        _in_this_figure.clear()
        yield Gallery(folder)


def short(label: object, most: int = 18) -> str:
    """For a picture. What its font can't draw gets a number, which the caption explains."""
    pieces = []
    for can_be_drawn, characters in groupby(" ".join(str(label).split()), _can_be_drawn):
        word = "".join(characters)
        if not can_be_drawn:
            _in_this_figure[word] = None
            word = f"[{_numbers.setdefault(word, len(_numbers) + 1)}]"
        pieces.append(word)
    text = "".join(pieces)
    return text if len(text) <= most else text[: most - 1] + "…"


@cache
def _can_be_drawn(character: str) -> bool:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return font.get_char_index(ord(character)) != 0


def write_page(path: Path, template: str, **values: Any) -> None:
    files.write_text(path, TEMPLATES.get_template(template).render(values), durable=False)
