"""What all pages share: the style of figures, saving them, and the templates."""

import base64
import io
import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import matplotlib
from matplotlib import font_manager, rcsetup
from matplotlib.figure import Figure

from truestep.storage import files
from truestep.storage.run_folder import FIGURES
from truestep.utils.console import number
from truestep.utils.keys import show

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
FULL_WIDTH, HALF_WIDTH = 10.8, 5.4  # inches
SMALL, TALL, WIDE = (HALF_WIDTH, 3.5), (HALF_WIDTH, 4.6), (FULL_WIDTH, 4.2)
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("truestep.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters.update(number=number, show=show)

_numbers: dict[str, int] = {}  # of the words on this page that the figures' font lacks
_in_this_figure: dict[str, None] = {}


class Gallery:
    """The figures of a page. Each is embedded, and also saved in the folder if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._figures: list[dict[str, Any]] = []
        self._counts = Counter[str]()

    def add(self, name: str, figure: Figure, caption: str) -> None:
        """Add a figure. Further ones of the same name get a number."""
        self._counts[name] += 1
        name += f"_{self._counts[name]}" if self._counts[name] > 1 else ""
        png = io.BytesIO()
        figure.savefig(png, format="png")
        if self._folder is not None:
            assert FIGURES.fullmatch(f"{name}.png") or name in ("lr_find", "coord_check")
            with files.atomic_write(self._folder / f"{name}.png", durable=False) as file:
                file.write(png.getvalue())
        data = base64.b64encode(png.getvalue()).decode()
        wide = figure.get_figwidth() > 1.3 * HALF_WIDTH
        caption = f"{caption} {key_to_labels()}".rstrip()
        self._figures.append({"name": name, "caption": caption, "png": data, "wide": wide})
        figure.clear()

    def write_page(self, path: Path, template: str, **values: Any) -> None:
        def href(file: Path) -> str | None:
            return f"./{quote(os.path.relpath(file, path.parent))}" if file.exists() else None

        page = TEMPLATES.get_template(template).render(values, figures=self._figures, href=href)
        files.write_text(path, page, durable=False)


@contextmanager
def drawing(folder: Path | None) -> Iterator[Gallery]:
    """Set truestep's style for the figures that are made inside, and yield a gallery for them."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it announces its font cache
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # missing glyphs, overflow in a diverged run's axes
        _numbers.clear()
        _in_this_figure.clear()
        yield Gallery(folder)


def key_to_labels() -> str:
    """Explain the numbers that `short` has put in the labels since the last call."""
    key = ", ".join(f"[{_numbers[word]}] {word}" for word in _in_this_figure)
    _in_this_figure.clear()
    return f"Key: {key}." if key else ""


def short(label: object, most: int = 18) -> str:
    """Shorten a figure's label. What the font lacks gets a number, which the caption explains."""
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
