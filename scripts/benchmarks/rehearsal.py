"""What the rehearsal and the checks cost a user's own GPT, and how often a sweep rehearses.

python scripts/benchmarks/rehearsal.py [start sweep]

Its memory is the part `own` of memory.py.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

ROUNDS = 3
SHAPES = [(64, 32), (256, 8), (256, 2), (1024, 4)]  # tokens in an example, and examples in a batch
NETS = """
import pathlib, torch, truestep
from torch import nn
from torch.nn import functional

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        self.mlp = nn.Sequential(*hidden, nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))

class GPT(nn.Module):
    def __init__(self, width=512, depth=8, vocabulary=8192):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(depth)], nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.places.weight[: ids.shape[1]]))

class Counted(GPT):
    def forward(self, ids):
        with open("passes.txt", "a") as file:
            file.write(".")
        return super().forward(ids)

class NextToken(truestep.Task):
    def loss(self, outputs, batch):
        labels = batch.targets.flatten()
        return functional.cross_entropy(outputs.flatten(0, 1), labels, reduction="sum")

    def weight(self, batch):
        return batch.targets.numel()

def tokens(context):
    rows = torch.randint(8192, (256, context + 1))
    return torch.utils.data.TensorDataset(rows[:, :-1], rows[:, 1:])
"""
COMMON = "-m truestep train device=cpu data._target_=nets.tokens data.classes=8192 report=false"
TASKS = {"task=language_model": "a built-in task", "task._target_=nets.NextToken": "an own Task"}


def first_update(scratch: Path, overrides: str) -> tuple[float, str]:
    """Return the seconds from the command to the end of its first update, and the statuses."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    words = f"{COMMON} model._target_=nets.GPT trainer.log_every=1 {overrides}".split()
    command, began = [sys.executable, *words, f"hydra.run.dir={folder}"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=scratch) as process:
        while not any(file.stat().st_size for file in folder.glob("metrics.jsonl")):
            if process.poll() is not None:
                sys.exit("It ended before its first update.")
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.kill()
    guarantees = json.loads((folder / "summary.json").read_text())["guarantees"]
    return seconds, " and ".join(sorted({one["status"] for one in guarantees.values()}))


def start(scratch: Path) -> None:
    for (task, name), (context, batch) in [(t, shape) for t in TASKS.items() for shape in SHAPES]:
        run = f"{task} +data.context={context} trainer.batch_size={batch} trainer.checks="
        rounds = [
            [first_update(scratch, f"{run}{on}") for on in (False, True)] for _ in range(ROUNDS)
        ]
        bare, checked = (statistics.median(pair[i][0] for pair in rounds) for i in (0, 1))
        print(
            f"{name}, {batch} × {context} tokens: {checked:.1f} s against {bare:.1f} s, "
            f"{checked / bare:.2f}×; {rounds[0][1][1]}",
            flush=True,
        )


def sweep(scratch: Path) -> None:
    """Count the forward passes that the checks and the rehearsal add to 1 trial, and to 6."""
    small = "model._target_=nets.Counted +model.width=64 +model.depth=1 +data.context=16"
    for grid in ("optimizer.lr=1e-3", "optimizer.lr=1e-3,3e-3,1e-2 trainer.clip_norm=1,2"):
        counts = []
        for checks in (False, True):
            run = f"{small} task=language_model trainer.max_steps=2 trainer.checks={checks}"
            measure(*f"{COMMON} --multirun {run} {grid}".split(), folder=scratch)
            counts.append(len((scratch / "passes.txt").read_text()))
            (scratch / "passes.txt").unlink()
        print(f"{grid}: {counts[1] - counts[0]} forward passes more than without checks")


if __name__ == "__main__":
    known = {part.__name__: part for part in (start, sweep)}
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "nets.py").write_text(NETS)
            known[chosen](Path(folder))
