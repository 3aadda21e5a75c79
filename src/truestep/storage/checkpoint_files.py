"""The checkpoint files of a run.

`previous.pt` is the `last.pt` before this one. A resume goes back to one of the two, and needs the
best checkpoint as it was then: `best-at-STEP.pt` keeps that after `best.pt` has moved on.
`step-STEP.pt` stays for good, and so does its best checkpoint, as `best-until-STEP.pt`.
No file is replaced or deleted before its successor is on the disk. A damaged one is only renamed.
"""

import errno
import math
import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from truestep.errors import UsageError, listed
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION, migrate_checkpoint, refuse_newer_format
from truestep.storage.run_folder import RunFolder
from truestep.storage.state_dicts import load_mapped
from truestep.task import Progress
from truestep.utils.console import log
from truestep.utils.environment import expanded


class DamagedCheckpoint(UsageError):
    """A file that can't be read as a checkpoint."""


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Memory-map a checkpoint or a state dict. Never unpickle code."""
    try:
        try:
            content = _load(path)
        except Exception:  # zipfile and torch report some read errors as damage
            content = _load(path)
    except DamagedCheckpoint:
        raise
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} does not exist.") from None
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"{path} is damaged, or holds more than tensors and plain values. "
            "Loading objects could run code, so it is refused; save model.state_dict() instead."
        ) from error
    except Exception as error:  # damage can surface as nearly any exception
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a bad offset
            raise files.ReadFailed(path, error) from error
        reason = str(error).split(". ")[0] or type(error).__name__
        raise DamagedCheckpoint(f"{path} is damaged ({reason}).") from error
    if not isinstance(content, dict):
        raise DamagedCheckpoint(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    refuse_newer_format(content, path)
    return content


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(2)
    if len(start) == 2 and not start.startswith((b"PK", b"\x80")):  # a zip, or a pickle
        raise DamagedCheckpoint(
            f"{path} is not a checkpoint: torch.save didn't write it, or its beginning is "
            "damaged. Name a run folder, or a .pt file with a state dict."
        )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # torch.load doesn't check its own checksums, so a flipped bit would pass.
            if any(member.CRC for member in members) and archive.testzip():
                raise ValueError("a checksum doesn't match")
        if all(member.compress_type == zipfile.ZIP_STORED for member in members):
            return load_mapped(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def read_run_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(path)
    if not {"format_version", "step", "config", "model_state_dict"} <= checkpoint.keys():
        raise DamagedCheckpoint(f"{path} is not a truestep checkpoint.")
    return migrate_checkpoint(checkpoint)


def find_checkpoint(run: Path, which: str | None = None) -> Path:
    """Return a run's `best` or `last` file, by default the best there is. `run` may be a file."""
    if expanded(run).is_file() and which is None:
        return expanded(run)
    folder = RunFolder.open(run)
    paths = [folder.checkpoints / f"{name}.pt" for name in ([which] if which else ["best", "last"])]
    found = [path for path in paths if path.exists()]
    if not found:
        raise UsageError(f"{folder.path} has no {which or 'saved'} checkpoint.")
    if found[0] != paths[0]:
        log.warning(f"{folder.path} has no best checkpoint, so the last one is used.")
    return found[0]


def folder_of(checkpoint: Path) -> Path | None:
    """Return the run folder that a checkpoint lies in, unless it was taken out of that."""
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


def run_around(checkpoint: Path) -> RunFolder:
    """Return a checkpoint's run folder. One that was taken out of it stands for an empty folder."""
    return RunFolder(folder_of(checkpoint) or checkpoint)


def checkpoint_to_fork(named: Path) -> Path:
    """Return the file that `fork=` names, which for a run folder is its last checkpoint."""
    if not named.exists() and (run := folder_of(named)) and RunFolder(run).holds_run():
        there = RunFolder(run).kept_checkpoints().values()
        kept = listed([path.name for path in there], 12) or "none; checkpoint.keep_every keeps some"
        raise UsageError(f"fork: {named} does not exist. That run has kept {kept}.")
    return find_checkpoint(named, None if named.is_file() else "last")


def scored_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the weights that evaluation used: the EMA, if there is one."""
    return checkpoint.get("ema_state_dict") or checkpoint["model_state_dict"]


def progress_of(checkpoint: dict[str, Any]) -> Progress:
    """Return a checkpoint's step and epoch, and the run's length at that time."""
    epoch = checkpoint.get("history_state_dict", {}).get("epoch", 0)
    return Progress(checkpoint["step"], checkpoint["total_steps"], epoch)


class CheckpointFiles:
    """Finds, writes and rotates a run's checkpoints."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.last = folder.checkpoints / "last.pt"
        self.previous = folder.checkpoints / "previous.pt"
        self.best = folder.checkpoints / "best.pt"
        self._last_step: int | None = None  # None while last.pt is missing or damaged
        self._best_step: int | None = None
        self._best_of_last: int | None = None  # the best step when last.pt was saved

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """Read the checkpoint to resume from, if one was ever written. Change nothing."""
        problems = []
        kept = reversed(self._folder.kept_checkpoints().values())
        for path in (self.last, self.previous, *kept, self.best):
            if not path.exists():
                continue
            try:
                checkpoint = read_run_checkpoint(path)
            except DamagedCheckpoint as damage:
                problems.append(str(damage))
                continue
            if problems or path not in (self.last, self.best):
                problem = problems[0] if problems else f"{self.last} is missing."
                log.warning(f"{problem} Falling back to {path.name}, step {checkpoint['step']}.")
            return path, checkpoint
        if problems:
            raise UsageError(
                f"{' '.join(problems)} No whole checkpoint is left to resume from. "
                "Remove the damaged files to start over, or begin a new run with init_from."
            )
        return None

    def go_back_to(self, source: Path, step: int, best_step: int | None) -> None:
        """Make last.pt and best.pt what they were when `source` was saved."""
        if source != self.last:
            for path in (self.last,) if source == self.previous else (self.last, self.previous):
                _step_of(path)  # which sets it aside
            files.duplicate(source, self.last)
        self._last_step, self._best_step, self._best_of_last = step, best_step, best_step
        found = _step_of(self.best)
        if found is not None and found != best_step:
            files.duplicate(self.best, self._best_at(found))  # until training has come that far
        if best_step in (None, found):
            return
        if earlier := self.best_of(self.last, step, best_step):
            files.duplicate(earlier, self.best)
        else:
            log.warning(f"The best checkpoint, of step {best_step}, is lost or damaged.")
            self.best.unlink(missing_ok=True)  # it is of another step, and was kept above
            self._best_step = None

    def best_of(self, source: Path, step: int, best_step: int | None) -> Path | None:
        """Find the file of what was the best checkpoint when `source` was saved. Change nothing."""
        if best_step == step:
            return source
        for path in (self._best_at(best_step), self._best_until(step), self.best):
            with suppress(DamagedCheckpoint):
                if path.exists() and read_run_checkpoint(path)["step"] == best_step:
                    return path
        return None

    def adopt_best(self, state: dict[str, Any]) -> None:
        """Save another run's best checkpoint where `go_back_to` finds it, and no resume does."""
        _write(self._best_at(state["step"]), state)

    def save_last(self, state: dict[str, Any], best_step: int | None, *, keep: bool) -> None:
        self._sync_metrics()
        is_newer = self._last_step not in (None, state["step"])
        if is_newer:
            files.duplicate(self.last, self.previous)
        if keep:
            files.duplicate(self._keep(state, best_step), self.last)
        else:
            _write(self.last, state)
        for path in self._folder.checkpoints.glob("best-at-*.pt") if is_newer else ():
            kept = int(path.stem[8:]) if re.fullmatch(r"best-at-\d+", path.stem) else math.inf
            if kept <= state["step"] and kept not in (self._best_of_last, best_step):
                path.unlink()
        self._last_step, self._best_of_last = state["step"], best_step

    def _keep(self, state: dict[str, Any], best_step: int | None) -> Path:
        """Write a checkpoint that stays, beside the best one so far, which a fork needs too."""
        step = state["step"]
        best = self.best if best_step == self._best_step else self._best_at(best_step)
        if best_step not in (None, step) and best.exists():
            files.duplicate(best, self._best_until(step))
        _write(path := self._folder.checkpoints / f"step-{step}.pt", state)
        return path

    def save_best(self, state: dict[str, Any]) -> None:
        self._sync_metrics()
        is_needed = self._best_step is not None and self._best_step == self._best_of_last
        if is_needed and self.best.exists():
            files.duplicate(self.best, self._best_at(self._best_step))
        _write(self.best, state)
        self._best_step = state["step"]

    def _sync_metrics(self) -> None:
        """Flush the log to the disk, since a checkpoint must never be ahead of its lines."""
        try:
            if self._folder.metrics_file.exists():
                files.sync(self._folder.metrics_file)
        except OSError as error:
            raise files.WriteFailed(self._folder.metrics_file, error) from error

    def _best_at(self, step: int | None) -> Path:
        return self._folder.checkpoints / f"best-at-{step}.pt"

    def _best_until(self, step: int) -> Path:
        return self._folder.checkpoints / f"best-until-{step}.pt"


def _step_of(path: Path) -> int | None:
    """Return a checkpoint's step, or None if there is none. A damaged file is set aside."""
    if not path.exists():
        return None
    try:
        return read_run_checkpoint(path)["step"]
    except DamagedCheckpoint:
        files.set_aside(path)
        return None


def _write(path: Path, state: dict[str, Any]) -> None:
    with files.atomic_write(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **state}, file)
        except RuntimeError as error:  # torch's writer hides the system's error behind its own
            raise files.WriteFailed(path, error.__context__ or error) from error
