"""Scores that don't reward noise, ruined runs, and what sets runs apart."""

import json
import runpy

import numpy as np
import pytest

from support import ROOT, TINY
from support.studies import FALLING, STEPS, write_run

OVERFITTING = 1 + ((STEPS - 30) / 30) ** 2  # it ends far above its start
SPIKED = np.where(STEPS > 85, 2.5, FALLING)


@pytest.fixture
def compared(cli):
    return lambda *more: json.loads(cli("compare", "runs", "--format=json", *more))


def noisy(curve, size, seed):
    return curve + size * np.random.default_rng(seed).normal(size=len(curve))


def test_a_single_runs_score_is_near_its_level_and_its_best_evaluation_is_not(compared):
    for number in range(60):
        write_run(noisy(FALLING, 0.1, number), model__number=number)
    write_run(FALLING - np.equal(STEPS, 60), model__number=-1)
    means = {one["name"]: one["mean"] for one in compared()["settings"]}
    assert means.pop("model.number=-1") == pytest.approx(FALLING[-1], abs=1e-4)
    assert np.mean(list(means.values())) == pytest.approx(1, abs=0.02)
    assert all(one["mean"] < 0.88 for one in compared("--score=best")["settings"])


@pytest.mark.parametrize("seeds", [2, 5])
def test_a_lucky_evaluation_does_not_lead(compared, seeds):
    for seed in range(seeds):
        write_run(noisy(FALLING, 0.1, seed), seed=seed, model__kind="noisy")
        write_run(FALLING - np.equal(STEPS, 60 + seed), seed=seed, model__kind="one dip")
        write_run(noisy(FALLING - 0.1, 0.001, seed), seed=seed, model__kind="better")
    best, *others = compared()["settings"]
    assert best["name"] == "model.kind=better" and best["mean"] == pytest.approx(0.9, abs=0.002)
    assert [one["mean"] for one in others] == pytest.approx([1, 1], abs=0.07)
    assert compared("--score=best")["settings"][-1]["name"] == "model.kind=better"


@pytest.mark.parametrize("seeds", [1, 3])
def test_an_overfitter_gets_its_best_region_and_a_falling_curve_its_end(compared, cli, seeds):
    for seed in range(seeds):
        write_run(noisy(OVERFITTING, 0.01, seed), training=FALLING, seed=seed, model__kind="a")
        write_run(3 - STEPS / 100, seed=seed, model__kind="b")
    overfitter, falling = compared()["settings"]
    assert overfitter["mean"] == pytest.approx(1, abs=0.02) and not overfitter["ruined"]
    assert overfitter["last"] == pytest.approx(OVERFITTING[-1], abs=0.02)
    assert falling["mean"] == falling["last"] == 2
    assert compared("--score=last")["settings"][1]["mean"] == overfitter["last"]
    assert f"{overfitter['last']:.3f}"[:4] in cli("compare", "runs")
    assert f"(last {overfitter['last']:.3f}"[:10] in cli("compare", "runs", "--pivot=kind")


@pytest.mark.parametrize(
    "ruined",
    [
        {"curve": SPIKED, "training": SPIKED},
        {"curve": SPIKED},
        {"curve": np.append(FALLING, np.nan)},
        {"curve": (partly := np.minimum(SPIKED, FALLING + 0.5)), "training": partly},
    ],
)
def test_a_ruined_run_is_marked_and_its_setting_cannot_win(compared, cli, ruined):
    write_run(**ruined, model__kind="a")
    for seed in range(3):
        write_run(FALLING + seed / 100, seed=seed + 1, model__kind="a")
        write_run(FALLING + 0.5 + seed / 99, seed=seed, model__kind="b")
    for result in (compared(), compared("--score=best")):
        assert [one["ruined"] for one in result["settings"]] == [0, 1]
        assert result["contenders"] == ["model.kind=b"]
    assert "4, 1 ruined" in cli("compare", "runs")


def test_runs_of_one_setting_and_seed_that_disagree_are_both_named(compared):
    first = write_run(FALLING, trainer__threads=1)
    second = write_run(FALLING + 1e-7 * (STEPS >= 40), trainer__threads=2)
    (note,) = (note for note in compared()["notes"] if "part by step 40." in note)
    assert f"{first} and {second}" in note and "trainer.threads (1 and 2)" in note


def test_a_runs_history_sets_it_apart(train, resume, cli):
    common = (*TINY, "scheduler=constant")
    slow = train(*common, "optimizer.lr=1e-5", "trainer.max_steps=9")
    changed = train(*common, "optimizer.lr=1e-2", "trainer.max_steps=8")
    resume(changed, "optimizer.lr=1e-5", "trainer.max_steps=9", "trainer.log_every=3")
    result = json.loads(cli("compare", slow.path, changed.path, "--format=json"))
    histories = {one["values"]["history"]: one["mean"] for one in result["settings"]}
    assert histories["unchanged"] == slow.summary["last"]["val/loss"]
    assert len(histories) == 2 and "optimizer.lr 0.01 until step 8" in "".join(histories)


def test_unequal_budgets_stand_beside_the_scores_and_in_the_verdict(compared, cli):
    for seed in range(3):
        for batch, size in ((8, 100), (32, 300)):
            more = {"trainer__batch_size": batch, "record": {"parameters": size}}
            write_run(FALLING + 1 / batch + seed / (900 + batch), seed=seed, **more)
    assert "the leader 3,200 examples, the others 800" in compared()["notes"][0]
    assert "the leader has 300 parameters, the others 100" in compared()["notes"][0]
    for more in ([], ["--pivot=batch_size"]):
        table = cli("compare", "runs", "--format=latex", *more).partition("tabular")[2]
        assert all(word in table for word in ("examples", "3,200", "800", "parameters", "300"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "low", "high"),
    [(1, 0, 0.075), (6, 0, 0.075), (7, 0.6, 1), (8, 0.4, 0.6), (9, 0.95, 1)],  # 5% and two errors
)
def test_simulated_sweeps_reach_their_rates(case, low, high):
    simulation = runpy.run_path(str(ROOT / "scripts/benchmarks/verdicts.py"))
    assert low <= simulation["share_of"](list(simulation["CASES"])[case], 300) <= high


def test_a_run_that_hardly_moves_is_not_ruined(compared):
    write_run([1.102, 1.1, 1.103], training=[1.11, 1.1, 1.12])
    assert not compared()["settings"][0]["ruined"]


def test_a_smaller_setback_in_training_is_scored_where_it_ends(compared):
    curve = np.where(STEPS > 80, 4.9, 3.1 + 7.7 * np.exp((1 - STEPS) / 5))
    for seed in range(2):
        write_run(curve, training=curve, seed=seed)
    (setting,) = compared()["settings"]
    assert setting["mean"] == 4.9 and not setting["ruined"]


def test_one_example_of_another_seed_does_not_choose_the_step(compared):
    write_run(np.where((STEPS > 10) & (STEPS < 16), 17 / 30, 18 / 30)[:40], seed=0)
    write_run(np.linspace(0.6, 0.1, 40), seed=1)
    assert compared()["settings"][0]["mean"] == pytest.approx(0.35, abs=0.02)
