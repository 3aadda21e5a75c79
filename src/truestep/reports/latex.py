"""A table as LaTeX that needs no package, and fits the page of an `article`."""

import math
import re
from collections.abc import Iterator

from truestep.reports.tables import Table

LAST_LATIN = 0x17F
ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
ESCAPES |= {character: f"\\{character}" for character in "&%$#_{}"} | {"–": "--"}
# In points, at \footnotesize. Widths are estimated, with room for bold type.
LINE, GAP, CHARACTER, NARROWEST = 345, 8, 4.9, 60
MOST_LINES = 45
PIECE = 6  # characters, after which a long word may be broken


def escape(text: str) -> str:
    # An empty group keeps -- and `` from becoming one sign.
    special = r"[\\~^<>|&%$#_{}±–]|-(?=-)|[`'!?,](?=[`',])"
    escaped = re.sub(special, lambda found: ESCAPES.get(found[0], found[0] + "{}"), text)
    return f"${escaped[0]}${escaped[1:]}" if re.match(r"-\d", escaped) else escaped


def as_latex(table: Table, notes: list[str]) -> str:
    """Return one `tabular`, or several if it is too wide or too long. The notes are comments."""
    cells = [[" ".join(cell.split()) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    limits = _limits(widths, table.labels)
    widths = list(map(min, widths, limits))
    heights = [max(map(_lines, row, limits)) for row in cells]
    texts = [
        [
            _cell(cell, limits[column], (place - 1, column) in table.bold)
            for column, cell in enumerate(row)
        ]
        for place, row in enumerate(cells)
    ]
    labels, others = list(range(table.labels)), range(table.labels, len(widths))
    room = LINE - sum(widths[: table.labels]) - GAP * table.labels
    blocks = [
        _tabular([[texts[row][one] for one in labels + columns] for row in [0, *rows]], len(labels))
        for columns in _pack({column: widths[column] + GAP for column in others}, room)
        for rows in _pack(dict(enumerate(heights[1:], start=1)), MOST_LINES - heights[0])
    ]
    if any(ord(character) > LAST_LATIN for character in "".join(blocks)):
        notes = [*notes, "A name is beyond pdfLaTeX. Use LuaLaTeX or XeLaTeX, with a font for it."]
    comments = [f"% {escape(' '.join(note.split()))}" for note in notes]
    opening = rf"\begingroup\footnotesize\setlength{{\tabcolsep}}{{{GAP / 2:g}pt}}"
    return "\n".join([*comments, opening, "\n\\par\\medskip\n".join(blocks), r"\endgroup"])


def _width(text: str) -> float:
    is_wide = (one.isupper() or one in "mw%@=±<>+&#" or not one.isascii() for one in text)
    is_narrow = (one in " .,:;'()[]iljt" for one in text)
    return CHARACTER * (len(text) + 0.8 * sum(is_wide) - 0.4 * sum(is_narrow))


def _limits(widths: list[float], labels: int) -> list[float]:
    """Return the width at which each column wraps. The labels give way to the numbers first."""
    widest = LINE - GAP - labels * (NARROWEST + GAP)
    numbers = [min(width, widest) + GAP for width in widths[labels:]]
    room = LINE - labels * GAP - sum(numbers)
    if room < sum(min(width, NARROWEST) for width in widths[:labels]):  # it is split anyway
        room = min(LINE / 2, LINE - labels * GAP - max(numbers))
    limit = math.inf
    for count, width in enumerate(sorted(widths[:labels])):
        if width > (share := room / (labels - count)):
            limit = share
            break
        room -= width
    return [limit] * labels + [widest] * len(numbers)


def _lines(text: str, limit: float) -> int:
    return 1 if _width(text) <= limit else math.ceil(_width(text) / (limit - PIECE * CHARACTER))


def _cell(text: str, limit: float, is_bold: bool) -> str:
    content = re.sub(r"(?<=\d)\*$", r"\\rlap{*}", escape(text))  # so that digits stay aligned
    if is_wrapped := _width(text) > limit:
        words = (re.findall(f".{{1,{PIECE}}}", word) for word in text.split())
        # With this penalty, a space is preferred.
        content = " ".join(r"\penalty500{}".join(map(escape, pieces)) for pieces in words)
    content = rf"\textbf{{{content}}}" if is_bold else content
    return (
        rf"\parbox[t]{{{limit:.0f}pt}}{{\raggedright {content}\strut}}" if is_wrapped else content
    )


def _pack(sizes: dict[int, float], room: float) -> Iterator[list[int]]:
    """Divide rows or columns, in their order, into groups that fit."""
    group: list[int] = []
    for place, size in sizes.items():
        if group and sum(sizes[one] for one in group) + size > room + 1e-6:
            yield group
            group = []
        group.append(place)
    yield group


def _tabular(rows: list[list[str]], labels: int) -> str:
    # In braces, since a row that begins with [ or * would belong to the line break before it.
    head, *body = (" & ".join([f"{{{row[0]}}}", *row[1:]]) + r" \\" for row in rows)
    opening = rf"\noindent\begin{{tabular}}{{{'l' * labels}{'r' * (len(rows[0]) - labels)}}}"
    return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])
