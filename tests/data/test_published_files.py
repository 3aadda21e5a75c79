"""Tables as people publish them give the clean file's result, or a message with the cause."""

import csv
import datetime
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch

from truestep.config.schema import parse_config
from truestep.data.tables.features import encode_table
from truestep.errors import UsageError
from truestep.run.components import load_data
from truestep.storage.migrate import reading_rules

RANDOM = np.random.default_rng(0)
HEADER = ["length", "width", "kind", "mass"]
ROWS = [
    [
        round(float(a), 2),
        round(float(b), 2),
        ["alder", "red birch", "cedar"][n % 3],
        round(float(c), 2),
    ]
    for n, (a, b, c) in enumerate(RANDOM.normal(5, 1, size=(60, 3)))
]
DAYS = [datetime.date(2021, 3, 1) + datetime.timedelta(int(n)) for n in RANDOM.permutation(60)]
QUICK = ("data=csv", "model.width=4", "trainer.max_steps=1", "trainer.checks=false")


def write(rows, name="table.csv", **options):
    with Path(name).open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return name


def load(path, target="kind", stored=None, **keys):
    config = parse_config({"data": {"name": "csv", "path": path, "target": target, **keys}})
    return load_data(config, stored)


def encoded(path, spec):
    """Return the inputs that `predict` makes of a new file."""
    examples, _ = encode_table(Path(path), lambda _: "utf-8", spec, labelled=False)
    return examples.fetch(torch.arange(len(examples)), 0).inputs


def assert_as_clean(data, rows=(HEADER, *ROWS), target="kind"):
    clean = load(write(rows, "clean.csv"), target)
    for split, examples in clean.splits.items():
        ours, theirs = (
            one.fetch(torch.arange(len(one)), 0) for one in (data.splits[split], examples)
        )
        assert ours.inputs.equal(theirs.inputs) and ours.targets.equal(theirs.targets)


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [[*row[:2], n % 3, row[3]] for n, row in enumerate(ROWS)],
        [[r[2], "ab"[n % 2]] for n, r in enumerate(ROWS)],
    ],
    ids=["mixed", "numbers", "words"],
)
def test_a_first_row_that_is_an_example_is_named(rows):
    for target in (str(rows[0][1]), "nothing"):
        with pytest.raises(UsageError, match=r"seems to have no header.*data\.header=false"):
            load(write(rows), target)


@pytest.mark.parametrize(
    "header", [[2019, 2020, 2021, 2022], [0, 1, 2, 3], [400.5, 401, 401.5, 402]]
)
def test_a_header_of_numbers_still_reads(header):
    rows = [[*row[:2], n % 3, row[3]] for n, row in enumerate(ROWS)]
    assert_as_clean(load(write([header, *rows]), str(header[2])), [HEADER, *rows])


def test_without_a_header_columns_are_numbered_also_for_predict(train, cli):
    assert_as_clean(load(write(ROWS), 3, header=False))
    run = train(*QUICK, "data.path=table.csv", "data.header=false", "data.target=3")
    unlabelled = [[*row[:2], row[3]] for row in ROWS]
    outputs = []
    for rows in (ROWS, unlabelled, [[1, 2, 4], *unlabelled]):
        cli("predict", run.path, write(rows, "new.csv"), "--out=out.csv")
        outputs.append(Path("out.csv").read_text())
    assert len(set(outputs)) == 1 and len(outputs[0].splitlines()) == 61
    narrow = write([row[:2] for row in ROWS], "new.csv")
    assert "has 2 columns" in cli("predict", run.path, narrow, "--out=out.csv", expect=2)


@pytest.mark.parametrize("title", [["Leaves"], ["Leaves", "", "", ""]])
def test_without_a_header_a_title_is_no_example(title):
    with pytest.raises(UsageError, match=r"(?i)Leaves.*remove"):
        load(write([title, *ROWS]), 1, header=False)


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize("name", ["leaf {}", "{}"])
def test_rs_row_names(delimiter, name):
    rows = [HEADER, *([name.format(n + 1), *row] for n, row in enumerate(ROWS))]
    assert_as_clean(load(write(rows, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)))


def test_spaces_that_line_columns_up_and_a_delimiter_that_ends_each_row():
    quoted = [
        [f'"{cell}"' if " " in str(cell) else cell for cell in row] for row in [HEADER, *ROWS]
    ]
    Path("lined.txt").write_text(
        "".join("{:>9} {:>9} {:<14}{:<9}\r\n".format(*row) for row in quoted)
    )
    assert_as_clean(load("lined.txt"))
    assert_as_clean(load(write([HEADER, *([*row, ""] for row in ROWS)])))


@pytest.mark.parametrize(("code", "column"), [(-200, 3), (-999, 0), (9999, 1), (-1, 0), (None, 0)])
def test_a_code_for_missing_values_gets_a_warning_with_its_fix(code, column):
    rows = [list(row) for row in ROWS]
    for row in rows[::9] if code else ():
        row[column] = code
    cautions = load(write([HEADER, *rows]), "mass").cautions
    assert [f"data.missing=[{code}]" in one.fix for one in cautions] == [True] * bool(code)
    assert not code or not load("table.csv", "mass", missing=[code]).cautions


@pytest.mark.parametrize("spelling", ["%H.%M.%S", "%H:%M", "%I:%M %p", "%H:%M:%S"])
def test_a_time_of_day_is_an_input(spelling):
    hours = np.arange(60) % 48 / 2
    times = [datetime.time(int(hour), int(hour % 1 * 60)).strftime(spelling) for hour in hours]
    data = load(
        write([["Time", *HEADER], *([t, *row] for t, row in zip(times, ROWS, strict=True))])
    )
    circle = np.stack([np.sin(hours / 12 * np.pi), np.cos(hours / 12 * np.pi)], 1)
    np.testing.assert_allclose(data.splits["train"].inputs[:, :2], circle, atol=1e-6)


def test_but_a_date_with_a_short_year_is_none():
    rows = [[f"{n % 23 + 1:02}.03.21", *row] for n, row in enumerate(ROWS)]
    assert "left out" in dict(load(write([["day", *HEADER], *rows])).column_notes)["day"]


def test_a_footer_without_a_target_costs_no_column():
    rows = [["day", *HEADER], *([day, *row] for day, row in zip(DAYS, ROWS, strict=True))]
    footers = [["Total", 300.5, 299.5, "", 301], ["Source: us", "see", "above", "", ""]]
    assert_as_clean(load(write([*rows, *footers])), rows)


@pytest.mark.parametrize(("missing", "categories"), [("NA", 3), ("", 3), ("None", 2)])
def test_none_is_a_category_beside_other_missing_values(missing, categories):
    cells = ["brick", "None", "stone", missing] * 15
    write([["wall", *HEADER], *([cell, *row] for cell, row in zip(cells, ROWS, strict=True))])
    spec = load("table.csv").spec
    assert len(spec.encoding["features"][0]["categories"]) == categories
    new = write([["wall", *HEADER], ["None", *ROWS[0]], ["NA", *ROWS[0]]], "new.csv")
    assert len(encoded(new, spec).unique(dim=0)) == categories - 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_began_before_these_fixes_keeps_its_reading(version):
    cells = [[["brick", "None", "NA"][n % 3], f"{n % 4}:30"] for n in range(60)]
    write([["wall", "at", *HEADER], *([*own, *row] for own, row in zip(cells, ROWS, strict=True))])
    stored = load("table.csv").spec
    stored.rules = reading_rules(version)
    wall, at, *_ = load("table.csv", stored=stored).spec.encoding["features"]
    assert wall["categories"] == ["brick"] and at["type"] == "category"


@pytest.mark.parametrize("stored", [{}, {"sheet": None, "optional": (), "reading_version": 3}])
def test_conventions_load_as_earlier_releases_stored_them(stored):
    spec = load(write([HEADER, *ROWS])).spec
    expected = encoded("table.csv", spec)
    spec.encoding["conventions"] = {"missing": [], "decimal": None, **stored}
    assert encoded("table.csv", spec).equal(expected)


@pytest.mark.slow
def test_predictions_stay_text_in_a_spreadsheet_and_numbers_stay_numbers(train, cli):
    for labels, written in ((["=1+1", "@SUM(A1)"], ["'=1+1", "'@SUM(A1)"]), (["-1", "-2"],) * 2):
        write([["x", "label"], *([n % 2 + n / 99, labels[n % 2]] for n in range(60))])
        run = train(
            *QUICK,
            "data.path=table.csv",
            "data.target=label",
            "trainer.max_steps=60",
            "optimizer.lr=0.1",
            "trainer.eval_every=60",
        )
        cli("predict", run.path, "table.csv", "--out=out.csv")
        assert [
            line.split(",")[0] for line in Path("out.csv").read_text().splitlines()[1:3]
        ] == written


def workbook(name="book.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def test_a_workbook_gives_what_its_csv_does(train, cli):
    extras = [
        [day, datetime.time(n % 24), n % 2 == 0, None if n % 9 else 1.234]
        for n, day in enumerate(DAYS)
    ]
    rows = [
        [*HEADER, "day", "at", "wet", "depth"],
        *([*a, *b] for a, b in zip(ROWS, extras, strict=True)),
    ]
    book = workbook(empty=[], Notes=[["About"], ["this"]], Leaves=[["Leaves, 2021"], [], *rows])
    assert_as_clean(load(book, sheet="Leaves"), rows)
    with pytest.raises(UsageError, match=r"sheet Notes, of empty, Notes, Leaves \(data\.sheet"):
        load(book)
    with pytest.raises(UsageError, match="Did you mean Leaves"):
        load(book, sheet="leafes")
    run = train(*QUICK, f"data.path={book}", "data.sheet=Leaves", "data.target=kind")
    for source in (book, "clean.csv", workbook("other.xlsx", Sheet1=rows)):
        cli("predict", run.path, source, f"--out={source}.npy")
        assert np.array_equal(np.load(f"{source}.npy"), np.load(f"{book}.npy"))


def test_what_is_wrong_in_a_workbook_is_named_by_its_row():
    rows = [["Title"], [], HEADER, *ROWS]
    with pytest.raises(UsageError, match=r"book\.xlsx, row 64, column 'width' holds 'oops'"):
        load(workbook(only=[*rows, [1, "oops", "alder", 2]]))
    with pytest.raises(UsageError, match="cell D64 of only holds a formula without its value"):
        load(workbook(only=[*rows, [1, 2, "alder", "=A64*B64"]]))
    Path("cut.xlsx").write_bytes(Path("book.xlsx").read_bytes()[:900])
    with pytest.raises(UsageError, match="damaged"):
        load("cut.xlsx")
    with pytest.raises(UsageError, match=r"data\.sheet is for an \.xlsx"):
        load(write(rows), sheet="only")


def test_a_workbooks_numbers_keep_their_values_beside_text():
    rows = [HEADER, *([1.125 + n / 4, *row[1:]] for n, row in enumerate(ROWS))]
    assert_as_clean(load(workbook(only=rows)), rows)
    with pytest.raises(UsageError, match="row 62, column 'length' holds '2,5'"):
        load(workbook(only=[*rows, ["2,5", 1, "alder", 2]]))


def test_no_other_sheet_stands_in_for_the_named_one():
    rows = [HEADER, *ROWS]
    test_path = workbook("test.xlsx", raw=rows, Clean=rows[:20])
    with pytest.raises(UsageError, match=r"test\.xlsx has no sheet 'clean'"):
        load(workbook(clean=rows), sheet="clean", test_path=test_path)


def test_a_formula_counts_by_its_saved_value_which_may_be_an_empty_text():
    def saved(*cells):
        workbook(only=[HEADER, *ROWS, *([1, 2, "alder", "=1+1"] for _ in cells)])
        with zipfile.ZipFile("book.xlsx") as book, zipfile.ZipFile("saved.xlsx", "w") as out:
            for name in book.namelist():
                text = book.read(name).decode()
                for cell in cells:
                    text = re.sub(r"><f>1\+1</f><v ?(/>|></v>)", cell, text, count=1)
                out.writestr(name, text)
        return "saved.xlsx"

    two, empty, none = "><f>2</f><v>2</v>", ' t="str"><f>""</f><v/>', "><f>2</f>"
    rows = [HEADER, *ROWS, [1, 2, "alder", 2], [1, 2, "alder", None]]
    assert_as_clean(load(saved(two, empty)), rows)
    with pytest.raises(UsageError, match="cell D63 of only holds a formula without its value"):
        load(saved(two, none))


@pytest.mark.parametrize(
    ("cell", "code", "mark"),
    [("1.0E+30", "1.0E+30", "."), ("1e30", 1e30, "."), ("-99,9", "-99,9", ",")],
)
def test_a_code_for_missing_values_is_read_as_the_cells_are(cell, code, mark):
    rows = [[str(value).replace(".", mark) for value in row] for row in ROWS]
    rows[3][0] = cell
    data = load(write([HEADER, *rows], delimiter=";"), missing=[code])
    assert_as_clean(data, [HEADER, *ROWS[:3], ["", *ROWS[3][1:]], *ROWS[4:]])


def test_a_code_among_numbered_classes_is_named():
    data = load(
        write([HEADER, *([*row[:2], [0, 1, -999][n % 3], 1] for n, row in enumerate(ROWS))])
    )
    assert "data.missing=[-999]" in data.cautions[0].fix


@pytest.mark.parametrize(
    ("above", "line", "mark"),
    [
        ("", "{} {} {} {}", ","),
        ("length width kind mass\n", "{} {} {} {}", ","),
        ("", "{}   {}  {}\t{}", "."),
        ("# length width kind mass\n", "{} {} {} {}", "."),
    ],
)
def test_spaces_beside_decimal_commas_tabs_and_numpys_header(above, line, mark):
    rows = [[*row[:2], n % 3, row[3]] for n, row in enumerate(ROWS)]
    text = "\n".join(line.format(*row) for row in rows).replace(".", mark)
    Path("table.txt").write_text(above + text)
    data = load("table.txt") if above else load("table.txt", 3, header=False)
    assert_as_clean(data, [HEADER, *rows])


@pytest.mark.parametrize("odd", ["25:10", "noon"])
def test_the_cell_that_spoils_a_column_of_times_is_named(odd):
    times = [odd, *(f"{n % 24}:{n:02}" for n in range(59))]
    data = load(write([[*HEADER, "at"], *([*r, at] for r, at in zip(ROWS, times, strict=True))]))
    assert f"{odd!r} is not a time of day" in dict(data.column_notes)["at"]
