"""Reading what a sweep has left."""

import csv
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

from support import TINY, Run

SMALL = (*TINY, "trainer.checks=false")  # the checks take longer than such a trial


def rows(folder="sweep"):
    with Path(folder, "sweep.csv").open() as file:
        return list(csv.DictReader(file))


def trial(row, folder="sweep"):
    return Run(Path(folder, row["run"]))


def table(folder="sweep"):
    return Path(folder, "sweep.csv").read_text()


class OtherSweeper(Sweeper):
    """A plugin that tries two rates, one after the other, and keeps what the jobs returned."""

    returned = []

    def __init__(self, **_):
        self.returned.clear()

    def setup(self, **parts):
        self.launcher = Plugins.instance().instantiate_launcher(**parts)

    def sweep(self, arguments):
        for number, rate in enumerate(["0.1", "1e20"]):
            (job,) = self.launcher.launch([[*arguments, f"optimizer.lr={rate}"]], number)
            self.returned.append(job.return_value)
