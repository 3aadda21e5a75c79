"""The model as one process holds it. `distributed.py` has the forms for several processes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from truestep import randomness
from truestep.contracts import Batch, Task
from truestep.engine.ranks import Ranks

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@lru_cache(maxsize=16)
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def unclipping_factor(norm: float, limit: float | None) -> float:
    """What restores clipped gradients, given the norm that they had before."""
    return max(1.0, norm / (limit or math.inf))


class Replica:
    is_sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks | None = None) -> None:
        self.bare = model  # under its own parameter names; evaluation and checkpoints use it
        self.eager = model  # perhaps under DDP
        self.wrapped: Any = model  # what training calls: the same, perhaps compiled
        self.ranks = ranks or Ranks()
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parameters = list(self.trainable.values())
        model.train()

    def compile(self) -> None:
        # Static shapes, or the kernels would depend on which batch sizes this process has met.
        self.wrapped = torch.compile(self.eager, dynamic=False)

    def new_optimizer(
        self, kind: type[torch.optim.Optimizer], groups: list[dict[str, Any]], **settings: Any
    ) -> torch.optim.Optimizer:
        return kind(groups, **settings)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        return [gradient for p in self._parameters if (gradient := p.grad) is not None]

    def inverse_weight(self, task: Task, micro_batches: list[Batch]) -> Tensor:
        """One over the global batch's weight per rank, since ranks average their gradients.
        A batch without weight counts as 1, and gives a zero gradient."""
        weight = sum([task.weight(batch) for batch in micro_batches if not batch.filler])
        if isinstance(weight, Tensor):
            total = self.ranks.sum(weight.sum(dtype=torch.float32).to(self.ranks.device))
        elif self.ranks.world_size > 1:
            total = self.ranks.sum(_scalar(weight, self.ranks.device).clone())
        else:
            return _scalar(1 / (weight or 1), self.ranks.device)
        return self.ranks.world_size / total.where(total != 0, 1.0)

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        """The context of one pass. Ranks exchange gradients only in an update's last one."""
        return nullcontext()

    def measure(self, own_loss: Tensor) -> tuple[float, float]:
        """The global batch's loss and gradient norm, the same on every rank."""
        loss, *norms = torch.stack([self.ranks.sum(own_loss), *self._gradient_norms()]).tolist()
        return loss / self.ranks.world_size, math.hypot(*norms)

    def _gradient_norms(self) -> Sequence[Tensor]:
        # torch.nn.utils.get_total_norm would sort the tensors by device again at every step.
        return torch._foreach_norm(gradients) if (gradients := self.gradients()) else ()

    def clip(self, norm: float, limit: float | None) -> bool:
        """Scale the gradients down to the limit; whether they were above it."""
        if limit is None or not norm > limit:
            return False
        torch._foreach_mul_(self.gradients(), limit / (norm + CLIP_EPSILON))
        return True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, no graph, and no draw from the training generators."""
        self.bare.eval()
        try:
            # Not inference_mode: a tensor that the model caches there breaks later training.
            with torch.no_grad(), randomness.forked(self.ranks.device):
                yield
        finally:
            self.bare.train()

    def whole(self, tensor: Tensor) -> Tensor:
        """The full value of a weight, or of state that is shaped like one, on the CPU."""
        return tensor.detach().cpu().contiguous()

    def like(self, own: Tensor, value: Tensor) -> Tensor:
        """A full value, laid out like `own`. Fused optimizers rely on equal strides."""
        return torch.empty_like(own, dtype=value.dtype).copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            key: self.whole(value) if isinstance(value, Tensor) else value
            for key, value in self.bare.state_dict().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bare.load_state_dict(state)
