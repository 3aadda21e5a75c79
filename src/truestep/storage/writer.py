"""Writing a run folder."""

from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
import yaml

from truestep.storage import files
from truestep.storage.run_folder import FORMAT_VERSION, RunFolder, complete_lines


class RunWriter:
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
        """Forget the lines, details and pictures of steps that will be done again."""
        files.remove_temporaries(self.folder.path)
        with files.atomic_write(self.folder.metrics_file) as file:
            for record, line in complete_lines(self.folder.metrics_file):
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
