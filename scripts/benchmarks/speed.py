"""Time per update: truestep's real `train` against other loops, interleaved in one sitting.

pip install '.[benchmark]'
python scripts/benchmarks/speed.py [built-in] [own]

All loops get the same model, data, AdamW, clipping at 1 and threads. truestep's time includes its
logging, guards, an evaluation per epoch and its checkpoints; the others only train. `own` compares
it with the textbook loop alone, on datasets of a user's own.
"""

import argparse
import contextlib
import io
import json
import logging
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import truestep
from truestep.commands import cli
from truestep.engine.precision import fastest_format
from truestep.models.mlp import MLP, MLPConfig

LR = 1e-3
UPDATES_PER_EPOCH = 200


@dataclass
class Work:
    features: int
    width: int
    classes: int
    batch: int
    epochs: int
    device: str
    folder: Path

    def __post_init__(self) -> None:
        size = UPDATES_PER_EPOCH * self.batch
        x = torch.randn(size + size // 10, self.features)
        y = (
            x @ torch.randn(self.features, self.classes) + torch.randn(len(x), self.classes)
        ).argmax(1)
        self.x, self.y, self.held_out = x[:size], y[:size], (x[size:], y[size:])
        np.savez(
            self.folder / "data.npz", x_train=self.x, y_train=self.y, x_val=x[size:], y_val=y[size:]
        )

    def model(self) -> nn.Module:
        return MLP(MLPConfig(name="mlp", width=self.width), self.features, self.classes).to(
            self.device
        )

    def loader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.x, self.y), self.batch, shuffle=True)

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def truestep_loop(work: Work, bf16: bool) -> float:
    run = Path(tempfile.mkdtemp(dir=work.folder))
    overrides = (
        f"data=npz data.path={work.folder}/data.npz model.width={work.width} optimizer.lr={LR} "
        f"trainer.batch_size={work.batch} trainer.epochs={work.epochs} device={work.device} "
        f"trainer.threads={torch.get_num_threads()} precision={'amp' if bf16 else 'fp32'} "
        f"report=false hydra.run.dir={run}"
    )
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["train", *overrides.split()], exiting=False) == 0
    return json.loads((run / "summary.json").read_text())["train_seconds"]


def textbook_loop(work: Work, bf16: bool, loader: DataLoader[Any] | None = None) -> float:
    model, loader = work.model(), loader or work.loader()
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    began = work.now()
    for _ in range(work.epochs):
        for batch in loader:
            x, y = batch.values() if isinstance(batch, dict) else batch
            optimizer.zero_grad()
            with torch.autocast(work.device, torch.bfloat16) if bf16 else contextlib.nullcontext():
                loss = functional.cross_entropy(model(x.to(work.device)), y.to(work.device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return work.now() - began


def lightning_loop(work: Work, bf16: bool) -> float:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = work.model()

        def training_step(self, batch: Any) -> torch.Tensor:
            return functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LR)

        def on_train_start(self) -> None:
            self.began = work.now()

        def on_train_end(self) -> None:
            self.seconds = work.now() - self.began

    trainer = lightning.Trainer(
        accelerator=work.device,
        devices=1,
        max_epochs=work.epochs,
        gradient_clip_val=1.0,
        precision="bf16-mixed" if bf16 else "32-true",
        barebones=True,  # no logger, bar, summary or checkpoints
    )
    trainer.fit(module := Module(), work.loader())
    return module.seconds


def accelerate_loop(work: Work, bf16: bool) -> float:
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # it allows one precision per process
    accelerator = Accelerator(cpu=work.device == "cpu", mixed_precision="bf16" if bf16 else "no")
    model = work.model()
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    model, optimizer, loader = accelerator.prepare(model, optimizer, work.loader())
    began = work.now()
    for _ in range(work.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(functional.cross_entropy(model(x), y))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return work.now() - began


def floor(work: Work, bf16: bool) -> float:
    model, x, y = (
        work.model(),
        work.x[: work.batch].to(work.device),
        work.y[: work.batch].to(work.device),
    )
    began = work.now()
    for _ in range(work.epochs * UPDATES_PER_EPOCH):
        model.zero_grad()
        with torch.autocast(work.device, torch.bfloat16) if bf16 else contextlib.nullcontext():
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
    return work.now() - began


LOOPS: dict[str, Callable[[Work, bool], float]] = {
    "truestep": truestep_loop,
    "textbook": textbook_loop,
    "Lightning": lightning_loop,
    "Accelerate": accelerate_loop,
    "forward and backward": floor,
}
for missing in (name for name in ("Lightning", "Accelerate") if find_spec(name.lower()) is None):
    del LOOPS[missing]


@dataclass
class Rows(Dataset[Any]):
    x: torch.Tensor
    y: torch.Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Any:
        return self.x[index], self.y[index]


@dataclass
class NoisyRows(Rows):
    noise: Callable[[], Any]

    def __getitem__(self, index: int) -> Any:
        return self.x[index] + 0.1 * self.noise(), self.y[index]


def hugging_face_rows(x: torch.Tensor, y: torch.Tensor) -> Any:
    import datasets

    return datasets.Dataset.from_dict({"x": x.numpy(), "labels": y.numpy()}).with_format("torch")


OWN_DATA: dict[str, tuple[Callable[..., Any], int]] = {  # and the batch size
    "A map-style `Dataset`": (Rows, 64),
    "The same in a `DataLoader`": (Rows, 64),
    "One that draws from torch": (partial(NoisyRows, noise=partial(torch.randn, 2)), 64),
    "One that draws from NumPy": (partial(NoisyRows, noise=np.random.randn), 64),
    "One that draws from `random`": (partial(NoisyRows, noise=random.random), 64),
    "A Hugging Face dataset in torch format": (hugging_face_rows, 256),
}


def fit_loop(work: Work, train: Any, val: Any) -> float:
    settings = {"report": False, "device": work.device, "trainer.threads": torch.get_num_threads()}
    sizes = {"epochs": work.epochs, "batch_size": work.batch, "lr": LR}
    with contextlib.redirect_stdout(io.StringIO()):
        folder = tempfile.mkdtemp(dir=work.folder)
        result = truestep.fit(work.model(), train, val, folder=folder, settings=settings, **sizes)
    return json.loads((result.folder / "summary.json").read_text())["train_seconds"]


def compare_on_own_data(device: str, scratch: Path, rounds: int) -> None:
    print("\nMLP 2-128-128-3, on a user's own data\n")
    print(
        "| Data | Batch | truestep, µs | Textbook loop, µs | Ratio | Range |\n" + "| --- " * 6 + "|"
    )
    for name, (make, batch) in OWN_DATA.items():
        work = Work(2, 128, 3, batch, 5 if batch == 64 else 2, device, scratch)
        train, val = make(work.x, work.y), make(*work.held_out)
        loader = DataLoader(train, batch, shuffle=True)
        given = loader if "DataLoader" in name else train
        pairs = [
            (fit_loop(work, given, val), textbook_loop(work, False, loader))
            for _ in range(rounds + 1)
        ][1:]  # the first only warms up
        updates = work.epochs * UPDATES_PER_EPOCH
        ours, theirs = (1e6 * statistics.median(one) / updates for one in zip(*pairs, strict=True))
        ratios = [textbook / own for own, textbook in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            f"| {name} | {batch} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}× | {spread} |"
        )


def compare(work: Work, rounds: int, precisions: list[bool]) -> None:
    times: dict[tuple[str, bool], list[float]] = {(n, b): [] for b in precisions for n in LOOPS}
    for round_number in range(rounds + 1):
        for (name, bf16), seconds in times.items():
            took = LOOPS[name](work, bf16)
            if round_number:  # the first only warms up
                seconds.append(1e6 * took / (work.epochs * UPDATES_PER_EPOCH))
    medians = {key: statistics.median(values) for key, values in times.items()}
    print(f"\nMLP {work.features}-{work.width}-{work.width}-{work.classes}, batch {work.batch}\n")
    heads = [f"against truestep in {'bf16' if bf16 else 'fp32'}" for bf16 in precisions]
    print("| Loop | µs per update | range |", " | ".join(heads), "|")
    print("| --- " * (3 + len(heads)) + "|")
    for (name, bf16), values in times.items():
        ratios = " | ".join(
            f"{medians[name, bf16] / medians['truestep', b]:.2f}×" for b in precisions
        )
        spread = f"{min(values):,.0f} to {max(values):,.0f}"
        print(f"| {name}{', bf16' * bf16} | {medians[name, bf16]:,.0f} | {spread} | {ratios} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["built-in", "own"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    has_bf16 = fastest_format(torch.device(arguments.device)) == "bf16"  # else it is emulated
    with tempfile.TemporaryDirectory() as scratch:
        device, rounds = arguments.device, arguments.rounds
        if "built-in" in arguments.parts:
            compare(Work(2, 128, 3, 64, 10, device, Path(scratch)), rounds, [False])
            precisions = [False, True] if has_bf16 else [False]
            compare(Work(784, 256, 10, 128, 3, device, Path(scratch)), rounds, precisions)
        if "own" in arguments.parts:
            compare_on_own_data(device, Path(scratch), rounds)


if __name__ == "__main__":
    main()
