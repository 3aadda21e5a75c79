"""Ordinary files are read, and others are refused by their cause, before they are read."""

import gzip
import io
import re
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from truestep.config.schema import parse_config
from truestep.data import source
from truestep.errors import UsageError
from truestep.run.components import load_data

VALUES = np.random.default_rng(0).uniform(-9, 30, (60, 2)).round(2)
ROWS = [f"{a},{b},{number % 2}" for number, (a, b) in enumerate(VALUES)]
CLEAN = "\n".join(["a,b,y", *ROWS])


def load(content, name="table.csv", **keys):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(parse_config({"data": {"name": "csv", "path": name, "target": "y", **keys}}))


def inputs_of(data):
    return data.splits["train"].inputs


@pytest.mark.parametrize(
    "above",
    [
        "# A note on the data.\n" * 40,
        "# a, b and y, in that order\n\n# y,b,a\n" * 400,
        "% From a tool; version 3\r\n" * 90,
    ],
    ids=["many", "like rows", "percent"],
)
def test_comment_lines_above_the_header_are_skipped(above):
    assert inputs_of(load(above + CLEAN)).equal(inputs_of(load(CLEAN)))


def test_the_last_comment_line_may_be_the_header():
    commented = "# A note.\n" * 40 + "# a b y\n" + "\n".join(ROWS).replace(",", " ")
    assert inputs_of(load(commented)).equal(inputs_of(load(CLEAN)))


def test_a_trailing_minus_is_a_minus():
    cells = [[f"{abs(value)}{'-' * int(value < 0)}" for value in row] for row in VALUES]
    rows = [f"{a},{b},{number % 2}" for number, (a, b) in enumerate(cells)]
    assert inputs_of(load("\n".join(["a,b,y", *rows]))).equal(inputs_of(load(CLEAN)))


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", CLEAN)
    return file.getvalue()


OTHERS = {
    "ARFF": "% A note\n@RELATION rows\n@ATTRIBUTE a REAL\n@DATA\n" + "\n".join(ROWS),
    "JSON": "[" + '{"a": 1, "y": 0},\n' * 30 + "{}]",
    "LIBSVM": "+1 1:0.5 3:0.25\n" * 30,
    "zip archive": zipped(),
    "SQLite": b"SQLite format 3\0",
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_format_is_named_beside_those_that_are_read(name):
    with pytest.raises(UsageError, match=rf"{name}.*CSV.*Parquet.*xlsx"):
        load(OTHERS[name])


@pytest.mark.parametrize("asks_to_be_computed", [True, False])
def test_formulas_that_were_saved_as_zero_are_refused(asks_to_be_computed):
    """XlsxWriter writes them so. A spreadsheet's own zeros come without that request."""
    book = openpyxl.Workbook()
    book.calculation.fullCalcOnLoad = asks_to_be_computed
    for row in [["a", "b", "y"], *([a, f"=2*A{n + 2}", n % 2] for n, (a, _) in enumerate(VALUES))]:
        book.active.append(row)
    book.save(plain := io.BytesIO())
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>0</v>", old.read(name)))
    if asks_to_be_computed:
        with pytest.raises(UsageError, match=r"B2 .* not computed"):
            load(file.getvalue(), "table.xlsx")
    else:
        assert dict(load(file.getvalue(), "table.xlsx").column_notes)["b"] == "left out (constant)"


def in_two_parts(content):
    return gzip.compress(content[:6]) + gzip.compress(content[6:-6]) + gzip.compress(content[-6:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, in_two_parts])
def test_a_table_past_the_limit_is_refused_before_it_is_read(monkeypatch, pack):
    content = pack(b"a,b,y\n" + b"0,1,0\n1,0,1\n" * 5_000_000)
    monkeypatch.setattr(source, "memory_limit", lambda: 2**28)
    tracemalloc.start()
    with pytest.raises(UsageError, match=r"would take about 0\.4 GiB.*data=npz"):
        load(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * 2**20
