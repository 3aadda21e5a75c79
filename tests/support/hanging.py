"""Data and a model that stop, as on a dead network drive."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from support import parts


class Data(torch.utils.data.Dataset):
    """Item 17 goes wrong once training has logged a line, unless the file `fixed` exists."""

    def __init__(self, how):
        self.x, self.how = torch.randn(24, 3), how

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        Path(f"pid{os.getpid()}").touch()
        has_begun = any(file.stat().st_size for file in Path().glob("*/metrics.jsonl"))
        if index == 17 and has_begun and not Path("fixed").exists():
            Path("stuck").touch()
            getattr(self, self.how)()
        return self.x[index], index % 2

    def sleep(self):
        time.sleep(600)

    def swallow(self):
        try:  # noqa: SIM105
            time.sleep(600)
        except BaseException:
            pass

    def in_c(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.CDLL(None).sleep(600)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Model(parts.Eventful):
    def forward(self, x):
        if self.training and self.passes == 3 and os.environ["RANK"] == str(self.rank):
            time.sleep(600)
        return super().forward(x)


class ModelWithACollective(Model):
    """Another collective times out first, as happens by chance when DDP has two under way."""

    def forward(self, x):
        if self.training and self.passes == 3 and os.environ["RANK"] != str(self.rank):
            with suppress(RuntimeError):
                dist.irecv(torch.zeros(1), src=self.rank, tag=7).wait(timedelta(seconds=2))
        return super().forward(x)
