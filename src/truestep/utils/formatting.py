"""Numbers and tables as both the terminal and the pages show them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MOST_COLUMNS = 7


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_sizes(sizes: Mapping[str, int | None]) -> str:
    parts = [f"{size:,} {name}" if size else f"a stream for {name}" for name, size in sizes.items()]
    return ", ".join(parts)


def nearby(path: Path) -> Path:
    """The short form of a path under the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def number(value: Any) -> str:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "–"
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}"


def metrics_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """A header, then a row for each set of scores; with many metrics, for each of those."""
    best = summary.get("best") or {}
    further = dict.fromkeys(key.partition("/")[0] for key in best if key.startswith("val_"))
    sets = {
        "training, last": ("train/", summary.get("last") or {}),
        "validation, last": ("val/", summary.get("last") or {}),
        f"validation, best (step {best.get('step') or 0:,})": ("val/", best),
        **{f"{split}, at that step": (f"{split}/", best) for split in further},
        "test, best checkpoint": ("test/", summary.get("test") or {}),
    }
    scores = {
        label: {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
        for label, (prefix, values) in sets.items()
    }
    names = list(dict.fromkeys(name for values in scores.values() for name in values))
    rows = [
        [label, *(number(values[name]) if name in values else "" for name in names)]
        for label, values in scores.items()
        if values
    ]
    table = [["", *names], *rows]
    return table if len(names) <= MOST_COLUMNS else list(map(list, zip(*table, strict=True)))


def as_cell(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell)
    return f"'{cell}" if is_formula and not is_number else cell
