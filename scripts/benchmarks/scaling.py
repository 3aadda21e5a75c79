"""How time and memory grow with ranks, workers, trials, rows and the length of a run.

python scripts/benchmarks/scaling.py [ranks launcher trials table length activations compile]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure, train


def images(scratch: Path) -> str:
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 256, (12_000, 28, 28), "u1"), generator.integers(0, 10, 12_000)
    np.savez(scratch / "images.npz", x=x, y=y)
    return f"data=npz data.path={scratch}/images.npz model=cnn report=false"


def ranks(scratch: Path) -> None:
    work = f"{images(scratch)} trainer.batch_size=256 trainer.epochs=3 trainer.threads=1"
    rounds = [[train(scratch, work, n).ms_per_update for n in (1, 2)] for _ in range(3)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    each = ", ".join(f"{a / b:.2f}" for a, b in rounds)
    print(f"CNN, batch 256: {one:.0f} ms on 1 rank, {two:.0f} ms on 2: {one / two:.2f}× ({each})")


def launcher(scratch: Path) -> None:
    grid = (
        "--multirun optimizer.lr=1e-3,3e-3,1e-2,3e-2 trainer.clip_norm=1,null seed=0,1 "
        "trainer.epochs=300"
    )
    basic, parallel = (
        train(scratch, f"{grid} hydra/launcher={n}").seconds for n in ("basic", "parallel")
    )
    print(f"16 trials: basic {basic:.0f} s, parallel {parallel:.0f} s: {basic / parallel:.2f}×")


def trials(scratch: Path) -> None:
    few, many = (train(scratch, f"--multirun trainer.epochs=1 seed=range({n})") for n in (10, 100))
    print(f"Peak memory: {few.peak_mib:.0f} MiB for 10 trials, {many.peak_mib:.0f} MiB for 100")
    grid = "--multirun optimizer.lr=1e-3,3e-3,1e-2,3e-2 seed=0,1,2,3"
    bare, drawn = (train(scratch, f"{grid} report={on}").seconds for on in (False, True))
    print(f"16 default trials: {bare:.1f} s without figures, {drawn:.1f} s with")


# In a process of its own, since a child's peak memory starts from its parent's.
WRITE_TABLE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv
x = np.random.default_rng(0).normal(size=(49, int(sys.argv[2]))).round(6)
columns = {f"x{i}": column for i, column in enumerate(x)} | {"y": np.where(x[0] > x[1], "a", "b")}
pyarrow.csv.write_csv(pa.table(columns), sys.argv[1])
"""


# Both are timed inside their process after a small table, so start-up and its noise are left out.
TIME_TABLE = """
import sys, time, pyarrow.csv
from truestep.commands.cli import main
for file in sys.argv[2:]:
    began = time.perf_counter()
    if sys.argv[1] == "arrow":
        pyarrow.csv.read_csv(file)
    else:  # with small held-out splits, since scoring them isn't starting
        words = f"train data=csv data.path={file} data.target=y data.val_fraction=0.001"
        assert not main([*words.split(), "trainer.max_steps=1", "report=false"], exiting=False)
print(time.perf_counter() - began)
"""


def table(scratch: Path) -> None:
    files = {rows: f"{scratch}/{rows}.csv" for rows in (200, 100_000, 1_000_000)}
    for rows, file in files.items():
        measure("-c", WRITE_TABLE, file, str(rows))

    def cost(reader: str, rows: int) -> tuple[float, float]:
        runs = [
            measure("-c", TIME_TABLE, reader, files[200], files[rows], folder=scratch)
            for _ in range(3)
        ]
        return min(float(run.output.split()[-1]) for run in runs), max(run.peak_mib for run in runs)

    fixed_seconds, fixed_mib = cost("truestep", 200)
    for rows in (100_000, 1_000_000):
        (seconds, mib), (arrows, _) = cost("truestep", rows), cost("arrow", rows)
        seconds, mib = seconds - fixed_seconds, mib - fixed_mib
        print(
            f"{rows:,} rows x 50: {seconds:.2f} s, Arrow's read {arrows:.2f} s "
            f"({seconds / arrows:.2f}×); {mib:.0f} MiB, {mib * 2**20 / (rows * 200):.1f}× float32"
        )


def length(scratch: Path) -> None:
    for steps in (10_000, 100_000):
        run = train(scratch, f"trainer.max_steps={steps}")
        page = (run.folder / "report.html").stat().st_size / 2**10
        print(
            f"{steps:,} updates: {run.ms_per_update:.3f} ms each, {run.peak_mib:.0f} MiB, page "
            f"{page:.0f} KiB"
        )


def text(scratch: Path) -> str:
    np.random.default_rng(0).integers(0, 65, 200_000, "u2").tofile(scratch / "tokens.bin")
    return f"data=text data.path={scratch}/tokens.bin data.val_fraction=0.01 model=gpt report=false"


def activations(scratch: Path) -> None:
    work = (
        f"{text(scratch)} data.context=256 model.depth=8 trainer.batch_size=32 trainer.max_steps=3"
    )
    for on in (False, True):
        run = train(scratch, f"{work} trainer.activation_checkpointing={on}")
        print(
            f"GPT, checkpointing {on}: {run.peak_mib:,.0f} MiB, {run.ms_per_update:,.0f} ms per "
            "update"
        )


def compile(scratch: Path) -> None:
    """Timed between two late lines of the log, when compiling is over."""
    works = {
        "MLP": "report=false trainer.max_steps=3000 trainer.log_every=1500",
        "CNN": f"{images(scratch)} trainer.max_steps=200 trainer.log_every=100",
        "GPT": f"{text(scratch)} trainer.batch_size=12 trainer.max_steps=120 trainer.log_every=60",
    }
    for name, work in works.items():
        work += " data.drop_last=true"  # a smaller last batch would be compiled anew
        paces = []
        for on in (False, True):
            run = train(
                scratch, f"{work} trainer.eval_every=9999 data.val_fraction=0 trainer.compile={on}"
            )
            first, last = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
            paces.append(1e3 * (last["time/seconds"] - first["time/seconds"]) / first["step"])
        print(
            f"{name}: {paces[0]:.3g} ms eager, {paces[1]:.3g} ms compiled: "
            f"{paces[0] / paces[1]:.2f}×"
        )


if __name__ == "__main__":
    known = {f.__name__: f for f in (ranks, launcher, trials, table, length, activations, compile)}
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as folder:
            known[chosen](Path(folder))
