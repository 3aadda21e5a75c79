"""What a sweep spends outside training, how soon a large one starts, and what Muon costs."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import train

ROUNDS = 3


def outside_training(scratch: Path) -> str:
    cost = train(scratch, "--multirun experiment=lr_clip_sweep")
    summaries = [json.loads(file.read_text()) for file in cost.folder.glob("*/summary.json")]
    training = sum(summary["train_seconds"] for summary in summaries)
    share = 1 - training / cost.seconds
    return f"lr_clip_sweep: {cost.seconds:.1f} s, {share:.1%} of them outside training"


def seconds_to_first_line(scratch: Path, kind: str, overrides: str) -> float:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    words = f"-m truestep train device=cpu {overrides} hydra.{kind}.dir={folder}".split()
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) as process:
        while not any(file.stat().st_size for file in folder.rglob("metrics.jsonl")):
            if process.poll() is not None:
                sys.exit("It ended before its first update.")
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        process.terminate()
    return seconds


def start_of_a_large_sweep(scratch: Path) -> str:
    grid = "--multirun optimizer.lr=1e-4,3e-4,1e-3,3e-3,1e-2 seed=range(100)"
    alone, sweep = [], []
    for _ in range(ROUNDS):
        alone.append(seconds_to_first_line(scratch, "run", ""))
        sweep.append(seconds_to_first_line(scratch, "sweep", grid))
    single, first = statistics.median(alone), statistics.median(sweep)
    return f"500 trials: the first trains after {first:.1f} s, {first / single:.2f}× a single run's"


def muon_against_adamw(scratch: Path, text: Path) -> str:
    common = f"experiment=shakespeare data.path={text} data.val_fraction=0 trainer.monitor=null "
    common += "trainer.max_steps=100 report=false"
    muon, adamw = [], []
    for _ in range(ROUNDS):
        muon.append(train(scratch, common).ms_per_update)
        with_adamw = (
            "optimizer=adamw optimizer.lr=1e-3 ~optimizer.momentum ~optimizer.adamw_lr_scale"
        )
        adamw.append(train(scratch, f"{common} {with_adamw}").ms_per_update)
    ours, theirs = statistics.median(muon), statistics.median(adamw)
    return f"shakespeare: an update takes {ours:.0f} ms with Muon, {ours / theirs:.2f}× AdamW's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare; without it, Muon is left out")
    text = parser.parse_args().text
    with tempfile.TemporaryDirectory() as scratch:
        print(outside_training(Path(scratch)), flush=True)
        print(start_of_a_large_sweep(Path(scratch)), flush=True)
        if text:
            print(muon_against_adamw(Path(scratch), text.absolute()))


if __name__ == "__main__":
    main()
