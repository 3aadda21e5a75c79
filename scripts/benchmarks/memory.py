"""Peak memory with an MLP of 100 million parameters and AdamW, and what its figures cost.

python scripts/benchmarks/memory.py [run own frozen fsdp figures]

Memory is the peak resident size, mapped pages included, beyond that of a process that only
imports torch and builds an optimizer. It needs 8 GiB of memory, and as much on the disk.
"""

import sys
import tempfile
from functools import cache
from pathlib import Path

from measuring import measure, train

WIDTH, DEPTH, UPDATES = 4096, 7, 4
WEIGHTS_MIB = 4 * (DEPTH - 1) * WIDTH**2 / 2**20
MODEL = f"model.width={WIDTH} model.depth={DEPTH}"
RUN = f"data.points=300 optimizer.lr=1e-4 trainer.max_steps={UPDATES} trainer.eval_every=2"

BASELINE = "import torch; torch.optim.AdamW([torch.zeros(1, requires_grad=True)])"
MLP = f"""
import torch
from torch import nn

def mlp():
    sizes = [2, *[{WIDTH}] * {DEPTH}]
    hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, {WIDTH}), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear({WIDTH}, 3))

def nested():
    first, activation, *blocks, last = mlp()
    return nn.Sequential(nn.Sequential(first, activation), nn.Sequential(*blocks), last)

def frozen():
    model = mlp()
    model[:-1].requires_grad_(False)
    return model
"""
PLAIN_LOOP = f"""
import sys, torch, nets
model = getattr(nets, sys.argv[1])()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
for _ in range({UPDATES}):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.randn(64, 2)), torch.randint(3, [64])).backward()
    optimizer.step()
torch.save(dict(model=model.state_dict(), optimizer=optimizer.state_dict()), "plain.pt")
"""
# torchrun's own peak says nothing of its ranks', so each notes its own.
RANK = """
import os, pathlib, resource, sys
from truestep.commands.cli import main
status = main(["train", *sys.argv[1:]], exiting=False)
per_mib = 2 ** (20 if sys.platform == "darwin" else 10)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib
pathlib.Path(f"peak{os.environ['RANK']}").write_text(str(peak))
sys.exit(status)
"""


@cache
def baseline_mib() -> float:
    return measure("-c", BASELINE).peak_mib


def peak(scratch: Path, command: str) -> float:
    return measure("-m", "truestep", *command.split(), folder=scratch).peak_mib - baseline_mib()


def plain_peak(scratch: Path, model: str) -> float:
    (scratch / "nets.py").write_text(MLP)
    return measure("-c", PLAIN_LOOP, model, folder=scratch).peak_mib - baseline_mib()


def show(what: str, mib: float, reference_mib: float, reference: str = "the plain loop") -> None:
    print(f"{what}: {mib:,.0f} MiB, {mib / reference_mib:.2f}× {reference} ({reference_mib:,.0f})")


def run(scratch: Path) -> None:
    plain = plain_peak(scratch, "mlp")
    show("A whole run", peak(scratch, f"train device=cpu {MODEL} {RUN} hydra.run.dir=run"), plain)
    show("Its resume", peak(scratch, f"train resume=run trainer.max_steps={2 * UPDATES}"), plain)
    (scratch / "row.csv").write_text("x,y\n0.5,0.5\n")
    predicting = peak(scratch, "predict run row.csv --out=out.csv --device=cpu")
    show("predict on one row", predicting, WEIGHTS_MIB, "the weights")


def own(scratch: Path) -> None:
    """The same model as a user's own, which is rehearsed."""
    plain = plain_peak(scratch, "mlp")
    command = f"train device=cpu model=custom model._target_=nets.mlp {RUN}"
    show("A whole run of an own model", peak(scratch, command), plain)


def frozen(scratch: Path) -> None:
    """Without gradients or optimizer state to hide behind, any copy of the weights shows."""
    plain = plain_peak(scratch, "frozen")
    command = f"train device=cpu model=custom model._target_=nets.frozen {RUN} report=false"
    show("A head on a frozen model", peak(scratch, command), plain)


def fsdp(scratch: Path) -> None:
    plain = plain_peak(scratch, "mlp")
    (scratch / "rank.py").write_text(RANK)
    torchrun = "-m torch.distributed.run --standalone --nproc_per_node=4 rank.py"
    start = f"device=cpu distributed=fsdp {RUN}"
    commands = {
        "fsdp": f"{start} {MODEL} hydra.run.dir=run",
        "Its resume": f"resume=run trainer.max_steps={UPDATES + 2}",
        "fsdp, a flat nn.Sequential": f"{start} model=custom model._target_=nets.mlp",
        "fsdp, a nested one": f"{start} model=custom model._target_=nets.nested",
        "fsdp, in micro-batches": f"{start} {MODEL} trainer.micro_batch_size=4",
    }
    for name, command in commands.items():
        measure(*f"{torchrun} {command}".split(), folder=scratch)
        first, *others = (float((scratch / f"peak{rank}").read_text()) for rank in range(4))
        show(f"{name}, the highest of ranks 1 to 3", max(others) - baseline_mib(), plain)
        show(f"{name}, rank 0", first - baseline_mib(), plain)


def figures(scratch: Path) -> None:
    works = {
        "100 million parameters": f"{MODEL} {RUN}",
        "50,000 classes": "data.arms=50000 data.points=150000 data.val_fraction=0.01 "
        "trainer.max_steps=5",
    }
    for name, work in works.items():
        bare, drawn = (train(scratch, f"{work} report={on}").seconds for on in (False, True))
        print(f"{name}: {bare:.1f} s without figures, {drawn:.1f} s with: {drawn / bare:.2f}×")


if __name__ == "__main__":
    known = {part.__name__: part for part in (run, own, frozen, fsdp, figures)}
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as folder:
            known[chosen](Path(folder))
