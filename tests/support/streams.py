"""Streams as people write them, and a task that notes the examples of each update."""

import json
import os
import random
import signal
import traceback
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import truestep

READS = []


def item(number):
    READS.append(number)
    return torch.tensor([float(number), 1.0]), number % 3


class Buffered(IterableDataset):
    """Shuffles with the global generator, filters, and deals itself out among workers."""

    def __init__(self, size=50):
        self.size = size

    def __iter__(self):
        worker, buffer = get_worker_info(), []
        first, step = (worker.id + worker.seed % 2, worker.num_workers) if worker else (0, 1)
        for number in range(first, self.size, step):
            if number % 7:
                buffer.append(number)
            if len(buffer) == 8:
                yield item(buffer.pop(random.randrange(8)))
        yield from map(item, buffer)


class Sized(Buffered):
    def __len__(self):
        return sum(number % 7 > 0 for number in range(self.size))


class Exact(IterableDataset):
    def __init__(self, size=5000):
        self.size, self.next = size, 0

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            yield item(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Lossy(Exact):
    """From `start` on it reads ten ahead, which its state forgets."""

    def __init__(self, start=0):
        super().__init__()
        self.start = start

    def __iter__(self):
        while self.next < self.size:
            first = self.next
            self.next += 10 if first >= self.start else 1
            yield from map(item, range(first, self.next))


class CarriesOver(IterableDataset):
    """Its generator goes on from one epoch to the next."""

    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return map(item, self.generator.sample(range(30), 30))


class Unseeded(IterableDataset):
    def __iter__(self):
        return map(item, np.random.default_rng().permutation(30).tolist())


class Once(IterableDataset):
    def __init__(self):
        self.items = (item(number) for number in range(100))

    def __iter__(self):
        return self.items


class FromFile(IterableDataset):
    def __iter__(self):
        return (item(int(word)) for word in Path("numbers.txt").read_text().split())


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield item(random.randrange(1000))


class Misstated(Buffered):
    def __init__(self, length=13):
        super().__init__()
        self.length = length

    def __len__(self):
        return self.length


class EndlessWithLength(Endless):
    def __len__(self):
        return 40


class SeededWhenBuilt(IterableDataset):
    def __init__(self):
        self.seed = np.random.default_rng().integers(2**62)

    def __iter__(self):
        return map(item, np.random.default_rng(self.seed).permutation(30).tolist())


class OnlyInWorkers(IterableDataset):
    def __iter__(self):
        yield from map(item, range(get_worker_info().id, 30))


class Drifting(IterableDataset):
    def __iter__(self):
        return (item(n) for n in range(999) if (n, os.environ.get("RANK")) != (300, "1"))


class OpenFile(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        self.file.seek(0)
        return (item(int(line)) for line in self.file)


def with_val(kind, val="Sized", **arguments):
    return {"train": globals()[kind](**arguments), "val": globals()[val]()}


def packed(folder):
    import datasets

    files = sorted(map(str, Path(folder).glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    stream = stream.shuffle(seed=3, buffer_size=16).filter(lambda row: len(row["ids"]) > 2)
    return stream.map(pack, batched=True, batch_size=10, remove_columns=["ids"])


def pack(rows):
    tokens = [token for ids in rows["ids"] for token in ids]
    blocks = [torch.tensor(tokens[i : i + 2]).float() for i in range(0, len(tokens) - 1, 2)]
    return {"x": blocks, "label": [int(block[0]) % 3 for block in blocks]}


class Noting(truestep.Task):
    """Appends each micro-batch's examples to a file, and stops at the steps in STOP_AT."""

    def __init__(self, file):
        self.file = file

    def forward(self, model, batch):
        x = batch.inputs["x"] if isinstance(batch.inputs, dict) else batch.inputs
        is_update = "update" in [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if is_update and not batch.is_dummy:
            rows = zip(batch.ids.tolist(), x[:, 0].tolist(), strict=True)
            with Path(self.file).open("a") as file:
                file.write("".join(json.dumps([batch.step, *row]) + "\n" for row in rows))
            if str(batch.step + 1) in os.environ.get("STOP_AT", "").split():
                signal.raise_signal(signal.SIGTERM)
        return model(x / 1000)

    def loss(self, outputs, batch):
        return torch.nn.functional.cross_entropy(outputs, batch.targets, reduction="sum")


def noted(file):
    """Per update, the examples in their order."""
    updates = {}
    for step, _, number in sorted(map(json.loads, Path(file).read_text().splitlines())):
        updates.setdefault(step, []).append(int(number))
    return list(updates.values())


class Billion(torch.utils.data.Dataset):
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        assert 0 <= index < 10**9
        READS.append(index)
        return torch.tensor([index / 1e9, index % 3 / 3]), index % 3
