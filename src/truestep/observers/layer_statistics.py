"""debug=layers: what happens inside the model, at some updates spread over the run."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.contracts import Observer
from truestep.engine.loop import Trainer
from truestep.observers.debug_config import DebugConfig, WriteDetails
from truestep.options import Count
from truestep.tensors import tensors_in


class LayersConfig(DebugConfig):
    samples: Count = 50

    def build(
        self, trainer: Trainer, folder: Path, write_details: WriteDetails, cleanup: ExitStack
    ) -> list[Observer]:
        return [LayerStatistics(trainer, self.samples, write_details, cleanup)]


class LayerStatistics(Observer):
    """Its hooks exist only during a sampled update, and only read."""

    def __init__(
        self,
        trainer: Trainer,
        samples: int,
        write_details: WriteDetails,
        cleanup: ExitStack,
    ) -> None:
        self._trainer, self._samples, self._write_details = trainer, samples, write_details
        model = trainer.model.bare
        self._layers = {
            name or "model": module
            for name, module in model.named_modules()
            if not any(True for _ in module.children())
            or any(True for _ in module.parameters(False))
        }
        self._hooks = cleanup.enter_context(ExitStack())
        self._seen: dict[str, dict[str, Any]] | None = None
        # Not from on_update, or the hooks would be there for an evaluation too.
        cleanup.enter_context(model.register_forward_pre_hook(self._before_pass))

    def on_start(self, step: int, total_steps: int) -> None:
        self._every = math.ceil(total_steps / self._samples)

    def _before_pass(self, model: nn.Module, _inputs: Any) -> None:
        if model.training and self._seen is None and self._trainer.history.step % self._every == 0:
            self._seen = {}
            self._before = self._weights(lambda weight: weight)
            for name, layer in self._layers.items():
                self._hooks.enter_context(
                    layer.register_forward_hook(partial(self._after_layer, name))
                )

    def _weights(self, part: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        """Per layer, a copy of its trainable weights, or of their gradients, as one vector."""
        found: dict[str, list[Tensor]] = {}
        for name, weight in self._trainer.model.trainable.items():
            if (tensor := part(weight)) is not None:
                whole = self._trainer.model.whole(tensor).flatten()
                found.setdefault(name.rpartition(".")[0] or "model", []).append(whole)
        return {name: torch.cat(parts) for name, parts in found.items()}

    def _after_layer(self, name: str, _layer: nn.Module, _inputs: Any, outputs: Any) -> None:
        output = next(
            (t for t in tensors_in(outputs) if t.is_floating_point() and t.ndim > 1), None
        )
        if output is None or self._seen is None:
            return
        values = output.detach().float()
        units = values.movedim(1 if values.ndim > 3 else -1, 0).flatten(1)  # channels, or features
        seen = self._seen.setdefault(name, {"moments": 0, "alive": False, "squares": 0.0})
        seen["moments"] += torch.stack(
            [values.sum(), values.square().sum(), values.new_tensor(values.numel())]
        )
        alive = (units != 0).any(1)
        fits = not isinstance(seen["alive"], Tensor) or seen["alive"].shape == alive.shape
        seen["alive"] = alive | seen["alive"] if fits else alive
        if output.requires_grad:
            scale = (
                self._trainer.precision.state_dict().get("scale", 1.0)
                * self._trainer.model.ranks.world_size
            )
            output.register_hook(partial(_add_squares, seen, scale))

    def on_update(self, step: int) -> None:
        if self._seen is None:
            return
        self._hooks.close()
        layers = {name: _summary(seen) for name, seen in self._seen.items()}
        trainer, self._seen = self._trainer, None
        unclipping = max(1.0, trainer.history.norm / (trainer.clip_norm or math.inf))
        for name, gradient in self._weights(lambda weight: weight.grad).items():
            layers.setdefault(name, {})["gradient_norm"] = unclipping * float(gradient.norm())
        for name, after in self._weights(lambda weight: weight).items():
            before = self._before[name]
            layers.setdefault(name, {})["update_ratio"] = float(
                (after - before).norm() / before.norm()
            )
        self._before = {}
        self._write_details(
            f"layers/{step}",
            {f"{n} ({type(self._layers[n]).__name__})": v for n, v in layers.items()},
        )


def _add_squares(seen: dict[str, Any], scale: float, gradient: Tensor) -> None:
    seen["squares"] += (gradient.detach().float() / scale).square().sum()


def _summary(seen: dict[str, Any]) -> dict[str, float]:
    total, squares, count = seen["moments"].tolist()
    return {
        "mean": total / count,
        "spread": math.sqrt(max(0.0, squares / count - (total / count) ** 2)),
        "dead_share": 1 - float(seen["alive"].float().mean()),
        "output_gradient_norm": math.sqrt(float(seen["squares"])),
    }
