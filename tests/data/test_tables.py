import csv
import gzip
import logging
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from support.tables import HEADER, birds, write, write_clean
from truestep.config.schema import parse_config
from truestep.data import encodings, source
from truestep.errors import UsageError
from truestep.run.components import load_data

FILE = Path("table.csv")


def load(path=FILE, target="species", task="auto", **settings):
    data = {"name": "csv", "path": str(path), "target": target, **settings}
    return load_data(parse_config({"data": data, "task": task}))


def everything(data):
    batches = [examples.fetch(torch.arange(len(examples)), 0) for examples in data.splits.values()]
    return [(batch.inputs.tolist(), batch.targets.tolist()) for batch in batches], data.spec.labels


def changed(change, column=None):
    return [
        [change(cell) if column in (None, HEADER[i]) else cell for i, cell in enumerate(row)]
        for row in birds()
    ]


def with_cell(row, column, value):
    rows = birds()
    rows[row - 2][HEADER.index(column)] = value  # the header is row 1
    return write(FILE, rows)


def with_column(name, values):
    return write(
        FILE, [[*row, value] for row, value in zip(birds(), values, strict=False)], [*HEADER, name]
    )


def parquet():
    options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    pyarrow.parquet.write_table(
        pyarrow.csv.read_csv(write_clean("first.csv"), convert_options=options), FILE
    )


def european(mark):
    rows = changed(lambda cell: cell.replace(".", ","))
    return [[*row[:3], f"{row[3][0]}{mark}{row[3][1:]}", *row[4:]] for row in rows]


SAVINGS = {
    "semicolon": lambda: write(FILE, birds(), delimiter=";"),
    "tab": lambda: write(FILE, birds(), delimiter="\t"),
    "decimal comma": lambda: write(FILE, european(""), delimiter=";"),
    "decimal comma, quoted": lambda: write(FILE, european("")),
    "thousands with points": lambda: write(FILE, european("."), delimiter=";"),
    "thousands with spaces": lambda: write(FILE, european("\u00a0"), delimiter=";"),
    "thousands with commas": lambda: write(FILE, changed(lambda cell: f"{int(cell):,}", "mass")),
    "currency": lambda: write(FILE, changed(lambda cell: f"${cell}", "mass")),
    **{
        e: lambda e=e: write(FILE, birds(), encoding=e)
        for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf": lambda: write(FILE, birds(), lineterminator="\r\n"),
    "cr": lambda: write(FILE, birds(), lineterminator="\r", above="Birds\r\r"),
    "gzip": lambda: FILE.write_bytes(gzip.compress(write_clean("first.csv").read_bytes())),
    "title rows": lambda: write(FILE, birds(), above="Birds, 2024\nBy species\n\n"),
    "padded title rows": lambda: write(FILE, birds(), above="Birds,,,,,\nspecies,,,,,\n,,,,,\n"),
    "sep hint": lambda: write(FILE, birds(), above="sep=;\n", delimiter=";"),
    "empty rows": lambda: write(
        FILE, [[], *birds()[:9], [""] * 6, ["  "], *birds()[9:], [""] * 6, []]
    ),
    "spaces": lambda: write(
        FILE, changed(lambda cell: f" {cell} "), [f" {name} " for name in HEADER]
    ),
    "spaces before quotes": lambda: FILE.write_text(
        write(FILE, birds(), quoting=csv.QUOTE_ALL).read_text().replace('","', '", "')
    ),
    "a DOS end of file": lambda: FILE.write_bytes(write_clean(FILE).read_bytes() + b"\x1a"),
    "quoted": lambda: write(FILE, birds(), quoting=csv.QUOTE_ALL),
    "upper-case header": lambda: write(FILE, birds(), [name.upper() for name in HEADER]),
    "trailing delimiter": lambda: write(FILE, [[*row, ""] for row in birds()], [*HEADER, ""]),
    "row numbers": lambda: write(FILE, [[i, *row] for i, row in enumerate(birds())], ["", *HEADER]),
    "day first": lambda: write(FILE, changed(lambda cell: ".".join(cell.split("-")[::-1]), "seen")),
    "parquet": parquet,
    "month names": lambda: write(
        FILE, changed(lambda cell: f"{date.fromisoformat(cell):%B %d, %Y}", "seen")
    ),
    "a category in capitals": lambda: with_cell(2, "sex", birds()[0][4].upper() + "."),
    "curly quotes": lambda: write(
        FILE, [[cell.replace("'", "’") for cell in row] for row in birds()[:30]] + birds()[30:]
    ),
    **{
        f"missing as {word!r}": lambda word=word: write(
            FILE, changed(lambda cell: word if cell == "NA" else cell)
        )
        for word in ("", "n/a", "NULL", "None", "?", "-", "#N/A", "nan")
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    file = write_clean(tmp_path_factory.mktemp("clean") / "clean.csv")
    return {target: everything(load(file, target)) for target in ("species", "mass")}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_it_was_saved_reads_like_the_clean_one(saving, clean, caplog):
    SAVINGS[saving]()
    for target, expected in clean.items():
        assert everything(load(target=target)) == expected
    assert not caplog.messages


def test_encoding_is_fitted_on_training_rows_alone():
    data, rows = load(write_clean(FILE)), birds()
    bill = np.array([float(row[2].replace("NA", "nan")) for row in rows])
    known = bill[data.rows["train"]]
    expected = np.nan_to_num((bill - np.nanmean(known)) / np.nanstd(known))[data.rows["val"]]
    batch = data.splits["val"].fetch(torch.arange(len(expected)), 0)
    columns = dict(zip(data.feature_names, batch.inputs.T.tolist(), strict=True))
    assert columns["bill"] == pytest.approx(expected, abs=1e-6)
    assert columns["bill is missing"] == np.isnan(bill[data.rows["val"]]).tolist()
    assert columns["sex=male"] == [rows[row][4] == "male" for row in data.rows["val"]]
    assert [data.spec.labels[n] for n in batch.targets] == [
        rows[row][0] for row in data.rows["val"]
    ]


def test_the_task_follows_from_the_target():
    with_column("grade", [1, 2, 5] * 30)
    assert load(target="grade").spec.labels == ["1", "2", "5"]
    assert (
        load(target="grade", task="regression").spec.task
        == load(target="mass").spec.task
        == "regression"
    )


def test_a_regression_reports_in_the_targets_units(train, cli):
    run = train(
        "data=csv", f"data.path={write_clean(FILE)}", "data.target=mass", "trainer.epochs=10"
    )
    cli("predict", run.path, FILE, "--out", "out.csv")
    errors = np.loadtxt("out.csv", skiprows=1) - [int(row[3]) for row in birds()]
    rmse = np.sqrt(np.mean(errors[np.load(run.path / "split.npz")["test"]] ** 2))
    assert run.summary["test"]["test/rmse"] == pytest.approx(rmse, rel=1e-5) and 100 < rmse < 600


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda: with_cell(12, "bill", "forty"), "row 12, column 'bill' holds 'forty'"),
        (lambda: with_cell(12, "bill", "4,1"), "row 12, column 'bill' holds '4,1'"),
        (lambda: with_cell(30, "mass", "inf"), "row 30, column 'mass' is infinite"),
        (lambda: with_cell(30, "bill", "1e999"), "row 30, column 'bill' is infinite"),
        (lambda: with_cell(7, "species", "CHINSTRAP"), "row 7, column 'species': the labels"),
        (
            lambda: write(FILE, [*birds()[:4], ["a", "b"], *birds()], above="Title\n\n"),
            "row 8 has 2 cells",
        ),
        (
            lambda: write(FILE, [["a", "1,234"], ["b", "2,345"]] * 9, ["species", "n"]),
            "row 2, column 'n': in '1,234'",
        ),
        (lambda: write(FILE, birds(), ["specie", *HEADER[1:]]), "Did you mean specie?"),
        (lambda: write(FILE, birds(), [*HEADER[:5], "sex"]), "both named 'sex'"),
        (lambda: write(FILE, []), "no rows"),
        (
            lambda: write(FILE, [*birds(), ["Total", "", "3900", "380000", "", ""]]),
            "row 92, column 'species' says 'Total'",
        ),
        (lambda: FILE.write_bytes(write_clean(FILE).read_bytes() + b"a\0"), "line 92 holds a NUL"),
        (lambda: write(FILE, birds()[:3]), "too few to split"),
        (lambda: write(FILE, birds()[::3]), "is constant"),
        (lambda: FILE.write_bytes(b""), "is empty"),
        (lambda: FILE.write_bytes(b"species,x"), "no rows"),
        (lambda: FILE.write_bytes(bytes(range(256))), "is not text"),
        (
            lambda: write(FILE, [["a\nb", *birds()[0][1:]], [], ["  "], [*birds()[0], "more"]]),
            "row 6 has 7 cells",
        ),
        (lambda: FILE.write_bytes(b"PK\x03\x04rest"), "Save the table as CSV"),
        (lambda: FILE.write_bytes(b"PAR1rest"), "damaged Parquet"),
        (
            lambda: FILE.write_bytes(gzip.compress(write_clean(FILE).read_bytes())[:200]),
            "is damaged",
        ),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(prepare, words):
    prepare()
    with pytest.raises(UsageError) as refusal:
        load()
    assert words in str(refusal.value)


@pytest.mark.slow
def test_what_lies_beyond_the_first_rows_is_noticed_too():
    rows = [["ab"[i % 2], f"{i / 7:.3f}", "plain"] for i in range(30_000)]
    rows[-1][2] = "café"
    write(FILE, rows, ["species", "x", "word"], encoding="cp1252")
    assert "word=café" in load(val_fraction=0.0).feature_names
    rows[29_000][1] = "oops"
    write(FILE, rows, ["species", "x", "word"], above="Title\n")
    with pytest.raises(UsageError, match="row 29003, column 'x' holds 'oops'"):
        load()
    assert "x is missing" in load(missing=["oops"], val_fraction=0.0).feature_names


@pytest.mark.slow
def test_spaces_before_quotes_and_a_huge_cell_may_come_late():
    start = "species, word\n" + "a, plain\nb, simple\n" * 20_000
    FILE.write_text(start + 'a, "one, ""two"", three"\n')
    assert 'word=one, "two", three' in load(val_fraction=0.0).feature_names
    FILE.write_text(start + f"a,{'x' * 3_000_000}\n")
    assert len(load(val_fraction=0.0).splits["train"]) == 40_001


def test_columns_that_spaces_align():
    FILE.write_text("species  x\n" + "a        1.5\nbb      12.5\n" * 5)
    data = load(delimiter=" ", val_fraction=0.0)
    assert data.spec.labels == ["a", "bb"] and data.spec.encoding["features"][0]["mean"] == 7


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["Größe", "año", "très", "Tromsø", "m²", "€", "BMI"])
def test_one_word_among_numbers_is_enough_to_tell_the_encoding(name, encoding):
    rows = [[f"{row * 0.37:.2f}", "ab"[row % 2]] for row in range(300)]
    assert load(write(FILE, rows, [name, "species"], encoding)).feature_names == [name]


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("utf-8", gzip.compress), pytest.param("cp1252", bytes, marks=pytest.mark.slow)],
)
def test_the_first_accent_may_come_after_megabytes(encoding, pack):
    text = "species,word\n" + "a,plain\nb,simple\n" * 200_000 + "a,café\n"
    FILE.write_bytes(pack(text.encode(encoding)))
    data = load(val_fraction=0.0)
    assert "word=café" in data.feature_names
    assert data.notes == [f"table.csv is read as {encoding} (data.encoding sets this)"]


def test_beyond_the_bytes_that_are_examined_a_file_is_utf_8_or_refused(monkeypatch):
    monkeypatch.setattr(encodings, "MAX_BYTES", 1000)
    text = "species,word\n" + "a,plain\nb,simple\n" * 200 + "a,café\n"
    FILE.write_bytes(text.encode())
    assert "word=café" in load(val_fraction=0.0).feature_names
    FILE.write_bytes(text.encode("cp1252"))
    with pytest.raises(UsageError, match=r"line 402: the byte 0xe9 is not utf-8.*data\.encoding"):
        load()
    assert "word=café" in load(val_fraction=0.0, encoding="cp1252").feature_names


@pytest.mark.parametrize(
    ("rows", "saved_as", "asked"), [(300, "utf-8-sig", None), (10_000, "utf-8", "UTF8")]
)
def test_a_byte_that_cant_be_decoded_is_named(rows, saved_as, asked):
    content = write(FILE, birds(rows), encoding=saved_as).read_bytes()
    FILE.write_bytes(content + b"Ad\xe9lie,a,1,1,male,\n")
    with pytest.raises(UsageError, match=f"line {rows + 2}: the byte 0xe9 .*data.encoding"):
        load(encoding=asked)
    with pytest.raises(UsageError, match="line 1: the byte 0xee is not utf-8"):
        load(write(FILE, [["a", 1], ["b", 2]] * 9, ["species", "île"], "cp1252"), encoding="UTF8")


@pytest.mark.slow
def test_the_user_names_the_encoding_and_new_files_may_be_unicode(train, cli, refused):
    rows = [["кот", "лес"], ["пёс", "дом"]] * 20
    for encoding in ("cp1251", "utf-8"):
        write(f"{encoding}.csv", rows, ["вид", "место"], encoding)
    common = ("data=csv", "data.path=cp1251.csv", "data.target='вид'", "optimizer.lr=0.03")
    run = train(*common, "data.encoding=windows-1251", "trainer.max_steps=20")
    assert "cp1251.csv is read as cp1251" in run.output
    for file in ("cp1251.csv", "utf-8.csv"):
        cli("predict", run.path, file, "--out", "out.csv")
        predictions = list(csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines()))
        assert [row[0] for row in predictions[1:]] == [row[0] for row in rows]
    for unknown in ("klingon", "hex"):
        assert f"data.encoding={unknown} is not" in refused(*common, f"data.encoding={unknown}")


def test_each_file_has_its_own_encoding():
    data = load(write_clean("clean.csv"), val_path=str(write(FILE, birds(), encoding="cp1252")))
    assert data.spec.encoding["file_encodings"] == {"data.path": "utf-8", "data.val_path": "cp1252"}
    parquet()
    assert load().notes == []


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (range(100, 190), "left out (identifier"),
        ([f"B-{n}" for n in range(90)], "left out (identifier"),
        ([f"seen near rock number {n}" for n in range(90)], "left out (free text"),
        ([7] * 90, "left out (constant)"),
        ([""] * 90, "left out (empty)"),
        (["01/02/2024", "03/04/2024"] * 45, "day and month can't be told apart"),
        (["3 Jan 2024", "4 Feb 2024"] * 45, "date (year-month-day)"),
        (["2024-01-02T10:00:00Z", "2024-01-02 22:30"] * 45, "date (year-month-day)"),
        (["TRUE", "FALSE"] * 45, "2 categories"),
    ],
)
def test_each_column_says_how_it_was_read(values, note):
    assert note in dict(load(with_column("extra", values)).column_notes)["extra"]


def test_times_on_a_clock_of_twelve_hours():
    times = ["1970-01-01 12:00 AM", "1970-01-01 12:00 PM", "1970-01-01 6:00 pm"]
    data = load(with_column("extra", times * 30), val_fraction=0.0)
    assert data.spec.encoding["features"][-1]["mean"] == pytest.approx((0 + 0.5 + 0.75) / 3)


def test_the_user_can_overrule_each_guess():
    with_column("extra", range(90))
    data = load(keep=["extra"], drop=["SEX", "seen"], categorical=["bill"])
    assert {"extra", "bill=38.0"} <= set(
        data.feature_names
    ) and "sex=male" not in data.feature_names


def test_rows_without_a_target_are_counted_and_dropped(caplog):
    data = load(with_cell(10, "species", ""))
    assert "rows without a target are dropped: 1 (the first is row 10)" in caplog.text
    assert sorted(np.concatenate(list(data.rows.values()))) == [n for n in range(90) if n != 8]


def test_a_validation_file_with_news(caplog):
    clean = write_clean("clean.csv")
    with caplog.at_level(logging.WARNING):
        data = load(clean, val_path=str(with_cell(2, "île", "Biscoe")))
    assert data.splits["val"].fetch(torch.tensor([0]), 0).inputs[0, :2].tolist() == [0, 0]
    assert "Biscoe" in caplog.text and list(map(len, data.splits.values())) == [90, 90]
    with pytest.raises(UsageError, match="row 5, column 'species' has the label 'Emperor'"):
        load(clean, val_path=str(with_cell(5, "species", "Emperor")))


def test_groups_stay_in_one_split():
    nests = np.arange(90) // 5
    data = load(with_column("nest", nests), group="nest")
    homes = [set(nests[rows]) for rows in data.rows.values()]
    assert sum(map(len, homes)) == 18 and all(homes) and "nest" not in data.feature_names


def test_a_table_past_the_limit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(source.os, "sysconf", lambda name: 64)
    with pytest.raises(UsageError, match="half of this machine's memory"):
        load(write_clean(FILE))
