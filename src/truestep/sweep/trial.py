"""One trial of a sweep, wherever it runs: its name, its outcome and its line of progress."""

import gc
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.errors import AnotherRankFailed, UsageError, listed, reason_for
from truestep.run.hydra_job import run_hydra_job
from truestep.run.job import Job
from truestep.storage.code.code_copy import CodeCopy, latest_copy, manifests_in
from truestep.storage.code.meaning import digest
from truestep.storage.files import read_json
from truestep.storage.migrate import (
    FORMAT_VERSION,
    overrides_for_a_further_trial,
    rules_for_a_rerun,
    trial_identities,
)
from truestep.storage.run_folder import RunFolder, RunWriter, first_start, pause_step
from truestep.storage.runs import SweepFolder
from truestep.utils.concealing import holds_only_a_secret, masked
from truestep.utils.console import nearby, number, say
from truestep.utils.environment import is_main_rank
from truestep.utils.keys import flatten
from truestep.utils.options import OnResume
from truestep.utils.signals import StopRequest

if TYPE_CHECKING:
    from truestep.config.schema import Config

LONGEST_NAME = 120

Outcomes = Iterator[tuple[Job, dict[str, Any]]]  # each job with its summary, as they end


def say_once(text: str) -> None:
    """Print on the main rank only."""
    if is_main_rank():
        say(text)


@contextmanager
def naming_trial(label: str) -> Iterator[None]:
    """Add to a refusal which trial it is about."""
    try:
        yield
    except UsageError as mistake:
        trial = label or "as typed"
        raise UsageError(f"{mistake}\nThat is in the trial {trial}; none was started.") from None


@cache
def _freeze_the_libraries() -> None:
    """Freeze the objects that outlive the first trial, or each `gc.collect` would take 0.2 s."""
    gc.freeze()


def run_trial(job: Job, stop: StopRequest) -> dict[str, Any]:
    """Run a trial, and return its summary. Its failure is a result, not the sweep's end."""
    try:
        return run_hydra_job(job, stop)
    except Exception as error:
        rank = error.rank if isinstance(error, AnotherRankFailed) else 0
        from truestep.utils.devices import has_ruined_the_device  # which needs torch

        failure = {"status": "failed", "reason": reason_for(error), "failed_rank": rank}
        return failure | {"ruined_device": has_ruined_the_device(error)}
    finally:
        gc.collect()  # models and figures are full of cycles, and the next trial needs the room
        _freeze_the_libraries()


def has_reached(summary: dict[str, Any], pause_at: float | None) -> bool:
    """Return whether a trial has ended, or has paused at this share of its updates or later."""
    if summary.get("status") == "stopped" and pause_at is not None:
        return summary["step"] >= pause_step(pause_at, summary["total_steps"])
    return summary.get("status") in ("finished", "diverged")


def record_lost(trial: Path, pause_at: float | None, reason: str) -> dict[str, Any]:
    """Return the summary of a trial whose process has ended. With no outcome, it has failed."""
    folder = RunFolder(trial)
    summary = folder.summary()
    is_cut_short = summary.get("status") in ("failed", "interrupted")
    if not (is_cut_short or has_reached(summary, pause_at)):  # an earlier pause is no outcome
        empty = {"format_version": FORMAT_VERSION, "step": 0, "last": {}, "best": {}, "test": {}}
        summary = empty | summary | {"status": "failed", "reason": reason}
        RunWriter(folder).write_summary(summary)
        with folder.log_file(0).open("a", encoding="utf-8") as log:
            print(reason, file=log)
    return summary


class TrialLines:
    """Prints a line for each trial of a round. A sweeper that chooses as it goes has no `total`."""

    def __init__(self, total: int | None = None) -> None:
        self._total = total
        self._began = time.monotonic()
        self._done = self._trained = 0

    def show(self, job: Job, summary: dict[str, Any]) -> None:
        self._done += 1
        status = "paused" if summary["status"] == "stopped" else summary["status"]
        if summary.get("skipped"):
            status += " earlier"
        else:
            self._trained += 1
        say_once(
            f"{self._progress_text()} {job.label}  {status}, {_describe_outcome(job, summary)}"
        )

    def _progress_text(self) -> str:
        if self._total is None:
            return f"[{self._done}]"
        count = f"{self._done:>{len(str(self._total))}}/{self._total}"
        if not self._trained:
            return f"[{count}]"
        each = (time.monotonic() - self._began) / self._trained
        minutes, seconds = divmod(round(each * (self._total - self._done)), 60)
        return f"[{count}, {minutes}:{seconds:02} left]"


def _describe_outcome(job: Job, summary: dict[str, Any]) -> str:
    if summary["status"] == "finished" and (monitor := job.config.trainer.monitor):
        return f"best {monitor} {number((summary.get('best') or {}).get(monitor))}"
    if summary["status"] == "failed":
        log = nearby(RunFolder(job.folder).log_file(summary.get("failed_rank", 0)))
        return f"{str(summary['reason']).splitlines()[0][:200]}  (see {log})"
    if summary["status"] == "stopped":
        return str(summary["reason"]).replace("At", "at", 1).removesuffix(".")
    return f"at step {summary.get('step', 0):,}"


class EarlierTrials:
    """The trials that a sweep holds already. Further ones must be comparable with them."""

    def __init__(self, sweep: SweepFolder) -> None:
        folders = {name: RunFolder(sweep.path / name) for name in sweep.plan()["trials"]}
        self.records = {name: read_json(folder.record_file) for name, folder in folders.items()}
        self._trained = []
        for folder in folders.values():
            with suppress(UsageError):  # a damaged trial says so when its turn comes
                if folder.has_trained():
                    self._trained.append((folder.record(), folder.config()))
        rules = [rules_for_a_rerun(record) for record, _ in self._trained]
        self.reading_rules = min(rules, key=lambda one: one.version, default=None)

    def overrides_for(self, optimizer: Mapping[str, Any]) -> list[str]:
        return overrides_for_a_further_trial(optimizer, self._trained)


class TrialNames:
    """Names trials' folders by their swept values and a digest of their configs."""

    def __init__(self, earlier: EarlierTrials) -> None:
        self._by_digest = {name.rpartition("-")[2]: name for name in earlier.records}
        self._records = list(earlier.records.values())
        began = {first_start(record).get("directory", "") for record in self._records}
        self._earlier_directories = sorted(began - {"", str(Path.cwd())})

    def name_of(self, config: "Config", values: dict[str, Any], expressions: dict[str, Any]) -> str:
        """Return a name. Keys that follow the folder or the clock count by their `expressions`."""
        # Without defaults, so that a key that a later release adds renames no trial.
        flat = flatten(config.model_dump(by_alias=True, exclude_defaults=True))
        identity = {}
        for key, value in flat.items():
            is_swept = key in values or key.partition(".")[0] in values
            if value != {} and (is_swept or config.on_resume(key) != OnResume.FREE):
                identity[key] = value
        known_as = trial_identities(identity, expressions, self._records)
        # Only a swept secret tells trials apart.
        kept = {k: v for k, v in identity.items() if k in values or not holds_only_a_secret(k, v)}
        identity = {key: value if key in values else masked(value) for key, value in kept.items()}
        known_as.insert(0, identity | expressions)
        movable = [key for key in identity if config.on_resume(key) == OnResume.MOVED]
        for directory in self._earlier_directories:  # the checkout has moved, with its data
            then = {key: _as_seen_from(directory, identity[key]) for key in movable}
            known_as.append(identity | then | expressions)
        digests = [digest(json.dumps(one, sort_keys=True))[:8] for one in known_as]
        for one in digests:
            if one in self._by_digest:
                return self._by_digest[one]
        words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:LONGEST_NAME] or "trial"
        return self._by_digest.setdefault(digests[0], f"{readable}-{digests[0]}")


def refuse_shared_folders(jobs: Sequence[Job]) -> None:
    """Raise if the user's `hydra.sweep.subdir` gives two configs the same folder."""
    from truestep.config.schema import changes_between  # which needs torch

    holders: dict[Path, dict[str, Any]] = {}
    for job in jobs:
        folder = RunFolder(job.folder)
        if job.folder not in holders:
            has_trained = folder.holds_run() and folder.summary().get("step")
            holders[job.folder] = folder.config() if has_trained else job.config.plain()
        changes = changes_between(holders[job.folder], job.config, job.incidental)
        if different := [change for change in changes if change.rule != OnResume.FREE]:
            raise UsageError(
                f"hydra.sweep.subdir gives {job.shown} to two configs ({listed(different)}). "
                "Leave it out, or name folders by their values: ${hydra.job.override_dirname}."
            )


def _as_seen_from(directory: str, path: Any) -> Any:
    """Return where a path in the working directory was when the checkout lay in `directory`."""
    is_here = isinstance(path, str) and Path(path).is_relative_to(Path.cwd())
    return str(directory / Path(path).relative_to(Path.cwd())) if is_here else path


def with_unforeseen_modules(code: CodeCopy, trial: Path) -> CodeCopy:
    """Add the modules that only running this trial revealed, if it ran this code."""
    names = {name for manifest in manifests_in(trial)[-1:] for name in manifest.get("files", {})}
    own = latest_copy(trial) if names - code.files.keys() else None
    return code.extended(own) if own and not code.differing_files(own) else code
