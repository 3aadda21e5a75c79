"""A task's own `samples`, at a few moments and of the best checkpoint."""

import base64
import io
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from truestep.engine.evaluation import scoring
from truestep.engine.loop import Trainer
from truestep.errors import UsageError, reason_for
from truestep.observers.snapshots import Snapshots

log = logging.getLogger(__name__)

Encoded = dict[str, dict[str, str]]  # per name, its "text", or its "png" in base64
SHARES = (0.02, 0.1, 0.3, 0.6)  # of the run; most of the change comes early
MOST_IMAGES, IMAGES_PER_ROW, GAP = 64, 8, 2
SLACK = 0.05  # beyond 0 to 1, as a diffusion's last step may leave it


class Samples(Snapshots):
    """Every call starts from the same random numbers, so that its pictures can be compared."""

    def __init__(
        self,
        trainer: Trainer,
        samples: Callable[[nn.Module], Any],
        every: int | None,
        write: Callable[[int, Encoded], None],
    ) -> None:
        super().__init__(trainer)
        self._samples, self._every, self._write = samples, every, write
        self._said: set[str] = set()

    def on_start(self, step: int, total_steps: int) -> None:
        self._moments = {math.ceil(share * total_steps) for share in SHARES}
        if self._trainer.history.step_is_open:  # what was written for that step is gone
            self.on_update(step)

    def on_update(self, step: int) -> None:
        is_due = step % self._every == 0 if self._every else step in self._moments
        if is_due and (encoded := self._take(scoring(self._trainer.model, self._trainer.average))):
            self._write(step, encoded)

    def of_best(self) -> dict[str, Any]:
        return {"samples": self._take(self._trainer.model.evaluating())}

    def _take(self, weights: AbstractContextManager[None]) -> Encoded:
        model, running = self._trainer.model, self._trainer.running
        with weights:
            before = running.capture()  # it may sample in train(), as some GANs do
            try:
                given = model.evaluation_pass(partial(self._samples, model.module))
                encoded, remarks = encode_samples(given)
            except Exception as error:  # pictures must not cost the run
                log.debug("The task's samples failed.", exc_info=True)
                encoded, remarks = {}, [f"It failed, and the run goes on. {reason_for(error)}"]
            running.restore(before)
        for remark in set(remarks) - self._said:
            log.warning(f"The task's samples: {remark}")
        self._said.update(remarks)
        return encoded


def encode_samples(given: Any) -> tuple[Encoded, list[str]]:
    """Also returns remarks on what isn't shown as it was given."""
    if not isinstance(given, Mapping):
        raise UsageError(f"It returned a {type(given).__name__}, not a dict of text and images.")
    encoded: Encoded = {}
    remarks = []
    for name, value in given.items():
        texts = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(text, str) for text in texts):
            encoded[str(name)] = {"text": "\n\n".join(texts)}
            continue
        images = _as_images(name, value)
        if len(images) > MOST_IMAGES:
            remarks.append(f"Of {name}, only the first {MOST_IMAGES} images are shown.")
        if not ((images > -SLACK) & (images < 1 + SLACK)).all():
            remarks.append(f"{name} has values outside 0 to 1, which are shown as black or white.")
        encoded[str(name)] = {"png": _as_png(images[:MOST_IMAGES])}
    return encoded, remarks


def _as_images(name: object, value: Any) -> Tensor:
    is_array = isinstance(value, Tensor | np.ndarray)
    if not (is_array and value.ndim == 4 and value.shape[1] in (1, 3, 4) and all(value.shape)):
        what = f"has the shape {list(value.shape)}" if is_array else f"is a {type(value).__name__}"
        raise UsageError(
            f"{name} {what}. Give text, or images as N × C × H × W with 1, 3 or 4 channels."
        )
    return torch.as_tensor(value).detach().cpu().float()


def _as_png(images: Tensor) -> str:
    """In rows, with white gaps."""
    columns = min(len(images), IMAGES_PER_ROW)
    blanks = -len(images) % columns
    tiles = functional.pad(images.nan_to_num(), (0, GAP, 0, GAP, 0, 0, 0, blanks), value=1.0)
    rows = [torch.cat(list(row), dim=2) for row in tiles.split(columns)]
    grid = torch.cat(rows, dim=1)[:, :-GAP, :-GAP].clamp(0, 1)
    pixels = (255 * grid).round().byte().permute(1, 2, 0).squeeze(2)
    Image.fromarray(pixels.contiguous().numpy()).save(png := io.BytesIO(), format="png")
    return base64.b64encode(png.getvalue()).decode()


def decoded(sample: Mapping[str, str]) -> str | Image.Image:
    """One of a task's samples, as the run folder keeps it."""
    if "text" in sample:
        return sample["text"]
    return Image.open(io.BytesIO(base64.b64decode(sample["png"]))).convert("RGB")
