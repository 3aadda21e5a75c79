"""A run's data, model and task, ready on the device. Training and the diagnostics both start
here."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from truestep import randomness
from truestep.app.building import build
from truestep.app.config.schema import Config
from truestep.app.output import table_text
from truestep.contracts import Task
from truestep.cores import usable_cores
from truestep.data.bundle import Data, existing_path
from truestep.data.examples import FixedExamples
from truestep.diagnose.subject import Subject
from truestep.engine import hardware
from truestep.engine.loading import Loader
from truestep.engine.precision import choose_precision
from truestep.engine.ranks import Ranks
from truestep.engine.stream import BatchStream, Layout
from truestep.errors import UsageError
from truestep.models.adapt import freeze
from truestep.models.transfer import match_weights
from truestep.runs.checkpoints import find_checkpoint, read_checkpoint, scored_weights

log = logging.getLogger(__name__)

CPU_EVALUATION_PASS = 256  # larger passes only fall out of the cache
THREADS_BESIDE_A_GPU = 4  # they only prepare batches
EVALUATION_BATCHES = 4  # without gradients, this many training batches fit in the room of one


@dataclass
class Setup:
    config: Config
    ranks: Ranks
    data: Data
    model: nn.Module
    task: Task
    task_settings: dict[str, Any]
    precision: str

    def loader(self, split: str, *, training: bool = False) -> Loader:
        stream = training_stream(self.config, self.data) if training else None
        return make_loader(self.config, self.data.splits[split], self.ranks, stream)

    def subject(self) -> Subject:
        trainer = self.config.trainer
        sizes = [-(-trainer.batch_size // self.ranks.world_size), trainer.micro_batch_size]
        largest_pass = min(size for size in sizes if isinstance(size, int))
        return Subject(self.model, self.task, self.data, self.ranks.device, largest_pass)


def training_stream(config: Config, data: Data) -> BatchStream:
    option, size, batch_size = config.data, len(data.splits["train"]), config.trainer.batch_size
    if option.drop_last and batch_size > size:
        raise UsageError(
            f"data.drop_last=true leaves no batch: trainer.batch_size is {batch_size}, and "
            f"there are {size} training examples."
        )
    return BatchStream(size, batch_size, config.seed, option.shuffle, option.drop_last)


def total_steps(config: Config, data: Data) -> int:
    per_epoch = training_stream(config, data).batches_per_epoch
    return config.trainer.max_steps or config.trainer.epochs * per_epoch


def _evaluation_batch(config: Config, ranks: Ranks) -> int:
    trainer = config.trainer
    if trainer.eval_batch_size != "auto":
        return trainer.eval_batch_size
    size = EVALUATION_BATCHES * trainer.batch_size
    if ranks.device.type == "cpu":
        size = min(size, max(trainer.batch_size, CPU_EVALUATION_PASS * ranks.world_size))
    return size


def largest_evaluation_pass(config: Config, ranks: Ranks) -> int:
    sizes = (
        -(-_evaluation_batch(config, ranks) // ranks.world_size),
        config.trainer.micro_batch_size,
    )
    return min(size for size in sizes if isinstance(size, int))


def make_loader(
    config: Config, examples: Any, ranks: Ranks, stream: BatchStream | None = None
) -> Loader:
    """Without a stream, one pass in order, for evaluation."""
    trainer = config.trainer
    micro = None if trainer.micro_batch_size == "auto" else trainer.micro_batch_size
    if stream is None:
        stream = BatchStream(len(examples), _evaluation_batch(config, ranks), endless=False)
    return Loader(
        examples,
        stream,
        Layout(ranks.rank, ranks.world_size, micro),
        ranks.device,
        workers=config.data.num_workers,
        may_shrink=trainer.micro_batch_size == "auto",
    )


def set_up(
    config: Config, ranks: Ranks, given: build.Given, data: Data, *, resuming: bool = False
) -> Setup:
    precision = choose_precision(config.precision.name, ranks.device)
    if config.debug.name == "overfit":
        data = _one_batch(data, config)
    settings = build.task_settings(config, data)
    randomness.seed_all(config.seed, ranks.device)
    model = build.build_model(config, data.spec) if given.model is None else given.model
    task = build.build_task(config, data.spec, settings, given, may_ignore=data.may_ignore_targets)
    model.to(ranks.device)
    if isinstance(task, nn.Module):
        task.to(ranks.device)
    setup = Setup(config, ranks, data, model, task, settings, precision)
    if any(nn.parameter.is_lazy(tensor) for tensor in [*model.parameters(), *model.buffers()]):
        with torch.no_grad():  # lazy layers learn their sizes from a first batch
            task.forward(model.eval(), setup.subject().batch())
    if config.init_from and not resuming:
        _take_weights(model, config, data)
    freeze(model, config.model.freeze)
    return setup


def _one_batch(data: Data, config: Config) -> Data:
    train = data.splits["train"]
    ids = next(iter(BatchStream(len(train), config.trainer.batch_size, config.seed, True))).ids
    batch = FixedExamples(train, ids)
    return replace(
        data,
        splits={"train": batch, "val": batch},
        locate=lambda _split, example: data.locate("train", int(ids[example])),
    )


def _take_weights(model: nn.Module, config: Config, data: Data) -> None:
    source = find_checkpoint(existing_path(str(config.init_from), "init_from"))
    content = read_checkpoint(source)
    if "model_state_dict" in content:
        weights = scored_weights(content)
    else:  # a plain state dict, perhaps under the key that other trainers give it
        nested = [content[k] for k in ("state_dict", "model") if isinstance(content.get(k), dict)]
        weights = nested[0] if nested else content
    fitting, mismatches = match_weights(model, weights)
    if mismatches:
        rows = [(m.key, m.problem, m.in_model, m.in_file) for m in mismatches]
        table = table_text(["key", "problem", "in the model", "in the file"], rows, most=40)
        if not fitting or not config.init_partial:
            mend = (
                f"Add init_partial=true to load the {len(fitting)} that fit."
                if fitting
                else "None fits."
            )
            raise UsageError(f"init_from: the weights in {source} don't fit.\n{table}\n{mend}")
        log.info(f"init_from: these keys are not loaded.\n{table}")
    model.load_state_dict(fitting, strict=False)
    log.info(f"Starting from {len(fitting)} tensors in {source}.")
    if not mismatches and content.get("label_map") not in (None, data.spec.labels):
        log.warning(f"init_from: its classes were {content['label_map']}, unlike this data's.")


def choose_threads(config: Config, work: int, cores: int | None, earlier: int | None) -> int:
    """The user's number, else the one that the run has had, else one that suits the model."""
    if config.trainer.threads != "auto":
        return config.trainer.threads
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    stated = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets it to 1 by itself, which would leave most cores idle.
    is_torchruns = stated == "1" and local_ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if stated.isdigit() and int(stated) and not is_torchruns:
        return int(stated)
    share = cores or max(1, usable_cores() // local_ranks)
    if earlier and earlier <= share:
        return earlier
    return hardware.threads_for(work, share) if work else min(share, THREADS_BESIDE_A_GPU)
