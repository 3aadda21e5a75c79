"""Whether the data is still what a run was trained on, for a run that won't train again."""

import logging
from collections.abc import Mapping
from pathlib import Path

from truestep.config.schema import Config
from truestep.data.spec import DataSpec
from truestep.run.components import load_data
from truestep.run.start import differing_sources
from truestep.storage.checkpoint_files import CheckpointFiles, read_run_checkpoint
from truestep.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def changed_data(config: Config, run: Path) -> list[str]:
    """The sources that differ. Data that is gone can't tell, and gives none."""
    folder = RunFolder(run)
    last = CheckpointFiles(folder).last
    try:
        earlier: Mapping[str, str] = folder.record()["data"]["fingerprint"]
        stored = DataSpec.from_checkpoint(read_run_checkpoint(last)) if last.exists() else None
        if stored is None and "reading_version" not in folder.record()["data"]:
            return []
        return differing_sources(earlier, load_data(config, stored).fingerprint)
    except Exception as error:
        log.debug(f"The data can't be compared with that of {run}: {error!r}")
        return []
