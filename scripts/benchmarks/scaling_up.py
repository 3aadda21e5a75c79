"""Branching, the coordinate check, width transfer and skipped spikes, through the command line.

With the same --folder its sweeps go on where they were stopped.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from measuring import measure

from truestep.analysis.ranking import RATE
from truestep.analysis.sweep_study import SweepStudy
from truestep.analysis.transfer import Transfer, seed_noise, transfers_in
from truestep.reports.page import FULL_WIDTH, drawing
from truestep.reports.study_figures import draw, score_plot
from truestep.storage.runs import SweepFolder
from truestep.utils.console import number

SWEEP = "-m truestep train -m hydra/launcher=parallel device=cpu report=false"
WIDTHS, BASE = "32,64,128,256", "model.mup_base={width:32}"
UPDATES, POISONED, SEEDS = 600, (100, 200, 201, 350, 550), "seed=0,1,2,3,4"


def hugging_face(vocab_size: int, width: int) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": width, "n_head": width // 16, "n_layer": 2, "n_positions": 64}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocab_size, **sizes, bos_token_id=0, eos_token_id=0)
    )


def swept(folder: Path, overrides: str) -> tuple[SweepStudy, float]:
    cost = measure(*f"{SWEEP} {overrides} hydra.sweep.dir={folder}".split())
    return SweepStudy(SweepFolder(folder)), cost.seconds


def branching(folder: Path, _text: Path) -> Iterator[list[str]]:
    grid = "scheduler=wsd scheduler.warmup_steps=10 trainer.max_steps=100,200,400,800"
    study, _ = swept(folder / "branching", f"{grid} hydra/sweeper=branching")
    alone, _ = swept(folder / "grid", grid)
    updates = sum(run.summary["step"] - run.first_start["step"] for run in study.runs)
    ours, theirs = ([run.logged("train/loss") | run.test for run in s.runs] for s in (study, alone))
    yield ["Updates", "Alone", "The same losses and test scores"]
    yield [
        f"{updates:,}",
        f"{sum(run.summary['step'] for run in alone.runs):,}",
        str(ours == theirs),
    ]


def coordinates(folder: Path, text: Path) -> Iterator[list[str]]:
    on_text = f"data=text data.path={text} trainer.batch_size=16"
    own = "task=language_model model._target_=scaling_up.hugging_face"
    models = {
        "MLP": f"model.width={WIDTHS}",
        "GPT": f"model.width={WIDTHS} model=gpt model.depth=2 {on_text}",
        "Hugging Face's GPT-2": f"+model.width={WIDTHS} {own} {on_text}",
    }
    yield ["Model", "Optimizer", "muP", "Slopes of the changes", "Of the outputs", "Exit status"]
    for name, overrides in models.items():
        for optimizer in ("adamw", "sgd", "muon"):
            for base in (BASE, ""):
                words = f"{overrides} optimizer={optimizer} {base} hydra.run.dir={folder}/check"
                command = [sys.executable, "-m", "truestep", "coord-check", *words.split()]
                (folder / "check/coord_check.json").unlink(missing_ok=True)
                done = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL)
                layers = json.loads((folder / "check/coord_check.json").read_text())["layers"]
                ranges = [_slopes(layers, sizes) for sizes in ("changes", "outputs")]
                yield [name, optimizer, "yes" if base else "no", *ranges, str(done.returncode)]


def _slopes(layers: list[dict[str, Any]], sizes: str) -> str:
    slopes = [np.polyfit(np.log(one["widths"]), np.log(one[sizes]), 1)[0] for one in layers]
    return f"{min(slopes):+.2f} to {max(slopes):+.2f}"


def transfer(folder: Path, text: Path) -> Iterator[list[str]]:
    experiments = {"MLP": "width_transfer", "GPT": f"width_transfer_gpt data.path={text}"}
    yield [
        *("Model", "muP", "Widths", "Best rates", "Wide, at the narrow one's rate"),
        *("At its fitted rate", "Wide, at its own", "Seed noise", "The study took"),
    ]
    with drawing(None):
        figure = Figure((FULL_WIDTH, 7))
        panels = figure.subplots(2, 2, sharex="row")
        for (name, experiment), row in zip(experiments.items(), panels, strict=True):
            study, seconds = swept(folder / name, f"experiment={experiment}")
            by_mup = sorted(transfers_in(study), key=lambda one: one.has_mup)
            limits: list[float] = []
            for one, axes in zip(by_mup, row, strict=True):
                wide = one.rankings[-1]
                bests = [one.tuned, wide.ranked[0]]
                carried = one.carried_to(wide)
                assert carried is not None
                yield [
                    *(name, "yes" if one.has_mup else "no"),
                    *(" and ".join(str(s.values[key]) for s in bests) for key in (one.key, RATE)),
                    "breaks" if carried.is_broken else number(carried.mean),
                    _at_the_fitted_rate(folder / f"{name}-{one.has_mup}", experiment, one),
                    *(number(bests[1].mean), number(seed_noise(wide)), f"{seconds:.0f} s"),
                ]
                settings = [setting for ranking in one.rankings for setting in ranking.settings]
                draw(axes, score_plot(study, settings, RATE, [one.key], study.monitor))
                title = f"{name} {'with' if one.has_mup else 'without'} muP"
                axes.set(title=title, xlabel="learning rate", ylabel=study.monitor)
                axes.legend(fontsize=8)
                limits += axes.get_ylim()
            for axes in row:
                axes.set_ylim(min(limits), max(limits))
        figure.savefig(folder / "width_transfer.png", dpi=90)


def _at_the_fitted_rate(folder: Path, experiment: str, transfer: Transfer) -> str:
    """Train the widest model at the narrowest one's fitted rate, which lies between the grid's."""
    fitted, wide = transfer.rankings[0].best_rate, transfer.rankings[-1].ranked[0]
    assert fitted is not None
    chosen = f"{RATE}={fitted.value:.2g} {transfer.key}={wide.values[transfer.key]} sweep.by=[]"
    base = BASE if transfer.has_mup else "model.mup_base=null"
    study, _ = swept(folder, f"experiment={experiment} {chosen} {base}")
    return f"{number(study.rankings[0].ranked[0].mean)} at {fitted.value:.2g}"


def _write_tables(folder: Path) -> dict[str, str]:
    """Write points in rings, once as they are and once with five batches in a wrong unit."""
    x = np.random.default_rng(0).normal(size=(UPDATES * 32 + 4000, 2)).astype("f4")
    y = (2 * np.linalg.norm(x, axis=1)).astype(int) % 3
    for name in ("clean", "poisoned"):
        for step in POISONED if name == "poisoned" else ():
            x[(step - 1) * 32 : step * 32] *= 1000
        splits = {
            "x_train": x[:-4000],
            "y_train": y[:-4000],
            "x_val": x[-4000:],
            "y_val": y[-4000:],
        }
        np.savez(folder / f"{name}.npz", **splits)
    table = f"data=npz data.path={folder}/{{}}.npz data.test_fraction=0 trainer.batch_size=32"
    return {"MLP, SGD": f"{table} optimizer=sgd", "MLP, AdamW": f"{table} optimizer.lr=0.01"}


def _write_texts(folder: Path, text: Path) -> dict[str, str]:
    """Write a text, once as it is and once with five batches of one rare character."""
    clean, size = text.read_text(), 16 * 32
    poisoned, rare = list(clean), random.Random(0).choices("XZQ$&", k=len(POISONED))
    for step, character in zip(POISONED, rare, strict=True):
        poisoned[(step - 1) * size + 1 : step * size] = character * (size - 1)
    (folder / "clean.txt").write_text(clean)
    (folder / "poisoned.txt").write_text("".join(poisoned))
    gpt = "model=gpt model.depth=2 model.width=64 trainer.batch_size=16 data.context=32"
    return {"GPT, AdamW": f"data=text data.path={folder}/{{}}.txt data.val_fraction=0.02 {gpt}"}


def spikes(folder: Path, text: Path) -> Iterator[list[str]]:
    common = f"{SEEDS} data.shuffle=false trainer.clip_norm=null trainer.max_steps={UPDATES}"
    yield [
        "Run",
        "Clean",
        "Seed noise",
        "Poisoned",
        "Poisoned, skipping",
        "Seeds that name the five",
    ]
    for index, (name, source) in enumerate(
        (_write_tables(folder) | _write_texts(folder, text)).items()
    ):
        runs = []
        for data, skips in (("clean", False), ("poisoned", False), ("poisoned", True)):
            overrides = f"{source.format(data)} {common} trainer.skip_spikes={skips}"
            runs.append(swept(folder / f"spikes-{index}-{data}-{skips}", overrides)[0].runs)
        noise = 2 * statistics.stdev(run.last("val/loss") or 0 for run in runs[0])
        named = sum(tuple(run.summary["spikes"]) == POISONED for run in runs[2])
        clean, *others = map(_final_loss, runs)
        yield [name, clean, number(noise), *others, f"{named} of {len(runs[2])}"]


def _final_loss(runs: list[Any]) -> str:
    if diverged := sum(run.status == "diverged" for run in runs):
        return f"{diverged} of {len(runs)} diverge"
    return number(statistics.fmean(run.last("val/loss") for run in runs))


def main() -> None:
    parts = {part.__name__: part for part in (branching, coordinates, transfer, spikes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts))
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--folder", type=Path, default=Path("outputs/scaling_up"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in [arguments.part] if arguments.part else parts:
        rows = parts[name](arguments.folder.absolute(), arguments.text.absolute())
        header = next(rows)
        print(f"\n{name}\n\n| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
