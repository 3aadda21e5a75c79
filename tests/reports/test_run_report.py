"""A run's page."""

import re

import numpy as np
import pytest

from support import TINY
from support.tables import write
from truestep.reports.curves import MOST_POINTS, read_curves


@pytest.mark.parametrize(
    ("target", "figure"), [("<i>kind", "confusion_matrix"), ("$y_{", "predicted_against_actual")]
)
@pytest.mark.slow
def test_names_from_the_data_are_text(train, target, figure):
    labels = ["<script>alert(1)</script>", "$\\bad{$", "日本\x1b[2J"]
    write(
        "t.csv",
        [[labels[n % 3], n / 7, n % 5] for n in range(60)],
        ["<i>kind", "$y_{", "<img src=x>"],
    )
    run = train(
        "data=csv", "data.path=t.csv", f"data.target='{target}'", "trainer.epochs=2", report=True
    )
    page = (run.path / "report.html").read_text()
    assert not re.search("<script|<i>|<img src=x|https?://", page) and "&lt;img src=x&gt;" in page
    assert (
        (run.path / f"{figure}.png").exists()
        and "\x1b" not in run.output
        and "Warning" not in run.output
    )


def test_report_false_writes_no_figure_and_the_command_does(train, cli):
    run = train(*TINY)
    assert not list(run.path.glob("*.png")) and not (run.path / "report.html").exists()
    assert "test, best checkpoint" in cli("report", run.path) and (run.path / "loss.png").exists()
    assert "neither a run" in cli("report", run.path / "checkpoints", expect=2)


def test_a_long_run_is_drawn_from_few_points():
    steps, values = read_curves({"step": n, "lr": 2.0 * n} for n in range(1, 20_001))["lr"].points
    assert MOST_POINTS / 2 <= len(steps) <= MOST_POINTS and steps[-1] > 19_900
    np.testing.assert_allclose(values, 2 * steps)
