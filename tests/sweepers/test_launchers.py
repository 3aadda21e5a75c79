"""The sweepers under torchrun and the parallel launcher. SLURM has its own file."""

import pytest

from support import assert_same_run, on_ranks
from support.sweeps import SMALL, rows, table, trial

pytestmark = pytest.mark.slow

GRID = (*SMALL, "trainer.threads=1", "model.dropout=0.2", "optimizer.lr=1e-4,1e-2,1e20", "seed=0,1")


def test_under_torchrun_survivors_are_bit_identical_to_the_grids_trials():
    sweepers = {name: f"hydra/sweeper={name}" for name in ("basic", "halving", "search")}
    commands = [
        ["-m", "device=cpu", *GRID, "optimizer.lr=1e-4,1e-2", chosen, f"hydra.sweep.dir={name}"]
        for name, chosen in sweepers.items()
    ]
    commands[-1].append("hydra.sweeper.trials=5")
    statuses, output = on_ranks(2, commands)
    assert statuses == [[0, 0, 0]] * 2, output
    for name in ("halving", "search"):
        finished = [row for row in rows(name) if row["status"] == "finished"]
        assert len(finished) == 2 and len(rows(name)) == 3
        for row in finished:
            assert_same_run(trial(row, name), trial(row, "basic"))


def test_side_by_side_a_search_makes_the_same_trials(sweep):
    space = (*GRID, "hydra/sweeper=search", "optimizer.lr=tag(log,interval(1e-4,1))")
    space += ("hydra.sweeper.trials=4", "hydra.sweeper.batch=2")
    sweep(*space, "hydra/launcher=parallel", "hydra.launcher.workers=2")
    sweep(*space, folder="in_turn")
    assert table() == table("in_turn") and "stopped" in table()
