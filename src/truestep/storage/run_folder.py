"""The files of a run folder, and reading and writing them. Needs no torch."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml

from truestep.errors import UsageError, listed
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION, migrate_record, refuse_newer_format
from truestep.utils.concealing import conceal
from truestep.utils.environment import expanded

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is several times as fast
FIGURES = re.compile(  # the names of the figures on the pages of runs and sweeps
    r"(loss|term|metrics?|learning_rate|gradient_norm|confusion_matrix|precision_recall|layers"
    r"|decision_regions|(predicted_)?against(_actual)?|profile|heat_map|clipped_updates|budget"
    r"|stops|(training|validation)_curves)(_\d+)?\.png"
)
# All that a run or a sweep may replace or delete in its folder.
OWN_FILES = re.compile(
    r"config\.yaml|metrics\.jsonl|(summary|run|sweep)\.json|split\.npz|report\.html|sweep\.csv"
    r"|multirun\.yaml|slurm\.(json|log)"
    r"|checkpoints/(last|previous|best|(step|best-at|best-until)-\d+)\.pt"
    r"|details/(final|plane|profile|branches|(samples|regions|layers|pauses|spikes)/\d+)\.json"
    rf"|code(-\d+)?/.+|profile/trace\.json|{FIGURES.pattern}"
)


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON object. Raise if a newer truestep wrote it."""
    content = files.read_json(path)
    refuse_newer_format(content, path)
    return content


def is_truesteps(marker: Path) -> bool:
    """Tell whether truestep wrote this summary.json, run.json or sweep.json."""
    content = files.read_json(marker)
    return "format_version" in content and not {"status", "starts", "swept"}.isdisjoint(content)


def _files_in(folder: Path) -> Iterator[str]:
    """Yield the files in a folder, and in those of its subfolders that truestep writes to."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        is_own = re.fullmatch(r"checkpoints|details|profile|code(-\d+)?", entry.name)
        for path in entry.rglob("*") if is_own and entry.is_dir() else [entry]:
            if not path.is_dir():
                yield path.relative_to(folder).as_posix()


def files_with_own_names(folder: Path) -> list[str]:
    return sorted(filter(OWN_FILES.fullmatch, _files_in(folder)))


def refuse_foreign_files(folder: Path, foreign: list[str], key: str) -> None:
    """Raise if there are such files in a folder that truestep has never written."""
    if foreign:
        raise UsageError(
            f"{folder} holds files that truestep didn't write, and might overwrite: "
            f"{listed(foreign, 5)}. Choose another {key}, or move them away."
        )


def began_in_fit(record: Mapping[str, Any]) -> bool:
    return first_start(record).get("command") == "truestep.fit"


def first_start(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a run.json says of the run's first start, or {} if that is lost."""
    return (record.get("starts") or [{}])[0]


def pause_step(share: float, total_steps: int) -> int:
    """Return the step at which a trial has done this share of its updates."""
    return max(1, round(share * total_steps))


class RunFolder:
    """Reads a run folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.summary_file = path / "summary.json"
        self.record_file = path / "run.json"  # commands, code, libraries, data, changes on resume
        self.split_file = path / "split.npz"
        self.checkpoints = path / "checkpoints"
        self.details = path / "details"  # the numbers behind the report's figures
        self.report_file = path / "report.html"

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """Open the run that a user named, by its folder or by a checkpoint in it."""
        path = expanded(path)
        if path.is_file() and path.parent.name == "checkpoints":
            path = path.parent.parent
        folder = cls(path)
        if not folder.holds_run():
            what = "holds no config.yaml" if path.exists() else "does not exist"
            if (path / "sweep.json").exists():
                what = "is a sweep; name one of the trials in it"
            raise UsageError(f"{path} is not a run folder: it {what}.")
        return folder

    def log_file(self, rank: int) -> Path:
        return self.path / f"rank{rank}.log"

    def holds_run(self) -> bool:
        """Tell whether a run was started here. Raise if it has a newer format."""
        self.summary()
        self.record()
        return self.config_file.is_file()

    def is_truesteps(self) -> bool:
        return is_truesteps(self.summary_file) or is_truesteps(self.record_file)

    def figures(self) -> list[Path]:
        return sorted(path for path in self.path.glob("*.png") if FIGURES.fullmatch(path.name))

    def kept_checkpoints(self) -> dict[int, Path]:
        """Return the files of checkpoint.keep_every and of branch points, in their steps' order."""
        paths = self.checkpoints.glob("step-*.pt")
        return dict(sorted((int(p.stem[5:]), p) for p in paths if p.stem[5:].isdecimal()))

    def has_trained(self) -> bool:
        saved = (self.checkpoints / f"{name}.pt" for name in ("last", "previous", "best"))
        return bool(self.summary().get("step")) or any(map(Path.exists, saved))

    def config(self, *, whole: bool = True) -> dict[str, Any]:
        """Read config.yaml. To list or compare the run, it need not be `whole`."""
        try:
            config = yaml.load(self.config_file.read_bytes(), LOADER)
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"{self.config_file} can't be read: {error}") from error
        if not (isinstance(config, dict) and config) or (whole and "trainer" not in config):
            raise UsageError(f"{self.config_file} is not the config of a truestep run.")
        return conceal(config)  # an older run holds its secrets as they were given

    def with_moved_paths(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return a saved config, with the data where it is now if it moved with the checkout."""
        began, data = first_start(self.record()).get("directory"), dict(config.get("data") or {})
        for key in ("path", "val_path", "test_path"):
            old = Path(data[key]) if isinstance(data.get(key), str) else None
            if began and old and old.is_relative_to(began) and not old.exists():
                places = (*self.path.absolute().parents, Path.cwd())
                moved = (place / old.relative_to(began) for place in places)
                data[key] = str(next(filter(Path.exists, moved), old))
        return config | {"data": data}

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.summary_file)

    def current_summary(self) -> dict[str, Any]:
        """Read the summary, corrected for a run that was killed or hasn't begun."""
        summary = self.summary()
        if not summary.get("status") and self.summary_file.exists():
            return {"step": 0, "status": "failed", "reason": f"{self.summary_file} is damaged."}
        if summary.get("status", "running") == "running" and not files.is_locked(self.path):
            if not (summary or self.config_file.exists()):
                return {"step": 0, "status": "waiting", "reason": "It has not started."}
            reason = "It was killed before it could say so."
            return {"step": 0} | summary | {"status": "interrupted", "reason": reason}
        return {"status": "running", "step": 0} | summary

    def record(self) -> dict[str, Any]:
        return migrate_record(read_versioned(self.record_file))

    def metrics(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in _complete_lines(self.metrics_file))

    def final_details(self) -> dict[str, Any]:
        """Read the report's details of the best checkpoint."""
        return files.read_json(self.details / "final.json")

    def branch_details(self) -> dict[str, Any]:
        """Read what a trial of a branching sweep has found out about its family."""
        return files.read_json(self.details / "branches.json")

    def step_details(self, kind: str) -> dict[int, dict[str, Any]]:
        """Read the details that an observer wrote at single steps, in order."""
        paths = [path for path in self.details.glob(f"{kind}/*.json") if path.stem.isdigit()]
        found = {int(path.stem): files.read_json(path) for path in paths}
        return {step: found[step] for step in sorted(found) if found[step]}


def _complete_lines(path: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Yield each record of a metrics file with its line, except those that a kill cut short."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, line


class RunWriter:
    """Writes a run folder, except for its checkpoints."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.last_logged_step = 0
        self._metrics: IO[bytes] | None = None

    def claim(self, summary: dict[str, Any]) -> None:
        """Write the summary, which marks the folder as truestep's. It must be the first file."""
        for path in (self.folder.summary_file, self.folder.record_file):
            if path.is_file() and not files.read_json(path):
                files.set_aside(path)
        self.write_summary(summary)

    def begin(self, config: dict[str, Any], record: dict[str, Any]) -> None:
        self.write_record(record)
        # Last, because this file makes the folder a run.
        config_text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        with files.atomic_write(self.folder.config_file) as file:  # its secrets are references
            file.write(config_text.encode(errors="replace"))

    def write_record(self, record: dict[str, Any]) -> None:
        files.write_json(self.folder.record_file, {"format_version": FORMAT_VERSION, **record})

    def inherit(self, parent: RunFolder) -> None:
        """Copy another run's metrics and its details of single steps. `drop_after` must follow."""
        details = parent.details.glob("*/*.json")
        for path in [parent.metrics_file, *(one for one in details if one.parent.name != "pauses")]:
            own = self.folder.path / path.relative_to(parent.path)
            if path.is_file():
                with path.open("rb") as original, files.atomic_write(own, durable=False) as file:
                    shutil.copyfileobj(original, file)

    def drop_after(self, step: int, *, is_open: bool) -> None:
        """Remove the metrics, details and report of the steps that will be done again.

        An open step has had its update, but will be evaluated and logged again.
        """
        closed = step - is_open
        for name in list(_files_in(self.folder.path)):
            parent, slash, last = name.rpartition("/")
            temporary = files.TEMPORARY.fullmatch(last)  # of an `atomic_write` that was killed
            is_leftover = temporary and OWN_FILES.fullmatch(parent + slash + temporary[1])
            is_detail = name.startswith("details/") and OWN_FILES.fullmatch(name)
            kept = step if parent == "details/spikes" else closed
            is_later = is_detail and last[0].isdigit() and int(last.partition(".")[0]) > kept
            if is_leftover or is_later:
                (self.folder.path / name).unlink(missing_ok=True)
        with files.atomic_write(self.folder.metrics_file) as file:
            for record, line in _complete_lines(self.folder.metrics_file):
                if record["step"] <= closed:
                    file.write(line)
                    self.last_logged_step = record["step"]
        for outdated in (self.folder.details / "final.json", self.folder.report_file):
            outdated.unlink(missing_ok=True)

    def append(self, record: Mapping[str, Any]) -> None:
        try:
            files.refuse_if_moved(self.folder.metrics_file)
            if self._metrics is None:
                self._metrics = self.folder.metrics_file.open("ab")
            self._metrics.write(files.strict_json(record).encode() + b"\n")
            self._metrics.flush()
            self.last_logged_step = record["step"]
        except OSError as error:
            raise files.WriteFailed(self.folder.metrics_file, error) from error

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_json(self.folder.summary_file, summary)

    def write_split(self, rows: Mapping[str, Any]) -> None:
        with files.atomic_write(self.folder.split_file) as file:
            narrow: dict[str, Any] = {name: ids.astype(np.uint32) for name, ids in rows.items()}
            np.savez(file, **narrow)

    def write_details(self, name: str, details: dict[str, Any]) -> None:
        files.write_json(self.folder.details / f"{name}.json", details, durable=False, indent=None)

    def close(self) -> None:
        if self._metrics is not None:
            metrics, self._metrics = self._metrics, None
            with suppress(OSError):  # each line was flushed, so a failure is known already
                metrics.close()
