"""What a change costs an update: this checkout's loop against a commit's, taking turns.

It runs alone or under torchrun.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# The loop's own work shows most on the default MLP, and the gradients' sums on the wide one.
ROUNDS_AND_UPDATES = {"mlp": (200, 10), "wide": (40, 1), "gpt": (30, 1)}


def work(name: str) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...], dict[str, Any]]:
    """Return a model, its data and its settings."""
    torch.manual_seed(0)
    if name == "gpt":
        gpt, tokens = import_module("truestep.models.gpt"), torch.randint(65, (2400, 65))
        model = gpt.GPT(gpt.GPTConfig(name="gpt", width=128, depth=4), 64, 65)
        settings = {"task": "language_model", "trainer.batch_size": 24}
        return model, (tokens[:, :-1], tokens[:, 1:]), settings
    mlp, x = import_module("truestep.models.mlp"), torch.randn(19_200, 2)
    config = mlp.MLPConfig(name="mlp", **({"width": 2048} if name == "wide" else {}))
    return mlp.MLP(config, 2, 3), (x, (x[:, 0] > 0).long()), {"trainer.batch_size": 96}


def update_of(checkout: Path, model_name: str, parts: int | None) -> Callable[[], None]:
    for name in [name for name in sys.modules if name.partition(".")[0] in ("truestep", "support")]:
        del sys.modules[name]
    sys.path[:0] = [str(checkout / "src"), str(checkout / "tests")]
    engine: Any = import_module("support.engine")
    engine.Ranks = partial(engine.Ranks, rank=RANK, world_size=RANKS)
    model, data, settings = work(model_name)
    settings |= {"optimizer": "adamw", "optimizer.lr": 1e-3, "trainer.virtual_ranks": parts}
    return engine.trainer_for(model, data, settings).update


def seconds_of(update: Callable[[], None], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        update()
    return (time.perf_counter() - began) / count


def compare(other: Path, model: str, parts: int | None) -> str:
    rounds, count = ROUNDS_AND_UPDATES[model]
    theirs, ours = update_of(other, model, parts), update_of(ROOT, model, parts)
    pairs = [(seconds_of(ours, count), seconds_of(theirs, count)) for _ in range(rounds)]
    low, median, high = statistics.quantiles(mine / earlier for mine, earlier in pairs)
    milliseconds = 1e3 * statistics.median(mine for mine, _ in pairs)
    return f"{milliseconds:.3g} ms, {median:.2f} times as long ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="+", choices=list(ROUNDS_AND_UPDATES), default=["mlp"])
    parser.add_argument("--virtual-ranks", nargs="+", type=int, default=[None])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if RANKS > 1:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for model in arguments.models:
            for parts in arguments.virtual_ranks:
                result = compare(Path(other), model, parts)
                if RANK == 0:
                    print(f"{model}, virtual_ranks={parts}, on {RANKS}: {result}", flush=True)


if __name__ == "__main__":
    main()
