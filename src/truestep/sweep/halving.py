"""Successive halving: pausing trials to compare them, and going on only with the better ones."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf
from pydantic import Field

from truestep.analysis.scores import Scorer
from truestep.analysis.settings import as_overrides, grouped
from truestep.config.schema import validated
from truestep.distributed.process_group import as_on_main_rank
from truestep.errors import UsageError
from truestep.run.finish import NOT_PAUSED
from truestep.run.job import Job
from truestep.storage.run_folder import RunFolder, pause_step
from truestep.storage.runs import Trial, curves_in, replicate_keys
from truestep.sweep.coordinator import Sweep
from truestep.sweep.trial import TrialLines, say_once
from truestep.utils.console import counted, log, nearby
from truestep.utils.keys import flatten, show
from truestep.utils.options import Count, Section

# The monitored score so far, signed so that lower is better, and the loss, which decides a tie.
Standing = list[float]
UNKNOWN: Standing = []  # the trial ran past a pause unscored, as in an earlier grid, so it goes on
END = 1.0  # as a share of a trial's updates


class HalvingSettings(Section):
    pauses: list[Annotated[float, Field(gt=0, lt=1)]]
    keep: Annotated[float, Field(gt=0, le=1)]
    finalists: Count


def sweeper_settings(kind: type[HalvingSettings], node: DictConfig) -> Any:
    """Check the keys under `hydra.sweeper`, and return them as `kind`."""
    plain: Any = OmegaConf.to_container(node, resolve=False)
    values = {key: value for key, value in plain.items() if key not in ("_target_", "params")}
    if unknown := [key for key in values if key not in kind.model_fields]:
        raise UsageError(f"This sweeper has no key hydra.sweeper.{unknown[0]}.")
    settings = validated(kind, values, "hydra.sweeper.", {})
    if settings.pauses != sorted(set(settings.pauses)):
        raise UsageError(f"hydra.sweeper.pauses={show(settings.pauses)} must rise.")
    return settings


@dataclass(eq=False)
class Candidate:
    """A setting. Its first trial runs in every round, and the others only if it is a finalist."""

    jobs: list[Job]
    standings: dict[float, Standing] = field(default_factory=dict)  # by share of the run
    results: list[Standing] = field(default_factory=list)  # of the trials that have finished
    is_broken: bool = False  # one of its trials diverged, failed or was ruined


class Halving:
    """Races settings through the pauses, and spends more seeds on the finalists."""

    def __init__(self, sweep: Sweep, settings: HalvingSettings) -> None:
        self.candidates: list[Candidate] = []
        self._sweep, self._settings = sweep, settings
        self._has_warned = False

    def race(self, entrants: Sequence[Candidate]) -> None:
        """Run the entrants' first trials from pause to pause, while they are among the better ones.

        Their rivals are all that have come as far, in earlier calls too.
        """
        self.candidates += entrants
        # The report ranks the settings that have finished on all of these.
        seeds = [{_as_trial(job).replicate for job in one.jobs} for one in self.candidates]
        shared = set.intersection(*seeds) if seeds else ()
        self._sweep.early_stopping["seeds"] = sorted(map(list, shared))
        for share in [*self._settings.pauses, END]:
            self._advance(entrants, share)
            rivals = self._ranked_at(share)
            kept = rivals[: self._number_to_keep(len(rivals))]
            unscored = [one for one in entrants if not (one.is_broken or share in one.standings)]
            entrants = [entrant for entrant in entrants if entrant in kept + unscored]

    def _number_to_keep(self, rivals: int) -> int:
        fewest = min(self._settings.finalists, math.ceil(len(self.candidates) / 2))
        return max(fewest, math.ceil(self._settings.keep * rivals - 1e-9))

    def _ranked_at(self, share: float) -> list[Candidate]:
        there = [candidate for candidate in self.candidates if share in candidate.standings]
        return sorted(there, key=lambda candidate: candidate.standings[share])

    def _advance(self, entrants: Sequence[Candidate], share: float) -> None:
        """Run the entrants' first trials to this share of their updates."""
        goal = "their end" if share == END else f"{share * 100:g}% of their updates"
        due = [(entrant, entrant.jobs[0]) for entrant in entrants]
        self._run_round(due, share, f"{counted(len(due), 'setting')} to {goal}:")

    def run_finals(self) -> None:
        """Run the finalists' other seeds. If none stays stable, the next best get their turn."""
        while True:
            finalists = [one for one in self._ranked_at(END) if not one.is_broken]
            if self._run_other_seeds(finalists[: self._settings.finalists]):
                return
            shares = [END, *reversed(self._settings.pauses)]
            by_progress = dict.fromkeys(one for share in shares for one in self._ranked_at(share))
            left = [one for one in by_progress if not one.is_broken]
            if not left:
                return
            self._advance([c for c in left[: self._settings.finalists] if not c.results], END)

    def _run_other_seeds(self, finalists: list[Candidate]) -> bool:
        """Run a second seed of all, and the rest of the better ones. Return whether one is left."""
        for until in (2, None):
            due = [(one, job) for one in finalists for job in one.jobs[len(one.results) : until]]
            self._run_round(due, END, f"{counted(len(finalists), 'finalist')} on more seeds:")
            stable = _by_mean_result(finalists)
            finalists = stable[: max(2, math.ceil(self._settings.keep * len(stable)))]
        return bool(finalists)

    def run_challengers(self) -> None:
        """Give a setting further seeds while its mean beats that of the best one with all seeds.

        The finalists may have suited only the first seed.
        """
        while True:
            ranked = _by_mean_result(self.candidates)[: self._settings.finalists]
            ahead = takewhile(lambda one: len(one.results) < len(one.jobs), ranked)
            due = [(one, one.jobs[len(one.results)]) for one in ahead]
            if not due:
                return
            self._run_round(due, END, f"{counted(len(due), 'challenger')} on another seed:")

    def _run_round(self, due: list[tuple[Candidate, Job]], share: float, text: str) -> None:
        """Run these trials to this share of their updates, and record how they stand."""
        if not (jobs := [job for _, job in due]):
            return
        self._sweep.lines = TrialLines(len(jobs))
        say_once(text)
        summaries = self._sweep.run_round(jobs, None if share == END else share)
        unpaused = [job for job in jobs if _cannot_resume(summaries[job.folder])]
        if unpaused and share < END and not self._has_warned:
            self._has_warned = True
            cause = nearby(RunFolder(unpaused[0].folder).log_file(0))
            log.warning(f"{unpaused[0].label}: {NOT_PAUSED} See {cause} for the cause.")
        rule = self._sweep.racing_rule
        standings = [_standing_at(job, summaries[job.folder], share, rule) for job in jobs]
        for (candidate, job), standing in zip(due, as_on_main_rank(standings), strict=True):
            if standing is None:
                candidate.is_broken = True
            elif standing != UNKNOWN:
                if job is candidate.jobs[0]:
                    candidate.standings[share] = standing
                if share == END:
                    candidate.results.append(standing)


def _cannot_resume(summary: dict[str, Any]) -> bool:
    return summary.get("guarantees", {}).get("resumable", {}).get("status") == "limited"


def _standing_at(job: Job, summary: dict[str, Any], share: float, rule: Any) -> Standing | None:
    """Return how a trial stood after this share of its updates, or None if it had broken."""
    is_broken = summary["status"] in ("diverged", "failed")
    if not summary.get("total_steps") or (is_broken and share == END):
        return None
    folder, monitor = RunFolder(job.folder), str(job.config.trainer.monitor)
    step = pause_step(share, summary["total_steps"])
    at_pause = folder.step_details("pauses").get(step) if share < END else None
    if summary["status"] == "failed" or (is_broken and not at_pause and summary["step"] <= step):
        return None
    # Only what was logged up to here counts, so that a later look decides the same.
    lines = {line["step"]: line for line in folder.metrics() if line["step"] <= step}
    if at_pause:
        lines[step] = lines.get(step, {}) | at_pause | {"step": step}
    elif summary["step"] > step and monitor not in lines.get(step, {}):
        return UNKNOWN
    trial = _as_trial(job)
    trial.summary["first_loss"], trial.curves = summary.get("first_loss"), curves_in(lines.values())
    scorer = Scorer(monitor, job.config.trainer.chosen_monitor_mode(), rule)
    is_ruined = share == END and rule != "luckiest" and scorer.ruin_of(trial)
    if is_ruined or monitor not in trial.curves:
        return None
    if rule in ("best", "luckiest"):
        losses, scores = trial.logged("val/loss"), trial.logged(monitor).items()
        return min([scorer.sign * score, losses.get(at, 0.0)] for at, score in scores)
    span = scorer.span_of(trial, [])
    score, loss = (scorer.read(trial, key, span, is_alone=True) for key in (monitor, "val/loss"))
    return [scorer.sign * (score or 0.0), loss or 0.0]


def _by_mean_result(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort the candidates that have finished a trial, and broken in none."""
    stable = [one for one in candidates if one.results and not one.is_broken]
    return sorted(
        stable, key=lambda one: list(map(statistics.fmean, zip(*one.results, strict=True)))
    )


def _as_trial(job: Job) -> Trial:
    config = flatten(job.config.plain())
    return Trial(job.label, RunFolder(job.folder), job.overrides, {"status": "planned"}, config, {})


def _typed_setting(trial: Trial) -> dict[str, str]:
    averaged = replicate_keys(trial.has_folds)
    return {key: value for key, value in trial.typed_values.items() if key not in averaged}


def run_halving(sweep: Sweep, jobs: list[Job], settings: HalvingSettings) -> None:
    by_trial = {_as_trial(job): job for job in {job.folder: job for job in jobs}.values()}
    sweep.early_stopping = {"sweeper": "halving", "score": sweep.racing_rule}
    by = sweep.axes.by
    for condition, trials in grouped(by_trial, lambda trial: {key: trial.value(key) for key in by}):
        if condition:
            say_once(f"At {as_overrides(condition)}:")
        settings_of_it = [own for _, own in grouped(trials, _typed_setting)]
        halving = Halving(sweep, settings)
        halving.race([Candidate([by_trial[trial] for trial in own]) for own in settings_of_it])
        halving.run_finals()
