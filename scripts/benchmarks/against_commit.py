"""What a change costs a plain update: this checkout's loop against a commit's, taking turns.

python scripts/benchmarks/against_commit.py COMMIT
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, UPDATES = 400, 10


def update_of(checkout: Path) -> Callable[[], None]:
    """Of the default MLP with AdamW, on which the loop's own work shows most."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("truestep", "support")]:
        del sys.modules[name]
    sys.path[:0] = [str(checkout / "src"), str(checkout / "tests")]
    mlp, engine = import_module("truestep.models.mlp"), import_module("support.engine")
    torch.manual_seed(0)
    model, x = mlp.MLP(mlp.MLPConfig(name="mlp"), 2, 3), torch.randn(12_800, 2)
    settings = {"optimizer": "adamw", "optimizer.lr": 1e-3}
    return engine.trainer_for(model, (x, (x[:, 0] > 0).long()), settings).update


def seconds_of(update: Callable[[], None]) -> float:
    began = time.perf_counter()
    for _ in range(UPDATES):
        update()
    return time.perf_counter() - began


def main(commit: str) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        theirs, ours = update_of(Path(other)), update_of(ROOT)
        ratios = [seconds_of(ours) / seconds_of(theirs) for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles(ratios)
    print(f"An update takes {median:.3f} times as long as in {commit} ({low:.3f} to {high:.3f}).")


if __name__ == "__main__":
    main(sys.argv[1])
