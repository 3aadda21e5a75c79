"""Kill real training processes at random moments, and check that each run ends bit-identical.

python scripts/kill_test.py --signals 100
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

# Saves come so often that they take much of the run, and many kills land inside one.
SETTINGS = (
    "device=cpu report=false model.dropout=0.1 model.norm=batch data.points=600 "
    "trainer.batch_size=32 trainer.micro_batch_size=12 trainer.ema_decay=0.9 trainer.log_every=3 "
    "trainer.eval_every=4 scheduler=plateau scheduler.patience=3 checkpoint.every_steps=5"
)
LONGEST_SITTING = 0.35  # seconds of training before a signal


def start(folder: Path, steps: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "truestep", "train", *SETTINGS.split()]
    command += [f"trainer.max_steps={steps}", f"hydra.run.dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.numpy().tobytes()
    if isinstance(value, dict):
        timed = {key for key in value if key.startswith("time/") or key.endswith("seconds")}
        return {key: plain(item) for key, item in value.items() if key not in timed}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(folder: Path) -> dict[str, Any]:
    """Everything that a run leaves, without what the clock decides."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    saved = {name: torch.load(folder / "checkpoints" / name) for name in ("last.pt", "best.pt")}
    summary = json.loads((folder / "summary.json").read_text())
    return plain({"metrics.jsonl": list(lines), "summary.json": summary, **saved})


def hit(process: subprocess.Popen[str], folder: Path, chance: random.Random) -> str | None:
    """Send a signal and say where it landed; None if the run had ended first."""
    assert process.stdout is not None
    number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    moment = chance.choice(["at any time"] * 5 + ["in a save"] * 4 + ["in start-up"])
    if moment == "in start-up":
        time.sleep(chance.uniform(0, 4))
    else:
        process.stdout.readline()  # the banner
        time.sleep(chance.uniform(0, LONGEST_SITTING))
    while moment == "in a save" and process.poll() is None:
        if any(name.endswith(".tmp") for _, _, names in os.walk(folder) for name in names):
            break
    process.send_signal(number)
    output, _ = process.communicate(timeout=120)
    if process.returncode == 0:
        return None
    # Python's first moments come before any handler, and before any file.
    is_allowed = process.returncode == -number and (
        number == signal.SIGKILL or moment == "in start-up"
    )
    if not is_allowed and process.returncode != 75:
        sys.exit(f"{folder} exited with {process.returncode} after {number.name}:\n{output}")
    torn = number == signal.SIGKILL and any(folder.rglob(".*.tmp"))
    return f"{number.name} {moment}{', leaving half a file' * torn}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=100)
    parser.add_argument("--steps", type=int, default=600, help="the length of each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    landed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        start(Path(scratch, "unbroken"), arguments.steps).communicate()
        expected, runs = outcome(Path(scratch, "unbroken")), 0
        while landed.total() < arguments.signals:
            folder, runs = Path(scratch, f"run{runs}"), runs + 1
            while (
                process := start(folder, arguments.steps)
            ) and landed.total() < arguments.signals:
                if (where := hit(process, folder, chance)) is None:
                    break
                landed[where] += 1
            else:
                process.communicate()
            if differing := [name for name, v in outcome(folder).items() if v != expected[name]]:
                sys.exit(f"Run {runs} differs from the unbroken one in {', '.join(differing)}.")
    for where, count in sorted(landed.items()):
        print(f"{count:4}  {where}")
    print(f"{landed.total()} signals in {runs} runs: each ended bit-identical to the unbroken run.")


if __name__ == "__main__":
    main()
