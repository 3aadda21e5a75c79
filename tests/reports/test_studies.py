"""Conditions, each key's effect, the fitted rate, and the table and figure for a paper."""

import csv
import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from support.studies import FALLING, write_run
from truestep.analysis.effects import fit_best_rate

RATES, BEST_RATES = [0.001, 0.003, 0.01, 0.03], {16: 0.008, 64: 0.004}


@pytest.fixture
def losses():
    """Write a study whose best rate depends on the width, and where clipping helps."""
    draw, losses = np.random.default_rng(0), {}
    for width, best in BEST_RATES.items():
        for rate in RATES:
            for limit in (1.0, None):
                for seed in range(3):
                    loss = 1 + 8 / width + 0.1 * math.log(rate / best) ** 2 + 0.02 * (limit is None)
                    losses[width, rate, limit, seed] = loss = loss + draw.normal(0, 0.01)
                    keys = {"model__width": width, "optimizer__lr": rate, "seed": seed}
                    write_run(loss, trainer__clip_norm=limit, record={"parameters": width}, **keys)
    return losses


def test_each_condition_gets_its_own_ranking_and_best_rate(cli, losses):
    result = json.loads(cli("compare", "runs", "--by=model.width", "--format=json"))
    assert [group["by"] for group in result["groups"]] == [{"model.width": 16}, {"model.width": 64}]
    assert result["winner"] is None and len(result["settings"]) == 16
    for group, best in zip(result["groups"], BEST_RATES.values(), strict=True):
        assert group["best_rate"]["value"] == pytest.approx(best, rel=0.1)
        assert group["settings"][0]["name"] in group["contenders"] and len(group["settings"]) == 8
    assert "Each at its best setting" in " ".join(result["notes"])
    assert "Did you mean model.width" in cli("compare", "runs", "--by=model.widht", expect=2)
    assert "averaged over" in cli("compare", "runs", "--by=seed", expect=2)


def test_a_keys_effect_comes_from_matched_pairs(cli, losses):
    leads = [losses[w, r, None, s] - one for (w, r, limit, s), one in losses.items() if limit]
    write_run(1.0, model__width=16, optimizer__lr=0.1, trainer__clip_norm=1.0)
    write_run(1.0, model__width=16, optimizer__lr=0.1, trainer__clip_norm=None, status="diverged")
    effects = json.loads(cli("compare", "runs", "--format=json"))["effects"]
    (effect,) = (one for one in effects if one["better"] == {"trainer.clip_norm": 1.0})
    won = sum(lead > 0 for lead in leads) + 1
    assert (effect["won"], effect["pairs"], effect["broken"]) == (won, 25, 1)
    assert effect["median"] == pytest.approx(np.median(leads))
    signs = stats.quantile_test(leads).confidence_interval()
    assert 0 < effect["low"] <= signs.low and signs.high <= effect["high"] < 0.04
    assert re.search(rf"clip_norm=1.0 +clip_norm=null +{won} of 25", cli("compare", "runs"))


def test_the_fitted_rates_interval_covers_the_truth_as_often_as_it_says():
    draw, rates, covered = np.random.default_rng(0), RATES[:3], 0
    for _ in range(400):
        means = [0.1 * math.log(rate / 0.004) ** 2 for rate in rates]
        three = [SimpleNamespace(outcomes=dict(enumerate(draw.normal(m, 0.01, 3)))) for m in means]
        fit = fit_best_rate(rates, three)
        covered += (fit.low or 0) <= 0.004 <= (fit.high or 1)
    assert 0.92 < covered / 400 < 0.98


def test_filters_and_a_pivot_with_short_names(cli, losses):
    words = ["clip_norm=null", "optimizer.lr=0.001,1e-2", "--pivot", "width"]
    header, _, *rows = cli("compare", "runs", *words, "--format=markdown").splitlines()[:5]
    assert header == "| lr | width=16 | width=64 |" and rows[2] == "| parameters | 16 | 64 |"
    for row, rate in zip(rows, (0.001, 0.01), strict=False):
        means = [np.mean([losses[w, rate, None, seed] for seed in range(3)]) for w in BEST_RATES]
        assert re.findall(r"([\d.]+) ±", row) == [f"{mean:.3f}" for mean in means]
    assert "None of 48 runs matches" in cli("compare", "runs", "seed=7", expect=2)
    assert "don't differ in that key" in cli("compare", "runs", "--pivot=depth", expect=2)


@pytest.mark.slow
def test_one_command_gives_the_table_and_the_figures_with_their_numbers(cli, losses):
    outs = [f"--out=paper/{name}" for name in ("a.pdf", "a.svg", "a.png", "t.tex", "p.html")]
    cli("compare", "runs", "--by=width", "--pivot=width", *outs)
    pdf = Path("paper/a.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf and b"Type3" not in pdf
    assert "<svg" in Path("paper/a.svg").read_text()
    rows = list(csv.DictReader(Path("paper/a.csv").read_text().splitlines()))
    tuned = [
        min(np.mean([losses[width, rate, limit, s] for s in range(3)]) for limit in (1.0, None))
        for width in BEST_RATES
        for rate in RATES
    ]
    assert [float(row["mean"]) for row in rows[:8]] == pytest.approx(tuned)
    assert [row["line"] for row in rows[8:]] == ["width=16", "width=64"]

    Path("data.csv").write_text("x,y\n")
    assert "would replace" in cli("compare", "runs", "--out=u.tex", "--out=data.pdf", expect=2)
    assert Path("data.csv").read_text() == "x,y\n" and not Path("u.tex").exists()


@pytest.mark.slow
def test_curves_are_drawn_against_examples(cli):
    for batch in (8, 32):
        write_run(FALLING, trainer__batch_size=batch)
    cli("compare", "runs", "--x=examples", "--out=curves.png")
    rows = list(csv.DictReader(Path("curves.csv").read_text().splitlines()))
    assert {row["line"]: row["examples"] for row in rows} == {
        "batch_size=8": "800",
        "batch_size=32": "3200",
    }
    assert "doesn't count tokens" in cli("compare", "runs", "--x=tokens", "--out=a.png", expect=2)


def test_models_of_different_sizes_each_get_a_best_rate_without_being_asked(cli, losses):
    output = cli("compare", "runs")
    assert "At width=16, the best rate tried is 0.01. The fitted best rate is 0.008" in output
    assert "At width=64, the best rate tried is 0.003. The fitted best rate is 0.004" in output
