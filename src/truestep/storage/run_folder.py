"""The names in a run folder, and reading one. Needs no torch."""

import json
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from truestep.environment import expanded
from truestep.errors import UsageError
from truestep.storage.files import read_json
from truestep.storage.lock import is_locked

FORMAT_VERSION = 1
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def check_format(content: dict[str, Any], source: Path) -> None:
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UsageError(
            f"{source} has format_version {version}, from a newer truestep; "
            f"this one reads up to {FORMAT_VERSION}. Upgrade truestep to open it."
        )


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    check_format(content, path)
    return content


def first_start(record: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run.json; empty if that is lost."""
    return (record.get("starts") or [{}])[0]


def pause_step(share: float, total_steps: int) -> int:
    return max(1, round(share * total_steps))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.summary_file = path / "summary.json"
        self.record_file = path / "run.json"  # commands, code, libraries, data, changes on resume
        self.split_file = path / "split.npz"
        self.checkpoints = path / "checkpoints"
        self.details = path / "details"  # the numbers behind the report's pictures
        self.report_file = path / "report.html"

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        """The run that a user named, by its folder or by a checkpoint in it."""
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
        """Whether a run was started here. One from a newer format is refused."""
        self.summary()
        self.record()
        return self.config_file.is_file()

    def has_trained(self) -> bool:
        return bool(self.summary().get("step")) or any(self.checkpoints.glob("*.pt"))

    def config(self) -> dict[str, Any]:
        if "trainer" not in (config := self.settings()):
            raise UsageError(f"{self.config_file} is not the config of a truestep run.")
        return config

    def settings(self) -> dict[str, Any]:
        """Whatever config.yaml says, which is enough to list or compare the run."""
        try:
            config = _read_yaml(self.config_file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"{self.config_file} can't be read: {error}") from error
        if not (isinstance(config, dict) and config):
            raise UsageError(f"{self.config_file} is not the config of a truestep run.")
        return config

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.summary_file)

    def current_summary(self) -> dict[str, Any]:
        """The summary, corrected for a run that died without a word or hasn't begun."""
        summary = self.summary()
        if not summary.get("status") and self.summary_file.exists():
            return {"step": 0, "status": "failed", "reason": f"{self.summary_file} is damaged."}
        if summary.get("status", "running") == "running" and not is_locked(self.path):
            began = bool(summary) or self.config_file.exists()
            reason = "It was killed before it could say so." if began else "It has not started."
            return {"step": 0} | summary | {"status": "interrupted", "reason": reason}
        return {"status": "running", "step": 0} | summary

    def record(self) -> dict[str, Any]:
        return read_versioned(self.record_file)

    def metrics(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in complete_lines(self.metrics_file))

    def final_details(self) -> dict[str, Any]:
        """What was kept of the best checkpoint."""
        return read_json(self.details / "final.json")

    def step_details(self, kind: str) -> dict[int, dict[str, Any]]:
        """What an observer kept of single steps, in order."""
        found = {int(path.stem): read_json(path) for path in self.details.glob(f"{kind}/*.json")}
        return {step: found[step] for step in sorted(found) if found[step]}


def _read_yaml(content: bytes) -> Any:
    """Most sections are alike in all of a study's runs, and parsing takes most of a listing."""
    with suppress(yaml.YAMLError, TypeError, ValueError):  # such as an alias across sections
        sections = re.split(rb"(?m)^(?=\w+:)", content)
        return {key: value for one in sections if one for key, value in pickle.loads(_section(one))}
    return yaml.safe_load(content)


@lru_cache(maxsize=4096)
def _section(text: bytes) -> bytes:
    """Pickled, so that each reader gets values of its own."""
    return pickle.dumps(list(dict(yaml.load(text, LOADER)).items()))


def complete_lines(path: Path) -> Iterator[tuple[dict[str, Any], bytes]]:
    """The records of a metrics file with their lines, leaving out any that a kill has torn."""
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
