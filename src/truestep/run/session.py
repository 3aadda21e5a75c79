"""What surrounds a run: its ranks, its folder's lock, its log, and what happens if it fails."""

import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from truestep.config.schema import Config
from truestep.distributed.process_group import SingleProcess, process_group
from truestep.distributed.ranks import Ranks
from truestep.doctor.gradient_checks import REENTRANT
from truestep.errors import AnotherRankFailed, UsageError, reason_for
from truestep.observer import Observer
from truestep.run.job import Job
from truestep.run.recorder import Recorder
from truestep.run.start import Start
from truestep.utils import randomness, stalls
from truestep.utils.console import log, routing_log
from truestep.utils.devices import is_out_of_memory
from truestep.utils.environment import is_main_rank, world_size
from truestep.utils.signals import StopRequest
from truestep.utils.user_code import working_in

# How long a rank may stay busy after another has failed. Exiting would end a whole sweep.
GRACE_SECONDS, TRIAL_GRACE_SECONDS = 4, 60


@contextmanager
def open_session(
    job: Job, stop: StopRequest, users_observers: Sequence[Observer]
) -> Iterator[tuple[Ranks, Start, Recorder, ExitStack]]:
    """Join the ranks, lock the folder, and set up logging, signals and torch's switches."""
    with routing_log(to_terminal=is_main_rank() and job.sweep is None) as handler:
        recorder = Recorder(job, handler, users_observers)
        grace = TRIAL_GRACE_SECONDS if job.sweep else GRACE_SECONDS
        with (
            process_group(grace, recorder.write_failure) as group,
            ExitStack() as cleanup,
            _recording_failure(recorder, group),
            _explaining_failure(job.config),
            group.naming_absent_ranks(),
        ):
            ranks = group.join(job.config.device, job.config.distributed)
            limit = 60 * job.config.distributed.timeout_minutes
            alone = stop if ranks.world_size == 1 else None  # ranks can only save together
            cleanup.enter_context(stalls.watch_for_stalls(limit, alone, recorder.write_failure))
            cleanup.enter_context(job.config.trainer.switches(ranks.device))
            cleanup.enter_context(randomness.forked(ranks.device))
            start = cleanup.enter_context(recorder.claiming(ranks))
            cleanup.enter_context(working_in(job.directory, job.folder if job.chdir else None))
            yield ranks, start, recorder, cleanup


@contextmanager
def _recording_failure(recorder: Recorder, group: SingleProcess) -> Iterator[None]:
    """Write an exception's reason to the folder. Only the first rank to fail shows it."""
    try:
        yield
    except Exception as error:
        is_mistake = isinstance(error, UsageError)
        rank, reason = group.first_failure(reason_for(error))
        if rank == group.rank:
            log.debug(reason if is_mistake else traceback.format_exc().rstrip())
        elif not is_mistake:
            reason = f"Rank {rank}: {reason}"
        recorder.fail(reason, is_mistake=is_mistake)
        if rank != group.rank:
            raise AnotherRankFailed(rank, reason) from None
        raise


@contextmanager
def _explaining_failure(config: Config) -> Iterator[None]:
    """Reword failures that have a known fix. PyTorch tells them apart only by their text."""
    precision = config.precision.name
    try:
        yield
    except SystemExit as leaving:  # in the user's code; it would end a whole sweep
        raise RuntimeError(f"sys.exit({leaving.code!r}) was called") from leaving
    except (RuntimeError, MemoryError) as error:
        if "could not create a primitive descriptor" in str(error) and precision != "fp32":
            raise UsageError(
                f"This processor has no {precision} kernel for one of the model's layers. "
                f"Use precision=fp32 or precision=amp.\n{str(error).partition('. ')[0]}."
            ) from error
        if "mark a variable ready only once" in str(error):
            raise UsageError(REENTRANT) from error
        if not is_out_of_memory(error):
            raise
        detail = str(error).partition("\n")[0][:300] or type(error).__name__
        lines = [f"Out of memory ({detail})\nWhat this config has left to try:", *_remedies(config)]
        raise UsageError("\n  ".join(lines)) from error


def _remedies(config: Config) -> Iterator[str]:
    """Yield ways to use less memory. Those that don't change the experiment come first."""
    trainer, ranks = config.trainer, world_size()
    size = trainer.micro_batch_size or math.ceil(trainer.batch_size / ranks)
    if size != "auto" and size > 1:
        smaller = "auto" if ranks == 1 else size // 2
        yield f"trainer.micro_batch_size={smaller}: smaller micro-batches"
    if not trainer.activation_checkpointing:
        yield "trainer.activation_checkpointing=true: recompute"
    if ranks > 1 and config.distributed.name != "fsdp":
        yield "distributed=fsdp: share the weights out among the ranks"
    if config.precision.name == "fp32":
        yield "precision=amp: activations in 16 bits"
    if config.optimizer.name in ("adam", "adamw"):
        yield "optimizer=adamw8bit: a quarter of the state"
    if trainer.ema_decay is not None:
        yield "trainer.ema_decay=null: no second copy of the weights"
    yield "a smaller model, or smaller inputs"
