"""The model as one process holds it: alone, under DDP, or with ZeRO.

`fsdp.py` shards it, and `fixed_order.py` takes DDP's place under virtual ranks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.distributed.ranks import Ranks, broadcast_tensors
from truestep.errors import UsageError, listed
from truestep.storage.state_dicts import load_weights, versions_in, with_versions
from truestep.task import Batch, Task
from truestep.utils import randomness
from truestep.utils.devices import autocasting
from truestep.utils.modules import explaining_misfit_weights, replace_method, set_training
from truestep.utils.tensors import is_plain, map_tensors, sums_of_bits

CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@lru_cache(maxsize=16)
def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@dataclass(slots=True)
class Losses:
    """The summed loss of each of a rank's micro-batches, and its named terms."""

    factor: Tensor  # from `inverse_weight`
    values: list[Tensor] = field(default_factory=list)
    terms: list[dict[str, Tensor]] = field(default_factory=list)


Measured = tuple[float, float, dict[str, float]]  # the loss, the gradient's norm, and the terms


class Replica:
    """The user's model on this rank. Subclasses change how gradients and state are shared."""

    is_sharded = False
    shards_optimizer = False

    def __init__(
        self, model: nn.Module, ranks: Ranks | None = None, kept_in_eval: Sequence[str] = ()
    ) -> None:
        self.module = model  # the user's own module, never a wrapper
        self.ranks = ranks or Ranks()
        self.kept_in_eval = kept_in_eval
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
        self._parameters = list(self.trainable.values())
        self.moving_weights: list[nn.Parameter] = []  # a forward pass changes them, like buffers
        self.has_running_attributes = False  # whether it changes more than those and the buffers
        # A context that undoes all that evaluation does to the model and the task.
        self.undoing: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.undoes_each_batch = False  # of an evaluation too, where one would affect the next
        self.shares_of_loss = self.ranks.world_size  # by which the ranks' gradients are divided
        self.needed_autocast: str | None = None  # by a model that can't be evaluated without
        self.norm_factors: Mapping[str, float] = {}  # under muP, by the weight's name
        is_double = any(p.dtype in (torch.float64, torch.complex128) for p in self._parameters)
        self._dtype = torch.float64 if is_double else torch.float32
        set_training(model, kept_in_eval)

    def compile(self, undo: ExitStack, *, dynamic: bool) -> None:
        """Compile the forward pass of training. Evaluation stays eager."""
        # Never PyTorch's default, under which the kernels follow the shapes that came before.
        eager, compiled = self.module.forward, torch.compile(self.module.forward, dynamic=dynamic)
        # Beyond its limit of eight variants, PyTorch would run eagerly without a word.
        limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], 2**30)
        undo.enter_context(torch._dynamo.config.patch(limits))

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (compiled if self.module.training else eager)(*args, **kwargs)

        replace_method(self.module, "forward", forward, undo)
        undo.callback(torch.compiler.reset)

    def run_training(self, compute_loss: Callable[..., Tensor], *args: Any) -> Tensor:
        """Run code that uses the model, inside the wrapper that shares it among the ranks."""
        return compute_loss(*args)

    def evaluation_pass(self, compute: Callable[[], Any]) -> Any:
        """Run evaluation code that uses the model. Only FSDP wraps it, to gather the weights."""
        return compute()

    def refuse_unfrozen(self) -> None:
        """Raise if a weight that was frozen at the start now requires a gradient."""
        if unfrozen := [name for name, weight in self._frozen.items() if weight.requires_grad]:
            raise UsageError(
                f"{listed(unfrozen, 4)}: frozen when the run began, and unfrozen since. "
                "Only what is trainable at the start is trained. Leave it trainable "
                "in the constructor, and freeze it in forward for as long as you need."
            )

    def new_optimizer(
        self, kind: Any, groups: list[dict[str, Any]], **settings: Any
    ) -> torch.optim.Optimizer:
        return kind(groups, **settings)

    def local_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Return the optimizer that steps on this rank, which ZeRO wraps."""
        return vars(optimizer)["optim"] if self.shards_optimizer else optimizer

    def begin_batch(self, parts: Sequence[int | None]) -> None:
        """Begin a gradient, given the virtual rank of each micro-batch."""
        self.zero_grad()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def gradients(self) -> list[Tensor]:
        return [gradient for p in self._parameters if (gradient := p.grad) is not None]

    def inverse_weight(self, task: Task, batches: list[Batch], whole: Batch | None) -> Tensor:
        """Return what multiplies this rank's summed loss: world_size / the global batch's weight.

        The world size undoes the ranks' averaging of gradients. A weight of zero counts as 1, so
        that such a batch gives a zero gradient. With the `whole` batch, each rank has all the loss.
        """
        ranks, dtype = self.ranks, self._dtype
        if not task.divides_by_weight:
            return scalar(1 if whole else ranks.world_size, dtype, ranks.device)
        batches = [whole] if whole else batches
        weights = [task.weight(batch) for batch in batches if not batch.is_dummy]
        weight = weights[0] if len(weights) == 1 else sum(weights)
        if isinstance(weight, Tensor):
            total = ranks.sum(weight.sum(dtype=dtype).to(ranks.device))
        elif ranks.world_size > 1:
            total = ranks.sum(scalar(weight, dtype, ranks.device).clone())
        else:
            return scalar(1 / (weight or 1), dtype, ranks.device)
        return ranks.world_size / total.where(total != 0, 1.0)

    def set_aside_shared_gradients(self) -> None:
        """Take note that the gradients so far are the same on all ranks, and count only once."""

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        """Return the context of one micro-batch, in which ranks reduce their gradients if `now`."""
        return nullcontext()

    def measure(self, losses: Losses) -> Measured:
        """Return the global batch's loss, the gradient's norm, and the terms of the loss."""
        own_loss = losses.factor * sum(losses.values[1:], losses.values[0])
        own_terms = {
            name: losses.factor * sum(terms[name] for terms in losses.terms if name in terms)
            for name in dict.fromkeys(name for terms in losses.terms for name in terms)
        }
        values = [self.ranks.sum(own_loss), *own_terms.values(), *self._gradient_norms()]
        loss, *others = torch.stack(values).tolist()
        terms = {}
        if own_terms:  # averaged by name, since a rank's examples may not give every term
            by_rank = self.ranks.gather(dict(zip(own_terms, others, strict=False)))
            for name in dict.fromkeys(name for theirs in by_rank for name in theirs):
                terms[name] = sum(theirs.get(name, 0.0) for theirs in by_rank) / len(by_rank)
        return loss / self.ranks.world_size, math.hypot(*others[len(own_terms) :]), terms

    def _gradient_norms(self) -> Sequence[Tensor]:
        # torch.nn.utils.get_total_norm would sort the tensors by device again at every step.
        norms = torch._foreach_norm(gradients) if (gradients := self.gradients()) else ()
        if not (norms and self.norm_factors):
            return norms
        names = (name for name, weight in self.trainable.items() if weight.grad is not None)
        return torch._foreach_mul(norms, [self.norm_factors.get(name, 1.0) for name in names])

    def clip(self, norm: float, limit: float | None) -> bool:
        """Scale the gradients down to the limit, and return whether they were above it."""
        if limit is None or not norm > limit:
            return False
        torch._foreach_mul_(self.gradients(), limit / (norm + CLIP_EPSILON))
        return True

    def whole_gradients(self) -> AbstractContextManager[Any]:
        """Return a context in which each rank holds all of each gradient."""
        return nullcontext()

    def share_buffers(self) -> None:
        """Give all ranks rank 0's buffers, and the weights that a forward pass changes."""
        self.ranks.broadcast([*self.module.buffers(), *(w.data for w in self.moving_weights)])

    def refuse_drift(self) -> None:
        """Raise if the ranks hold different weights. Every rank must call this."""
        if self.ranks.world_size == 1 or self.is_sharded:
            return
        moving = set(self.moving_weights)  # which all ranks take from rank 0
        named = self.module.named_parameters()
        weights = {name: w.data for name, w in named if w not in moving and is_plain(w.data)}
        of_main, *others = self.ranks.gather(sums_of_bits(list(weights.values())))
        for rank, theirs in enumerate(others, start=1):
            if drifted := [
                name for name, a, b in zip(weights, of_main, theirs, strict=True) if a != b
            ]:
                raise UsageError(
                    f"The ranks have drifted apart: rank {rank} has another {listed(drifted, 4)} "
                    "than rank 0. The model or the task writes to it, going by its own examples. "
                    "Make it a buffer, or change it in the task's after_update."
                )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode, without a graph, and leave no trace that training reads."""
        self.share_buffers()  # all ranks must score the model that rank 0 saves
        with self.undoing(), randomness.forked(self.ranks.device):
            self.module.eval()
            try:
                # Not inference_mode: a tensor that the model caches there breaks later training.
                with torch.no_grad(), autocasting(self.ranks.device, self.needed_autocast):
                    yield
            finally:
                self._end_evaluation()

    def _end_evaluation(self) -> None:
        set_training(self.module, self.kept_in_eval)

    def own_part(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of a weight, or of a tensor that is shaped like one."""
        return tensor.detach()

    def for_saving(self, state: Any) -> Any:
        """Gather whole tensors on rank 0's CPU. Every rank must call this; others get shapes."""
        if self.ranks.is_main:
            return map_tensors(state, on_cpu)
        return map_tensors(state, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))

    def like(self, own: Tensor, value: Tensor) -> Tensor:
        """Give a full tensor the device, strides and sharding of `own`, as fused kernels need."""
        if (value.device, value.stride()) == (own.device, own.stride()):
            return value
        return torch.empty_like(own, dtype=value.dtype).copy_(value)

    def state_dict(self, replaced: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """Return the model's state for a checkpoint, with some tensors `replaced`."""
        own = self.module.state_dict()
        return self.for_saving(with_versions({**own, **(replaced or {})}, versions_in(own)))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load weights. Every rank must call this, with what `broadcast_outline` gave it."""
        if self.ranks.world_size > 1:
            state = broadcast_tensors(state, self.ranks)
        with explaining_misfit_weights():
            load_weights(self.module, state)


def on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


class Scope(nn.Module):
    """What DDP and FSDP wrap. A task's forward and loss run inside it, on the user's own module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class DataParallel(Replica):
    """The model under DistributedDataParallel."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, kept_in_eval: Sequence[str], reuses_gradients: bool
    ) -> None:
        """With `reuses_gradients`, each backward pass overwrites the last one's, to save a copy."""
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the
        # first update, which would give a resumed run another order of summation.
        self._ddp = nn.parallel.DistributedDataParallel(
            Scope(model), find_unused_parameters=True, gradient_as_bucket_view=reuses_gradients
        )
        self._is_first_micro_batch = True  # of an update
        super().__init__(model, ranks, kept_in_eval)

    def run_training(self, compute_loss: Callable[..., Tensor], *args: Any) -> Tensor:
        return self._ddp(partial(compute_loss, *args))

    def sync_gradients(self, now: bool) -> AbstractContextManager[Any]:
        if self._is_first_micro_batch:  # as DDP does with buffers
            self.ranks.broadcast(weight.data for weight in self.moving_weights)
        self._is_first_micro_batch = now
        return nullcontext() if now else self._ddp.no_sync()


class ZeroOptimizer(Replica):
    """Makes each rank hold a share of the optimizer's state (ZeRO)."""

    shards_optimizer = True

    def new_optimizer(
        self, kind: Any, groups: list[dict[str, Any]], **settings: Any
    ) -> torch.optim.Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # slow to import

        optimizer = ZeroRedundancyOptimizer(groups, kind, **settings)
        optimizer.state = _SharedOutState()  # type: ignore[assignment]
        return optimizer


class _SharedOutState(MutableMapping[Any, Any]):
    """Stands in for the state of ZeRO's wrapper, which would look empty to a user's hook."""

    def _refuse(self, *_: Any) -> Any:
        raise UsageError(
            "Under distributed=zero, each rank holds only a share of optimizer.state, so your "
            "code can't use that. Use distributed=ddp."
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse


class DataParallelZero(ZeroOptimizer, DataParallel):
    pass
