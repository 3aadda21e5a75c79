"""Snapshots of the model's outputs for the report: decision regions, text, a task's samples."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from truestep.data.items import evenly_spaced
from truestep.data.spec import Data
from truestep.data.tokens import decode_continuation
from truestep.engine.evaluation import scoring
from truestep.engine.loop import Trainer
from truestep.errors import UsageError, reason_for
from truestep.observer import Observer
from truestep.observers.debug import WriteDetails
from truestep.task import Batch
from truestep.tasks.classification import Classification
from truestep.tasks.language_model import LanguageModel, continue_tokens
from truestep.tasks.reduced_loss import ModelLoss
from truestep.utils.console import log
from truestep.utils.randomness import new_generator
from truestep.utils.tensors import main_output

GRID_SIDE, COARSEST_SIDE = 80, 16
# Shares of the run. Most of the change comes early.
REGIONS_AT, SAMPLES_AT = (0.02, 0.05, 0.12, 0.3), (0.02, 0.1, 0.3, 0.6)
MOST_POINTS = 600
SAMPLE_TOKENS, FEWEST_TOKENS, TEMPERATURE = 300, 20, 0.8
SHARE_OF_TRAINING = 0.05
FREE_WORK = 10**10  # multiply-adds, which take well under a second
Encoded = dict[str, dict[str, str]]  # per name, its "text", or its "png" in base64
MOST_IMAGES, IMAGES_PER_ROW, GAP = 64, 8, 2
SLACK = 0.05  # beyond 0 to 1, as a diffusion's last step may leave it


def _affordable_examples(trainer: Trainer) -> int:
    """Return on how many examples figures may run the model. All ranks get the same number."""
    parameters = sum(weight.numel() for weight in trainer.model.module.parameters())
    free = FREE_WORK // (parameters * (trainer.tokens_per_example or 1))
    per_rank = trainer.loader.sampler.batch_size / trainer.model.ranks.world_size
    trained = 3 * trainer.total_steps * per_rank  # backward costs twice what forward does
    return free + int(SHARE_OF_TRAINING * trained)


def snapshots_for(
    trainer: Trainer, data: Data, largest_micro_batch: int, write_details: WriteDetails
) -> list[Observer]:
    """Return the built-in snapshots that suit this task and data, if they are cheap enough."""
    affordable = _affordable_examples(trainer)
    if isinstance(trainer.task, LanguageModel) and data.spec.kind == "text":
        if affordable < FEWEST_TOKENS:
            return _too_costly("a sample of text")
        return [TextSample(trainer, data, min(SAMPLE_TOKENS, affordable))]
    natural = getattr(trainer.task, "natural", trainer.task)  # which scores a user's loss
    has_logits = isinstance(natural, Classification) and not isinstance(trainer.task, ModelLoss)
    if not (has_logits and data.spec.input_shape == [2]):
        return []
    train = data.splits["train"]
    points = train.fetch(evenly_spaced(len(train), MOST_POINTS), 0)
    is_plane = isinstance(points.inputs, Tensor) and points.inputs.is_floating_point()
    if not (is_plane and points.targets.ndim == 1):
        return []
    side = min(GRID_SIDE, math.isqrt(affordable // (len(REGIONS_AT) + 2)))
    if side < COARSEST_SIDE:
        return _too_costly("the decision regions")
    return [DecisionRegions(trainer, data, points, side, largest_micro_batch, write_details)]


def _too_costly(what: str) -> list[Observer]:
    log.info(f"The report leaves out {what}, which would take too much of so short a run.")
    return []


@contextmanager
def _skipping_on_error() -> Iterator[None]:
    """Skip a figure that fails: a model needn't take made-up inputs, such as a short prompt."""
    try:
        yield
    except Exception as error:
        log.debug(f"The report leaves out a figure of the model's answers: {error!r}")


class Snapshots(Observer):
    """The base of the observers that run the model for the report."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def _logits(self, inputs: Tensor) -> Tensor:
        model = self._trainer.model
        batch = Batch(inputs.to(model.ranks.device), None, torch.arange(len(inputs)))
        outputs = model.evaluation_pass(lambda: self._trainer.task.forward(model.module, batch))
        return main_output(outputs).detach().float().cpu()

    def of_best(self) -> dict[str, Any]:
        """Return details for the report, while the model holds the best checkpoint's weights."""
        raise NotImplementedError


class DecisionRegions(Snapshots):
    """Records the predicted classes over a plane of inputs, at a few steps."""

    def __init__(
        self,
        trainer: Trainer,
        data: Data,
        points: Batch,
        side: int,
        largest_micro_batch: int,
        write_details: WriteDetails,
    ) -> None:
        super().__init__(trainer)
        self._write_details, self._side = write_details, side
        low, high = points.inputs.aminmax(dim=0)
        margin = 0.08 * (high - low).clamp(min=1e-6)
        corners = torch.stack([low - margin, high + margin])
        xs, ys = (torch.linspace(first, last, side) for first, last in corners.T.tolist())
        grid = torch.cartesian_prod(ys, xs).flip(1).to(points.inputs.dtype)
        self._micro_batches = grid.split(largest_micro_batch)
        # The axes show a table's own units, not the standardised ones.
        columns = [f for f in data.spec.encoding.get("features", []) if "std" in f]
        columns = columns if len(columns) == 2 else [{"mean": 0.0, "std": 1.0}] * 2
        mean, std = (torch.tensor([column[key] for column in columns]) for key in ("mean", "std"))
        self._plane = {
            "axes": data.feature_names or ["input 0", "input 1"],
            "corners": (corners * std + mean).tolist(),
            "points": (points.inputs * std + mean).tolist(),
            "labels": points.targets.tolist(),
        }

    def on_start(self, step: int, total_steps: int) -> None:
        self._moments = {0, *(round(share * total_steps) for share in REGIONS_AT)}
        self._write_details("plane", self._plane)
        self.on_update(step)

    def on_update(self, step: int) -> None:
        if step in self._moments:
            with _skipping_on_error(), scoring(self._trainer.model, self._trainer.average):
                self._write_details(f"regions/{step}", self._regions())

    def of_best(self) -> dict[str, Any]:
        with _skipping_on_error(), self._trainer.model.evaluating():
            return {"regions": self._regions()}
        return {}

    def _regions(self) -> dict[str, Any]:
        likeliest = [self._logits(x).softmax(1).nan_to_num().max(1) for x in self._micro_batches]
        confidence, winner = (torch.cat(column) for column in zip(*likeliest, strict=True))
        percent = (100 * confidence).round().long()
        return {
            "winner": winner.view(self._side, -1).tolist(),
            "percent": percent.view(self._side, -1).tolist(),
        }


class TextSample(Snapshots):
    def __init__(self, trainer: Trainer, data: Data, length: int) -> None:
        super().__init__(trainer)
        self._encoding, self._length = data.spec.encoding, length
        opening = data.splits.get("val", data.splits["train"]).fetch(torch.tensor([0]), 0)
        self._prompt = opening.inputs[0, :16].tolist()

    def of_best(self) -> dict[str, Any]:
        prompt, encoding, generator = self._prompt, self._encoding, new_generator("sample")
        with _skipping_on_error(), self._trainer.model.evaluating():
            tokens = continue_tokens(
                self._logits, prompt, self._length, encoding["context"], TEMPERATURE, generator
            )
            start, rest = decode_continuation(prompt, tokens, encoding)
            return {"prompt": start, "sample": rest}
        return {}


class Samples(Snapshots):
    """Calls a task's `samples`, always with the same random numbers, so that they compare."""

    def __init__(
        self,
        trainer: Trainer,
        samples: Callable[[nn.Module], Any],
        every: int | None,
        write: Callable[[int, Encoded], None],
    ) -> None:
        super().__init__(trainer)
        self._samples, self._every, self._write = samples, every, write
        self._warned_of: set[str] = set()

    def on_start(self, step: int, total_steps: int) -> None:
        self._moments = {math.ceil(share * total_steps) for share in SAMPLES_AT}
        if self._trainer.history.step_is_open:  # resuming dropped this step's samples
            self.on_update(step)

    def on_update(self, step: int) -> None:
        is_due = step % self._every == 0 if self._every else step in self._moments
        trainer = self._trainer
        if is_due and (encoded := self._take_samples(scoring(trainer.model, trainer.average))):
            self._write(step, encoded)

    def of_best(self) -> dict[str, Any]:
        return {"samples": self._take_samples(self._trainer.model.evaluating())}

    def _take_samples(self, weights: AbstractContextManager[None]) -> Encoded:
        model = self._trainer.model
        with weights:
            try:
                given = model.evaluation_pass(partial(self._samples, model.module))
                encoded, remarks = encode_samples(given)
            except Exception as error:  # figures must not cost the run
                log.debug("The task's samples failed.", exc_info=True)
                encoded, remarks = {}, [f"It failed, and the run goes on. {reason_for(error)}"]
        for remark in set(remarks) - self._warned_of:
            log.warning(f"The task's samples: {remark}")
        self._warned_of.update(remarks)
        return encoded


def encode_samples(given: Any) -> tuple[Encoded, list[str]]:
    """Encode a task's samples for storage, with remarks on what isn't shown as it was given."""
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
    """Tile images in rows with white gaps, and return the PNG in base64."""
    columns = min(len(images), IMAGES_PER_ROW)
    blanks = -len(images) % columns
    tiles = functional.pad(images.nan_to_num(), (0, GAP, 0, GAP, 0, 0, 0, blanks), value=1.0)
    rows = [torch.cat(list(row), dim=2) for row in tiles.split(columns)]
    grid = torch.cat(rows, dim=1)[:, :-GAP, :-GAP].clamp(0, 1)
    pixels = (255 * grid).round().byte().permute(1, 2, 0).squeeze(2)
    png = io.BytesIO()
    Image.fromarray(pixels.contiguous().numpy()).save(png, format="png")
    return base64.b64encode(png.getvalue()).decode()
