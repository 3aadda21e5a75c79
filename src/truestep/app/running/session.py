"""One job from start to end: claim the folder, build, resume, train, test, and record the
outcome."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from truestep import randomness
from truestep.app.building.assembly import assemble_trainer
from truestep.app.building.build import Given, load_data
from truestep.app.building.own_code import working_in
from truestep.app.building.setup import Setup, choose_threads, set_up
from truestep.app.config.schema import Config
from truestep.app.job import Job, is_main_rank
from truestep.app.output import Output, speaking
from truestep.app.running import telling
from truestep.app.running.ending import final_scores
from truestep.app.running.memory import out_of_memory
from truestep.app.running.recording import Recorder
from truestep.app.running.start import (
    Start,
    check_data_is_unchanged,
    check_work_is_left,
    plan_start,
    tell_of_resume,
)
from truestep.app.running.team import Team, teamed_up
from truestep.app.running.watching import loggers_for, observers_for
from truestep.contracts import Observer
from truestep.diagnose.preflight import preflight
from truestep.diagnose.replay import explain
from truestep.diagnose.subject import TYPICAL_SIZE
from truestep.engine.hardware import global_switches
from truestep.engine.loading import is_out_of_memory
from truestep.engine.loop import Trainer
from truestep.engine.rewind import NotFinite
from truestep.errors import AnotherRankFailed, Diverged, Interrupted, UsageError, reason_for
from truestep.signals import StopRequest

log = logging.getLogger(__name__)

# How long a rank may stay busy after another has failed. Leaving would end a whole sweep.
GRACE_SECONDS, TRIAL_GRACE_SECONDS = 4, 60


def run_job(
    job: Job, stop: StopRequest, given: Given | None = None, observers: tuple[Observer, ...] = ()
) -> dict[str, Any]:
    """Returns the run's summary, on every rank. A failure is recorded, and raised."""
    with (
        speaking(to_terminal=is_main_rank() and job.sweep is None) as output,
        teamed_up(TRIAL_GRACE_SECONDS if job.sweep else GRACE_SECONDS) as team,
    ):
        return Session(job, stop, given or Given(), observers, output, team).run()


@contextmanager
def _worded(config: Config) -> Iterator[None]:
    try:
        yield
    except SystemExit as leaving:  # in the user's code; it would end a whole sweep
        raise RuntimeError(f"sys.exit({leaving.code!r}) was called") from leaving
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(config, error) from error


class Session:
    def __init__(
        self,
        job: Job,
        stop: StopRequest,
        given: Given,
        observers: tuple[Observer, ...],
        output: Output,
        team: Team,
    ) -> None:
        self.job, self.config, self.stop, self.given = job, job.config, stop, given
        self.output, self.team = output, team
        self.observers = list(observers) if team.rank == 0 else []
        self.recorder = Recorder(job, output, team.rank)
        self._watched = False

    def run(self) -> dict[str, Any]:
        with ExitStack() as cleanup:
            self.team.on_abandon = self.recorder.abandon
            cleanup.callback(setattr, self.team, "on_abandon", lambda reason: None)
            try:
                with _worded(self.config):
                    return self._run(cleanup)
            except Exception as error:
                self._record_failure(error)
                raise

    def _run(self, cleanup: ExitStack) -> dict[str, Any]:
        ranks = self.team.join(self.config)
        cleanup.enter_context(global_switches(ranks.device, self.config.trainer.deterministic))
        cleanup.enter_context(randomness.aside(ranks.device))
        start = Start()
        if ranks.is_main:
            cleanup.enter_context(self.recorder.claim())
            start = plan_start(self.job, self.recorder.files)
        start = ranks.from_main(start)
        if start.is_over:
            telling.tell_it_is_over(self.job, start.summary)
            return start.summary | {"skipped": True}
        self.recorder.found(start)

        with working_in(self.job.directory):
            data = load_data(self.config, self.given, keep=self.job.sweep is not None)
            if len(set(map(repr, ranks.gather(data.fingerprint)))) > 1:
                raise UsageError(
                    "The ranks have read different data. Give every node the same files."
                )
            if start.checkpoint:
                check_data_is_unchanged(start.checkpoint["data"], data.fingerprint, self.job.folder)
            setup = set_up(self.config, ranks, self.given, data, resuming=bool(start.checkpoint))
            trainer = self._prepare(setup, start, cleanup)
            status, reason, test = self._train(setup, trainer)
        return self._end(trainer, status, reason, test)

    def _prepare(self, setup: Setup, start: Start, cleanup: ExitStack) -> Trainer:
        """All that may still refuse the start, and then the first writes to the folder."""
        subject, checkpoint, recorder = setup.subject(), start.checkpoint, self.recorder
        warnings = preflight(subject, self.config.trainer.monitor, self.config.trainer.checks)
        earlier = checkpoint["machine"] if checkpoint else {}
        had = earlier["threads"] if earlier.get("ranks") == setup.ranks.world_size else None
        torch.set_num_threads(choose_threads(self.config, subject.work(), self.job.cores, had))
        # A first batch that is large and shuffled is typical by itself.
        is_typical = self.config.data.shuffle and self.config.trainer.batch_size >= TYPICAL_SIZE
        typical_loss = 0.0 if is_typical or checkpoint else subject.typical_loss()
        files = recorder.files if setup.ranks.is_main else None
        trainer = assemble_trainer(setup, cleanup, self.stop, files, recorder.describe)
        trainer.guard.typical_loss = typical_loss
        if checkpoint:
            trainer.checkpoints.restore(checkpoint)
            check_work_is_left(start, trainer)

        recorder.begin(setup, trainer, start)
        telling.tell_of_start(self.job, setup, trainer, with_columns=checkpoint is None)
        for warning in warnings:
            log.warning(warning)
        if start.record:
            tell_of_resume(start, trainer, recorder.machine)
        self.observers[:0] = observers_for(self.job, setup, trainer, recorder, cleanup)
        self._watched = True
        trainer.observers = self.observers
        for observer in self.observers:
            observer.on_start(trainer.history.step, trainer.pace.total_steps)
        recorder.start_clock(checkpoint["train_seconds"] if checkpoint else 0.0)
        start.checkpoint = None  # as large as the model and the optimizer together
        return trainer

    def _train(self, setup: Setup, trainer: Trainer) -> tuple[str, str | None, dict[str, float]]:
        try:
            try:
                trainer.run()
            finally:
                self.recorder.stop_clock()
            test = final_scores(setup, trainer, self.recorder, self.observers)
        except Interrupted as interruption:
            return "interrupted", str(interruption), {}
        except Diverged as divergence:
            self.recorder.log_the_rest()
            if isinstance(divergence, NotFinite):
                return "diverged", explain(trainer, divergence, setup.data.locate), {}
            return "diverged", str(divergence), {}
        telling.warn_if_nothing_was_learnt(trainer)
        best = trainer.best
        early = f"Stopped early: {best.monitor} did not improve in {best.patience} evaluations."
        return "finished", early if best.out_of_patience else None, test

    def _end(
        self, trainer: Trainer, status: str, reason: str | None, test: dict[str, float]
    ) -> dict[str, Any]:
        summary = trainer.model.ranks.from_main(self.recorder.end(status, reason, test))
        self._dismiss_observers(summary)
        telling.tell_of_end(self.job, summary)
        return summary

    def _dismiss_observers(self, summary: dict[str, Any]) -> None:
        while self.observers:
            self.observers.pop(0).on_end(summary)

    def _record_failure(self, error: Exception) -> None:
        is_mistake = isinstance(error, UsageError)
        rank, reason = self.team.first_failure(reason_for(error))
        if rank == self.team.rank:
            log.debug(reason if is_mistake else "".join(traceback.format_exception(error)).rstrip())
        elif not is_mistake:
            reason = f"Rank {rank}: {reason}"
        with suppress(UsageError):  # a full disk can't take the reason either
            if self.recorder.fail(reason, is_mistake=is_mistake) and not self._watched:
                self.observers += loggers_for(self.job, self.recorder)
        self._dismiss_observers(self.recorder.summary("failed", reason))
        if rank != self.team.rank:
            raise AnotherRankFailed(rank, reason) from None
