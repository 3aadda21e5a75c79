"""A run's loaders, and the sizes of their batches and passes."""

import math

from truestep.config.schema import Config
from truestep.contracts import Examples, Task
from truestep.data.memory_maps import send_by_name
from truestep.data.spec import Data, DataSpec
from truestep.engine.loader import Loader
from truestep.engine.ranks import Ranks
from truestep.engine.stream import BatchStream, Layout
from truestep.errors import UsageError

CPU_EVALUATION_PASS = 256  # larger passes only fall out of the cache
EVALUATION_BATCHES = 4  # training batches in one of evaluation, while that stays small
MOST_EVALUATED_VALUES = 2**24  # in one module's output; beyond it, training's batch size is used


def training_stream(config: Config, data: Data) -> BatchStream:
    size, batch_size = len(data.splits["train"]), config.trainer.batch_size
    if config.data.drop_last and batch_size > size:
        raise UsageError(
            f"data.drop_last=true leaves no batch: trainer.batch_size is {batch_size}, "
            f"and there are {size} training examples."
        )
    return BatchStream(size, batch_size, config.seed, config.data.shuffle, config.data.drop_last)


def evaluation_loader(
    config: Config, spec: DataSpec, task: Task, examples: Examples, ranks: Ranks
) -> Loader:
    """One pass, in order."""
    size = _evaluation_batch_size(config, spec, ranks)
    if task.compares_examples:  # its loss depends on how many there are
        size = config.trainer.batch_size
    stream = BatchStream(len(examples), size, endless=False)
    return new_loader(config, spec, task, examples, stream, ranks)


def largest_evaluation_pass(config: Config, spec: DataSpec, ranks: Ranks) -> int:
    return largest_pass(config, _evaluation_batch_size(config, spec, ranks), ranks)


def _evaluation_batch_size(config: Config, spec: DataSpec, ranks: Ranks) -> int:
    settings = config.trainer
    if settings.eval_batch_size != "auto":
        return settings.eval_batch_size
    size = EVALUATION_BATCHES * settings.batch_size
    # With virtual ranks the size decides on the noise, so it mustn't follow the machine.
    if ranks.device.type == "cpu" or settings.virtual_ranks:
        parts = settings.virtual_ranks or ranks.world_size
        size = min(size, max(settings.batch_size, CPU_EVALUATION_PASS * parts))
    # Logits over a large vocabulary, in fp32, can outweigh all that training keeps for backward.
    is_small = largest_pass(config, size, ranks) * spec.widest_output <= MOST_EVALUATED_VALUES
    return size if is_small else settings.batch_size


def largest_pass(config: Config, batch_size: int, ranks: Ranks) -> int:
    per_rank = math.ceil(batch_size / (config.trainer.virtual_ranks or ranks.world_size))
    limit = config.trainer.micro_batch_size
    return min(per_rank, limit) if isinstance(limit, int) else per_rank


def new_loader(
    config: Config,
    spec: DataSpec,
    task: Task,
    examples: Examples,
    stream: BatchStream,
    ranks: Ranks,
) -> Loader:
    limit = config.trainer.micro_batch_size
    if config.data.num_workers:
        send_by_name()
    return Loader(
        examples,
        stream,
        Layout(
            ranks.rank,
            ranks.world_size,
            None if limit == "auto" else limit,
            config.trainer.virtual_ranks,
        ),
        ranks.device,
        workers=config.data.num_workers,
        may_shrink=limit == "auto",
        collates_whole=spec.collates_whole,
        keeps_whole=task.compares_examples,
    )
