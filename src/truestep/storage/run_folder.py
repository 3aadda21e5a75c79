"""The files of a run folder, and reading and writing them. Needs no torch."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml

from truestep.errors import UsageError
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION, migrate_record, refuse_newer_format
from truestep.utils.environment import expanded

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is several times as fast


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON object. Raise if a newer truestep wrote it."""
    content = files.read_json(path)
    refuse_newer_format(content, path)
    return content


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

    def has_trained(self) -> bool:
        return bool(self.summary().get("step")) or any(self.checkpoints.glob("*.pt"))

    def config(self, *, whole: bool = True) -> dict[str, Any]:
        """Read config.yaml. To list or compare the run, it need not be `whole`."""
        try:
            config = yaml.load(self.config_file.read_bytes(), LOADER)
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"{self.config_file} can't be read: {error}") from error
        if not (isinstance(config, dict) and config) or (whole and "trainer" not in config):
            raise UsageError(f"{self.config_file} is not the config of a truestep run.")
        return config

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.summary_file)

    def current_summary(self) -> dict[str, Any]:
        """Read the summary, corrected for a run that was killed or hasn't begun."""
        summary = self.summary()
        if not summary.get("status") and self.summary_file.exists():
            return {"step": 0, "status": "failed", "reason": f"{self.summary_file} is damaged."}
        if summary.get("status", "running") == "running" and not files.is_locked(self.path):
            began = bool(summary) or self.config_file.exists()
            reason = "It was killed before it could say so." if began else "It has not started."
            return {"step": 0} | summary | {"status": "interrupted", "reason": reason}
        return {"status": "running", "step": 0} | summary

    def record(self) -> dict[str, Any]:
        return migrate_record(read_versioned(self.record_file))

    def metrics(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in _complete_lines(self.metrics_file))

    def final_details(self) -> dict[str, Any]:
        """Read the report's details of the best checkpoint."""
        return files.read_json(self.details / "final.json")

    def step_details(self, kind: str) -> dict[int, dict[str, Any]]:
        """Read the details that an observer wrote at single steps, in order."""
        found = {
            int(path.stem): files.read_json(path) for path in self.details.glob(f"{kind}/*.json")
        }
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

    def begin(
        self, config: dict[str, Any], record: dict[str, Any], summary: dict[str, Any]
    ) -> None:
        self.write_summary(summary)
        self.write_record(record)
        # Last, because this file makes the folder a run.
        config_text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files.write_text(self.folder.config_file, config_text)

    def write_record(self, record: dict[str, Any]) -> None:
        files.write_json(self.folder.record_file, {"format_version": FORMAT_VERSION, **record})

    def drop_after(self, step: int) -> None:
        """Remove the metrics, details and report of the steps that will be done again."""
        for leftover in self.folder.path.rglob(".*.tmp"):  # of a killed `atomic_write`
            leftover.unlink(missing_ok=True)
        with files.atomic_write(self.folder.metrics_file) as file:
            for record, line in _complete_lines(self.folder.metrics_file):
                if record["step"] <= step:
                    file.write(line)
                    self.last_logged_step = record["step"]
        for path in self.folder.details.glob("*/*.json"):
            if int(path.stem) > step:
                path.unlink()
        for outdated in (self.folder.details / "final.json", self.folder.report_file):
            outdated.unlink(missing_ok=True)

    def append(self, record: Mapping[str, Any]) -> None:
        try:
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
