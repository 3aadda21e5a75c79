"""A run's loaders, and the sizes of their batches and micro-batches."""

import math
import time

import torch

from truestep.adapters.plan import Plan
from truestep.config.schema import Config
from truestep.data.array_files import pickle_memmaps_by_name
from truestep.data.dataset_examples import Batching, DatasetExamples
from truestep.data.examples import unwrapped, usual_workers
from truestep.data.loader import BatchSampler, Loader
from truestep.data.samplers import (
    EndlessBatchSampler,
    Examples,
    IndexBatchSampler,
    LazyRandomSampler,
    ListedBatches,
    ListedBatchSampler,
    Replaying,
)
from truestep.data.spec import Data
from truestep.data.streams.splits import StreamBatchSampler, size_of, stream_of
from truestep.distributed.layout import Layout
from truestep.distributed.ranks import Ranks
from truestep.errors import UsageError
from truestep.task import Task
from truestep.utils.console import log
from truestep.utils.signals import StopRequest

SECONDS_BETWEEN_LINES = 5
CPU_EVALUATION_SIZE = 256  # larger micro-batches only fall out of the cache
EVALUATION_BATCHES = 4  # an evaluation batch is so many training batches, unless that is large
MOST_EVALUATED_VALUES = 2**24  # in one module's output; beyond it, training's batch size is used


def training_sampler(config: Config, data: Data) -> BatchSampler:
    """Build the sampler of the global batches, from a stream or by ids."""
    examples, settings = data.splits["train"], config.data
    size, batch_size = size_of(examples), config.trainer.batch_size
    given = _batching_of(examples)
    drop_last = given.drop_last if given else settings.drop_last
    if data.train_batches:
        marks_repeats = isinstance(unwrapped(examples), DatasetExamples)
        kind = EndlessBatchSampler if data.train_batches.is_endless else ListedBatchSampler
        return kind(
            len(examples),
            batch_size,
            config.seed,
            source=data.train_batches,
            marks_repeats=marks_repeats,
        )
    if drop_last and size is not None and batch_size > size:
        raise UsageError(
            f"data.drop_last=true leaves no batch: trainer.batch_size is {batch_size}, "
            f"and there are {size} training examples."
        )
    batches: BatchSampler
    if stream := stream_of(examples):
        batches = StreamBatchSampler(stream, examples, batch_size, config.seed, drop_last)
    else:
        batches = IndexBatchSampler(
            len(examples), batch_size, config.seed, settings.shuffle, drop_last
        )
        if data.order:
            batches.order = data.order(config.seed)
        elif data.spec.has_lazy_order and settings.shuffle:
            batches.order = LazyRandomSampler(len(examples), config.seed)
    batches.follow(data.spec.earlier_batch_sizes)
    return batches


def _batching_of(examples: Examples) -> Batching | None:
    source = unwrapped(examples)
    return source.batching if isinstance(source, DatasetExamples) else None


def has_workers(config: Config, data: Data) -> bool:
    given = map(_batching_of, data.splits.values())
    return config.data.num_workers > 0 or any(one and one.workers for one in given)


class ReplayProgress:
    """Logs how far a stream's replay is, and lets a signal stop it on all ranks."""

    def __init__(self, ranks: Ranks, stop: StopRequest) -> None:
        self._ranks, self._stop, self._last_line = ranks, stop, 0.0

    def __call__(self, replaying: Replaying) -> None:
        done, total = replaying
        if done in (0, total) or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info(f"Replaying the stream: {done:,} of {total:,} examples.")
        if self._ranks.any(bool(self._stop))[0]:
            raise self._stop.interruption()


def evaluation_loader(
    config: Config, plan: Plan, task: Task, examples: Examples, ranks: Ranks
) -> Loader:
    """Build a loader that goes through the examples once, in order."""
    size = evaluation_batch_size(config, plan, ranks)
    if plan.takes_whole_batches(task):  # its loss depends on how many there are
        size = config.trainer.batch_size
    given = _batching_of(examples)
    if given and config.trainer.eval_batch_size == "auto":
        size = given.size
    batches: BatchSampler = IndexBatchSampler(len(examples), size, endless=False)
    if stream := stream_of(examples):
        drop_last = given is not None and given.drop_last
        batches = StreamBatchSampler(stream, examples, size, drop_last=drop_last, endless=False)
    elif (ends := examples.batch_ends(size)) and not (given and given.size != size):
        listed = ListedBatches(torch.arange(len(examples)), ends)
        batches = ListedBatchSampler(len(examples), size, endless=False, source=listed)
    return new_loader(config, plan, task, examples, batches, ranks)


def largest_evaluation_micro_batch(config: Config, plan: Plan, ranks: Ranks) -> int:
    return largest_micro_batch(config, evaluation_batch_size(config, plan, ranks), ranks)


def evaluation_batch_size(config: Config, plan: Plan, ranks: Ranks) -> int:
    settings = config.trainer
    if settings.eval_batch_size != "auto":
        return settings.eval_batch_size
    size = EVALUATION_BATCHES * settings.batch_size
    # With virtual ranks the size decides on the noise, so it mustn't follow the machine.
    if ranks.device.type == "cpu" or settings.virtual_ranks:
        parts = settings.virtual_ranks or ranks.world_size
        size = min(size, max(settings.batch_size, CPU_EVALUATION_SIZE * parts))
    # Logits over a large vocabulary, in fp32, can outweigh all that training keeps for backward.
    values = largest_micro_batch(config, size, ranks) * plan.widest_output
    return size if values <= MOST_EVALUATED_VALUES else settings.batch_size


def largest_micro_batch(config: Config, batch_size: int, ranks: Ranks) -> int:
    """Return the most examples that one forward pass gets of a batch of this size."""
    return min(share := share_of_a_rank(config, batch_size, ranks), _limit(config) or share)


def share_of_a_rank(config: Config, batch_size: int, ranks: Ranks) -> int:
    return math.ceil(batch_size / (config.trainer.virtual_ranks or ranks.world_size))


def _limit(config: Config) -> int | None:
    """Return the limit on a micro-batch that holds from the start, in evaluation too."""
    limit = config.trainer.micro_batch_size
    if config.trainer.batch_size == 1 and config.custom_options():
        return 1  # code that never trains on two items may drop one, as where each is a ready batch
    return None if limit == "auto" else limit


def new_loader(
    config: Config, plan: Plan, task: Task, examples: Examples, sampler: BatchSampler, ranks: Ranks
) -> Loader:
    """Build the loader of this rank's share of the sampler's batches."""
    given = _batching_of(examples)
    workers = config.data.num_workers or (given.workers if given else usual_workers(examples))
    if workers:
        pickle_memmaps_by_name()
    return Loader(
        examples,
        sampler,
        Layout(ranks.rank, ranks.world_size, _limit(config), config.trainer.virtual_ranks),
        ranks.device,
        workers=workers,
        may_shrink=config.trainer.micro_batch_size == "auto",
        collates_whole=plan.collates_whole,
        keeps_whole=plan.takes_whole_batches(task),
        seed=config.seed,
    )
