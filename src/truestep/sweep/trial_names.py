"""A trial's folder: its swept values for people, and a digest by which it is found again."""

import hashlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.storage.files import read_json
from truestep.storage.run_folder import RunFolder, first_start
from truestep.storage.runs import SweepFolder
from truestep.utils.keys import flatten
from truestep.utils.options import OnResume

if TYPE_CHECKING:
    from truestep.config.schema import Config

LONGEST_NAME = 120


class TrialNames:
    def __init__(self, folder: SweepFolder) -> None:
        planned = folder.plan()["trials"]
        self._by_digest = {name.rpartition("-")[2]: name for name in planned}
        records = [read_json(RunFolder(folder.path / name).record_file) for name in planned]
        began = {first_start(record).get("directory", "") for record in records}
        self._earlier_directories = sorted(began - {"", str(Path.cwd())})

    def of(self, config: "Config", values: dict[str, Any], expressions: dict[str, Any]) -> str:
        """Keys that follow the folder or the clock count by their `expressions`."""
        # Without defaults, so that a key that a later release adds renames no trial.
        flat = flatten(config.model_dump(by_alias=True, exclude_defaults=True))
        identity = {}
        for key, value in flat.items():
            is_swept = key in values or key.partition(".")[0] in values
            if value != {} and (is_swept or config.on_resume(key) != OnResume.FREE):
                identity[key] = value
        known_as = [identity | expressions, identity]  # older sweeps counted all keys by value
        movable = [key for key in identity if config.on_resume(key) == OnResume.MOVED]
        for directory in self._earlier_directories:  # the checkout has moved, with its data
            then = {key: _as_seen_from(directory, identity[key]) for key in movable}
            known_as.append(identity | then | expressions)
        digests = list(map(_digest, known_as))
        if name := next(filter(None, map(self._by_digest.get, digests)), None):
            return name
        words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items())
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:LONGEST_NAME] or "trial"
        return self._by_digest.setdefault(digests[0], f"{readable}-{digests[0]}")


def _as_seen_from(directory: str, path: Any) -> Any:
    is_here = isinstance(path, str) and Path(path).is_relative_to(Path.cwd())
    return str(directory / Path(path).relative_to(Path.cwd())) if is_here else path


def _digest(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
