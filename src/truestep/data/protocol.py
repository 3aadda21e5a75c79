"""What the loader asks of a split."""

from typing import Protocol

import torch
from torch import Tensor

from truestep.task import Batch


class Examples(Protocol):
    """One split of the data. `fetch` is a pure function of its arguments."""

    @property
    def in_memory(self) -> bool:
        """Cheap enough to fetch in the training process, without loader workers."""

    def __len__(self) -> int: ...

    def fetch(self, ids: Tensor, seed: int) -> Batch:
        """`seed` stands for the run's seed and the epoch; augmentation draws from it alone."""

    def near(self, device: torch.device) -> "Examples":
        """These examples, kept on `device` if they fit there."""
