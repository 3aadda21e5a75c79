"""The options of `debug` that overfit one batch and that record statistics of each layer."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from truestep.data.examples import FixedExamples
from truestep.data.samplers import IndexBatchSampler
from truestep.data.spec import Data
from truestep.engine.loop import Trainer
from truestep.observer import Observer
from truestep.utils.modules import has_children, has_parameters
from truestep.utils.options import Count, OnResume, Option, Refused
from truestep.utils.tensors import tensors_in

WriteDetails = Callable[[str, dict[str, Any]], None]  # writes numbers for the report, by name


class DebugConfig(Option):
    """The base of the options of `debug`. By itself it does nothing."""

    unmarked_keys: ClassVar[OnResume] = OnResume.FREE

    def restrict(self, data: Data, batch_size: int, seed: int) -> Data:
        """Return the data to train on."""
        return data

    def build(
        self, trainer: Trainer, folder: Path, write_details: WriteDetails, cleanup: ExitStack
    ) -> list[Observer]:
        """Return the observers that this option adds."""
        return []


class OverfitConfig(DebugConfig):
    name: Refused[str]

    def restrict(self, data: Data, batch_size: int, seed: int) -> Data:
        train = data.splits["train"]
        ids = next(iter(IndexBatchSampler(len(train), batch_size, seed, shuffle=True))).ids
        batch = FixedExamples(train, ids)
        return replace(
            data,
            splits={"train": batch, "val": batch},
            order=None,
            train_batches=None,
            val_is_pooled=False,
            locate=lambda _split, example: data.locate("train", int(ids[example])),
        )


class LayersConfig(DebugConfig):
    samples: Count = 50

    def build(
        self, trainer: Trainer, folder: Path, write_details: WriteDetails, cleanup: ExitStack
    ) -> list[Observer]:
        return [LayerStatistics(trainer, self.samples, write_details, cleanup)]


def unclipping_factor(trainer: Trainer, weight: Tensor) -> float:
    """Return the factor that undoes the last update's clipping of this weight's gradient."""
    last = trainer.phases.outcomes.get(weight, trainer.history)
    return max(1.0, last.norm / (last.limit or math.inf))


@dataclass
class Activations:
    """A layer's outputs, added up over the micro-batches of one update."""

    moments: Tensor  # the sum, the sum of squares and the count
    alive: Tensor  # per unit, whether it was ever other than zero
    gradient_squares: Tensor | float = 0.0

    def add_gradient(self, scale: float, gradient: Tensor) -> None:
        self.gradient_squares += (gradient.detach().float() / scale).square().sum()

    def summary(self) -> dict[str, float]:
        total, squares, count = self.moments.tolist()
        return {
            "mean": total / count,
            "spread": math.sqrt(max(0.0, squares / count - (total / count) ** 2)),
            "dead_share": 1 - float(self.alive.float().mean()),
            "output_gradient_norm": math.sqrt(self.gradient_squares),
        }


class LayerStatistics(Observer):
    """Records activations and gradients at some updates. Its hooks only read."""

    def __init__(
        self, trainer: Trainer, samples: int, write_details: WriteDetails, cleanup: ExitStack
    ) -> None:
        self._trainer, self._samples, self._write_details = trainer, samples, write_details
        model = trainer.model.module
        self._layers = {
            name or "model": module
            for name, module in model.named_modules()
            if not has_children(module) or has_parameters(module, recurse=False)
        }
        self._hooks = cleanup.enter_context(ExitStack())
        self._sample: dict[str, Activations] | None = None  # None between sampled updates

    def on_start(self, step: int, total_steps: int) -> None:
        self._every, self._total_steps = math.ceil(total_steps / self._samples), total_steps
        self._before_update(step)

    def _before_update(self, step: int) -> None:
        if step % self._every == 0 and step < self._total_steps:
            self._sample = {}
            self._before = self._weights(lambda weight: weight)
            for name, layer in self._layers.items():
                hook = layer.register_forward_hook(partial(self._after_layer, name))
                self._hooks.enter_context(hook)

    def _weights(self, part: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        """Copy this rank's weights, or their gradients, into one vector for each layer."""
        found: dict[str, list[Tensor]] = {}
        for name, weight in self._trainer.model.trainable.items():
            if (tensor := part(weight)) is not None:
                own = self._trainer.model.own_part(tensor).cpu().flatten()
                found.setdefault(name.rpartition(".")[0] or "model", []).append(own)
        return {name: torch.cat(parts) for name, parts in found.items()}

    def _after_layer(self, name: str, _layer: nn.Module, _inputs: Any, outputs: Any) -> None:
        candidates = (t for t in tensors_in(outputs) if t.is_floating_point() and t.ndim > 1)
        if (output := next(candidates, None)) is None or self._sample is None:
            return
        if not self._trainer.model.module.training:  # an evaluation before the sampled update
            return
        values = output.detach().float()
        units = values.movedim(1 if values.ndim > 3 else -1, 0).flatten(1)  # channels, or features
        alive = (units != 0).any(1)
        sums = [values.sum(), values.square().sum(), values.new_tensor(values.numel())]
        layer = self._sample.setdefault(name, Activations(values.new_zeros(3), alive))
        layer.moments += torch.stack(sums)
        layer.alive = alive | layer.alive if alive.shape == layer.alive.shape else alive
        if output.requires_grad:
            loss_scale = self._trainer.precision.state_dict().get("scale", 1.0)
            scale = loss_scale * self._trainer.model.ranks.world_size
            output.register_hook(partial(layer.add_gradient, scale))

    def on_update(self, step: int) -> None:
        if self._sample is not None:
            self._write_sample(step, self._sample)
        self._before_update(step)

    def _unclipped_gradient(self, weight: Tensor) -> Tensor | None:
        factor = unclipping_factor(self._trainer, weight)
        return None if weight.grad is None else factor * weight.grad

    def _norm(self, own_part: Tensor) -> float:
        """Return the norm of a whole tensor from this rank's shard. Every rank must call this."""
        norm, model = own_part.norm().double(), self._trainer.model
        return float(model.ranks.sum(norm.square()).sqrt() if model.is_sharded else norm)

    def _write_sample(self, step: int, sample: dict[str, Activations]) -> None:
        self._hooks.close()
        layers = {name: activations.summary() for name, activations in sample.items()}
        norm = self._norm
        for name, gradient in self._weights(self._unclipped_gradient).items():
            layers.setdefault(name, {})["gradient_norm"] = norm(gradient)
        for name, after in self._weights(lambda weight: weight).items():
            change, size = norm(after - self._before[name]), norm(self._before[name])
            layers.setdefault(name, {})["update_ratio"] = change / size if size else math.nan
        self._sample, self._before = None, {}
        labelled = {f"{n} ({type(self._layers[n]).__name__})": v for n, v in layers.items()}
        self._write_details(f"layers/{step}", labelled)
