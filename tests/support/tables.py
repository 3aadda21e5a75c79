"""A small made-up table of birds, with text, missing values and decimals."""

import csv
import random
from pathlib import Path

HEADER = ["species", "île", "bill", "mass", "sex", "seen"]


def birds(count=90):
    draw, rows = random.Random(0), []
    for index in range(count):
        kind = index % 3
        rows.append(
            [
                ["Adélie", "Gentoo, northern", "Chinstrap"][kind],
                draw.choice(["Torgersen", "Côte d'Or"]),
                f"{38 + 6 * kind + draw.gauss(0, 1):.1f}",
                str(3500 + 700 * kind + draw.randrange(-500, 500)),
                draw.choice(["female", "male"]),
                f"2024-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}",
            ]
        )
    for index in range(4, count, 9):
        rows[index][2] = rows[index][4] = "NA"
    return rows


def write(path, rows, header=HEADER, encoding="utf-8", above="", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        file.write(above)
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return Path(path)


def write_clean(path):
    return write(path, birds())


def write_columns(file, **columns):
    """Write a table whose target is `y`, and return the overrides that read it."""
    with Path(file).open("w", newline="") as out:
        csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])
    return "data=csv", f"data.path={file}", "data.target=y"
