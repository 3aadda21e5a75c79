"""What the fixed order of summation costs: virtual ranks here against a commit's, taking turns.

python scripts/benchmarks/virtual_ranks.py COMMIT
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import train

ROOT = Path(__file__).resolve().parents[2]
ROUNDS = 3
COMMON = "report=false trainer.checks=false trainer.threads=1 trainer.eval_every=100000"
LAYOUTS = [(4, 1), (4, 2), (8, 2), (6, 2)]  # parts and ranks


def works(scratch: Path) -> dict[str, str]:
    """The wide MLP has many weights for little work, so that it shows the sums most."""
    (text := scratch / "text.txt").write_text("to be or not to be, that is the question. " * 3000)
    return {
        "Default MLP": "trainer.batch_size=96 trainer.max_steps=600",
        "MLP of 4 million weights": "model.width=2048 trainer.batch_size=96 trainer.max_steps=25",
        "GPT of 0.8 million": f"data=text data.path={text} data.context=64 data.val_fraction=0.01 "
        "model=gpt model.width=128 model.depth=4 trainer.batch_size=24 trainer.max_steps=12",
    }


def ms_per_update(checkout: Path, scratch: Path, overrides: str, ranks: int) -> float:
    os.environ["PYTHONPATH"] = str(checkout / "src")
    return train(scratch, overrides, ranks).ms_per_update


def main(commit: str, scratch: Path) -> None:
    (other := scratch / "other").mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
    for name, work in works(scratch).items():
        for parts, ranks in LAYOUTS:
            run = scratch, f"{COMMON} {work} trainer.virtual_ranks={parts}", ranks
            pairs = [(ms_per_update(ROOT, *run), ms_per_update(other, *run)) for _ in range(ROUNDS)]
            low, median, high = sorted(ours / theirs for ours, theirs in pairs)
            ours = statistics.median(ours for ours, _ in pairs)
            print(
                f"{name}, {parts} parts on {ranks}: {ours:.3g} ms, "
                f"{median:.2f}× ({low:.2f} to {high:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
