"""Measures the four guarantees by whole runs, as a reference for the rehearsal's verdict."""

import math
import tempfile

import torch
from torch.utils.data import Subset

import truestep
from support import Run, largest_difference
from support.parity import StopAt
from truestep.errors import ALLOWABLE

PLAIN = {"optimizer": "sgd", "scheduler": "constant", "report": False, "device": "cpu"}
EVALUATION_SIZES = [{"trainer.eval_batch_size": size} for size in (5, 1)]


def fit(make, settings=None, *, noise=True, stop_at=None, folder=None):
    """Train a fresh piece for 24 updates. No finding stops it."""
    torch.manual_seed(0)
    piece = make(noise=noise)
    result = truestep.fit(
        piece.model,
        Subset(piece.data, range(48)),
        Subset(piece.data, range(48, 64)),
        task=piece.task,
        collate=piece.collate,
        epochs=4,
        batch_size=8,
        lr=0.05,
        folder=folder or tempfile.mkdtemp(dir="."),
        settings=PLAIN | {"allow": list(ALLOWABLE)} | piece.settings | (settings or {}),
        observers=[StopAt(stop_at)],
    )
    return Run(result.folder)


def apart(a, b):
    """The largest difference of a saved tensor, or of a validation metric at a common step."""
    ours, theirs = ({k: v for k, v in r.weights.items() if torch.is_tensor(v)} for r in (a, b))
    if [t.shape for t in ours.values()] != [t.shape for t in theirs.values()]:
        return math.inf
    by_step = {line["step"]: line for line in b.lines}
    scores = [
        abs(value - by_step[line["step"]][name])
        for line in a.lines
        for name, value in line.items()
        if name.startswith("val/") and by_step.get(line["step"], {}).get(name) is not None
    ]
    return max(largest_difference(ours, theirs), *scores)


def holds(check):
    try:
        return check()
    except Exception:
        return False


def measure(make):
    """Return the first run, and whether each guarantee held."""
    first, quiet = fit(make), fit(make, noise=False)

    def resumes_at(step):
        return apart(fit(make, folder=fit(make, stop_at=step).path), first) == 0

    def agrees(settings):
        """Sampled noise may differ between two ways, so it is enough that they agree without."""
        ways = ((False, quiet), (True, first))
        return any(apart(fit(make, settings, noise=noise), run) < 1e-4 for noise, run in ways)

    def leaves_no_trace():
        return apart(fit(make, {"trainer.eval_every": 1000}), first) == 0

    return first, {
        "repeatable": apart(fit(make), first) == 0,
        "resumable": holds(lambda: resumes_at(7) and resumes_at(17)),
        "any_layout": holds(lambda: agrees({"trainer.micro_batch_size": 3})),
        "exact_metrics": holds(lambda: all(map(agrees, EVALUATION_SIZES)) and leaves_no_trace()),
    }
