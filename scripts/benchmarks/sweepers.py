"""The sweepers and `clip_norm=auto` against the full grid, on five studies.

With the same --folder it goes on where it was stopped.
"""

import argparse
import math
from pathlib import Path

from measuring import measure
from sweep_tasks import Study, studies

from truestep.analysis.ranking import RATE, Ranking
from truestep.analysis.settings import Setting
from truestep.analysis.sweep_study import SweepStudy
from truestep.storage.runs import SweepFolder, Trial
from truestep.utils.console import number

COMMON = "-m truestep train -m hydra/launcher=parallel device=cpu trainer.threads=1 report=false"
HEADER = [
    *("Study", "Grid's best", "Noise", "`halving`: updates", "Its choice"),
    *("Fixed cut to 2", "Fixed cut to 3", "`search`: updates", "Its choice", "`clip_norm=auto`"),
]


def swept(folder: Path, *overrides: str) -> Ranking:
    measure(*COMMON.split(), *overrides, f"hydra.sweep.dir={folder}")
    return SweepStudy(SweepFolder(folder)).rankings[0]


def updates(ranking: Ranking) -> int:
    return sum(trial.summary["step"] for one in ranking.settings for trial in one.trials)


def score_until(trial: Trial, step: int) -> float:
    if trial.status == "diverged" and trial.summary["step"] <= step:
        return math.inf
    lines = [line for line in trial.folder.metrics() if line["step"] <= step]
    return min((line["val/loss"] for line in lines if "val/loss" in line), default=math.inf)


def fixed_cut(grid: Ranking, budget: int, few: int) -> Setting:
    """Replay the simplest sweeper: one seed of each setting to one step, then the best few."""
    firsts = [setting.trials[0] for setting in grid.settings]
    length, seeds = firsts[0].summary["total_steps"], len(grid.settings[0].trials)
    affordable = (budget - few * seeds * length) / (len(firsts) - few)
    evaluated = [line["step"] for line in firsts[0].folder.metrics() if "val/loss" in line]
    step = min(evaluated, key=lambda step: abs(step - affordable))
    kept = sorted(grid.settings, key=lambda setting: score_until(setting.trials[0], step))[:few]
    return min(kept, key=grid.settings.index)


def row_of(study: Study, folder: Path) -> list[str]:
    grid = swept(folder / "grid", *study.grid())
    halving = swept(folder / "halving", *study.grid(), "hydra/sweeper=halving")
    search = swept(folder / "search", *study.space(), "hydra/sweeper=search")
    assert grid.best and halving.best and search.best
    best, noise = grid.best.mean, 2 * grid.best.spread
    auto = swept(folder / "auto", *study.grid("auto"), f"{RATE}={grid.best.values[RATE]}")
    chosen = next(setting for setting in grid.settings if setting.values == halving.best.values)

    def behind(setting: Setting) -> str:
        return f"{(setting.mean - best) / noise:.2f}" if setting.is_ranked else "diverged"

    return [
        *(study.name + " (held out)" * study.is_held_out, number(best), number(noise)),
        *(f"{updates(halving) / updates(grid):.1%}", behind(chosen)),
        *(behind(fixed_cut(grid, updates(halving), few)) for few in (2, 3)),
        *(f"{updates(search) / updates(grid):.1%}", behind(search.best), behind(auto.settings[0])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, required=True, help="Fashion-MNIST's IDX folder")
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--folder", type=Path, default=Path("outputs/sweepers"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(
        "A choice is given by how far its val/loss is above the grid's best, in units of noise.\n"
    )
    print("|", " | ".join(HEADER), "|")
    print("| --- " * len(HEADER) + "|")
    for study in studies(arguments.folder, arguments.fashion, arguments.text):
        print("|", " | ".join(row_of(study, arguments.folder / study.name)), "|", flush=True)


if __name__ == "__main__":
    main()
