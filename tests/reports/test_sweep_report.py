"""On sweep folders that are written by hand, so that each finding can be provoked and withheld."""

import csv
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from support.sweeps import rows
from truestep.analysis.findings import all_findings as findings
from truestep.analysis.sweep_study import SweepStudy
from truestep.reports.tables import ranking_rows
from truestep.storage.runs import SweepFolder

RATES, CLIPS, SEEDS = [0.001, 0.01, 0.1], [0.1, 1.0, None], [0, 1, 2]


def bowl(lr=0.01, clip_norm=1.0, seed=0, **_):
    return 1 + (lr != 0.01) + (clip_norm != 1.0) + seed / 100


def made(score=bowl, clipped=0.1, monitor=("val/loss", "min"), **grid):
    """`score` gives a trial's best value, or None for one that diverged."""
    grid = grid or {"optimizer.lr": RATES, "trainer.clip_norm": CLIPS, "seed": SEEDS}
    folder, trials = SweepFolder(Path("sweep").absolute()), {}
    for number, values in enumerate(itertools.product(*grid.values())):
        chosen = dict(zip(grid, values, strict=True))
        value = score(**{key.rpartition(".")[2]: v for key, v in chosen.items()})
        config = {"trainer": {"clip_norm": 1.0}}
        for key, v in chosen.items():
            group, _, name = key.rpartition(".")
            (config.setdefault(group, {}) if group else config)[name] = v
        final = 0.0 if value is None else value
        lines = [
            {
                "step": step,
                "train/loss": 3 - step / 50 * (final < 9),
                "grad_norm": 25.0,
                "clip_fraction": clipped,
                monitor[0]: final,
            }
            for step in range(10, 101, 10)
        ]
        summary = {
            "status": "diverged" if value is None else "finished",
            "step": 100,
            "monitor": monitor[0],
            "monitor_mode": monitor[1],
        }
        summary |= {"best": {"step": 100, monitor[0]: final}, "test": {"test/loss": -final}}
        (run := folder.path / f"trial{number}").mkdir(parents=True)
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        (run / "summary.json").write_text(json.dumps(summary))
        (run / "run.json").write_text('{"starts": [{"command": "truestep train -m"}]}')
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        trials[run.name] = [f"{key}={json.dumps(v)}" for key, v in chosen.items()]
    folder.add_to_plan(trials, grid)
    return SweepStudy(folder)


def breaks(lr, clip_norm, seed):
    return None if lr == 0.1 and clip_norm is None and seed == 1 else bowl(lr, clip_norm, seed)


CASES = {
    "Next try optimizer.lr=1.0,10.0": {"score": lambda lr, **rest: bowl(**rest) - lr},
    "Next try trainer.clip_norm=0.01,0.001": {
        "score": lambda clip_norm, **rest: bowl(**rest) + (clip_norm or 4)
    },
    "within the noise": {"score": lambda seed, **rest: bowl(**rest) * (1 + 2 * seed)},
    "only one seed": {"optimizer.lr": RATES},
    "largest stable rate is 0.01 without clipping; 0.1 or more with clipping at 1.0": {
        "score": breaks
    },
    "largest stable rate is 0.01 without clipping; 0.01 with clipping at 1.0": {
        "score": lambda lr, **rest: 9 if lr == 0.1 else bowl(lr, **rest)
    },
    "9 may still be the best: lr=0.01 clip_norm=1.0; ": {
        "score": lambda seed, **rest: bowl(**rest) * (1 + 2 * seed)
    },
    "none is best": {"score": lambda **_: None},
}


@pytest.mark.parametrize("words", CASES)
def test_a_finding_appears_when_it_is_true(words):
    assert words in " ".join(findings(made(**CASES[words])))


def test_a_clear_sweep_has_none_of_them_and_no_advice_on_clipping():
    lead, rate, sensitivity = findings(made(clipped=0.9))
    assert "is 1.0000, more than the noise between seeds" in lead and "LR sens" in sensitivity
    assert "fitted best rate is 0.01 " in rate


def test_an_edge_that_only_noise_has_chosen_is_no_advice():
    def score(clip_norm, seed):
        return 1 + clip_norm / 100 + 0.1 * (seed == int(clip_norm))

    grid = {"trainer.clip_norm": [0.005, 1.0, 2.0], "seed": SEEDS}
    assert "edge" not in " ".join(findings(made(score, **grid)))


def test_the_lr_sensitivity_counts_a_broken_run_as_untrained():
    def score(lr, clip_norm):
        return {None: [1.5, 1.0, None], 1.0: [2.0, 0.5, 7.0], "auto": [1, 1, 1]}[clip_norm][
            RATES.index(lr)
        ]

    ranking = made(score, **{"optimizer.lr": RATES, "trainer.clip_norm": ["auto", 1.0, None]})
    first = 2.8  # the first logged loss
    without, at_one = (0.5 + 0 + first - 1.0) / 3, (1.5 + 0 + first - 0.5) / 3
    expected = f"{without:.4f} without clipping; {at_one:.4f} with clipping at 1.0; 0 with"
    assert f"The LR sensitivity is {expected} clipping at auto." in " ".join(findings(ranking))


def test_a_map_of_clipping_that_never_acted_is_left_out_and_trials_are_linked(cli):
    made(clipped=0.0)
    for file in ("trial0/report.html", "trial0/rank0.log", "trial1/rank0.log"):
        Path("sweep", file).touch()
    cli("report", "sweep")
    links = re.findall(r'href="(.*?)"', Path("sweep/report.html").read_text())
    assert links == ["./trial0/report.html", "./trial1/rank0.log"]
    assert Path("sweep/heat_map.png").exists() and not Path("sweep/clipped_updates.png").exists()


def test_a_half_lost_sweep_is_still_reported(cli):
    made(**{"optimizer.lr": [0.1, 0.01, 0.001, 0.0001]})
    shutil.rmtree("sweep/trial0")
    Path("sweep/trial1/summary.json").write_text('{"stat')
    Path("sweep/trial2/config.yaml").write_text("[")
    Path("sweep/trial3/run.json").write_text(
        '{"overrides": ["optimizer.lr=0.0001"], "starts": [{"command": "truestep train -m"}]}'
    )
    output = cli("report", "sweep")
    assert "optimizer.lr=0.0001" in output and "1 waiting" in output and "interrupted" not in output
    Path("sweep/sweep.json").unlink()
    assert "optimizer.lr=0.0001" in cli("report", "sweep") and len(rows()) == 3


def test_no_clipping_is_no_edge():
    ranking = made(lambda clip_norm, **rest: bowl(**rest) + bool(clip_norm))
    assert ranking.rankings[0].best.values["trainer.clip_norm"] is None and "edge" not in " ".join(
        findings(ranking)
    )


def test_seeds_are_one_setting_ranked_by_validation():
    ranking = made()
    assert len(ranking.settings) == 9 and ranking_rows(ranking)[1] == [
        "1",
        "0.01",
        "1.0",
        "1.0100",
        "0.0100",
        "1.0100",
        "3",
        "",
    ]


def test_a_rising_metric_ranks_the_other_way():
    assert made(lambda **v: -bowl(**v), monitor=("val/accuracy", "max")).rankings[
        0
    ].best.values == {
        "optimizer.lr": 0.01,
        "trainer.clip_norm": 1.0,
    }


def test_a_setting_with_a_diverged_seed_is_never_best():
    ranking = made(lambda **v: None if bowl(**v) == 1.02 else bowl(**v))
    assert (
        ranking.rankings[0].best.mean > 2
        and ranking_rows(ranking)[-1][0] == "–"
        and ranking_rows(ranking)[-1][-1] == "1 diverged"
    )


@pytest.mark.parametrize(
    ("grid", "figures"),
    [
        ({"seed": SEEDS}, "training_curves validation_curves"),
        (
            {"model.activation": ["relu", "gelu"]},
            "clipped_updates metric training_curves validation_curves",
        ),
        (
            {"model.width": [8, 16], "optimizer.lr": RATES, "trainer.clip_norm": CLIPS},
            "clipped_updates heat_map metric metric_2 training_curves validation_curves",
        ),
    ],
)
@pytest.mark.slow
def test_other_grids_make_sense_too(cli, grid, figures):
    made(**grid)
    cli("report", "sweep")
    assert sorted(path.stem for path in Path("sweep").glob("*.png")) == figures.split()


def test_users_text_stays_text(cli):
    made(**{"data.target": ["=1+1", "<script>alert(1)</script>", "$\\frac$"], "model.shift": [-1]})
    cli("report", "sweep")
    page = Path("sweep/report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
    with Path("sweep/sweep.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["data.target"], first["model.shift"]) == ("'=1+1", "-1")
