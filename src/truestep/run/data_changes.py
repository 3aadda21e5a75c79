"""Whether the data is still what a run was trained on, for a run that won't train again."""

import logging
from pathlib import Path

from truestep.config.schema import Config
from truestep.data.spec import DataSpec
from truestep.errors import reason_for
from truestep.run.components import load_data
from truestep.run.start import differing_sources
from truestep.storage.checkpoint_files import CheckpointFiles, read_run_checkpoint
from truestep.storage.migrate import ReadingRules
from truestep.storage.run_folder import RunFolder
from truestep.utils.formatting import nearby

log = logging.getLogger(__name__)


def changed_data(config: Config, run: Path) -> list[str]:
    """The sources that differ. Data that is gone can't tell, and gives none."""
    folder = RunFolder(run)
    last = CheckpointFiles(folder).last
    about = folder.record().get("data", {})
    has_todays_rules = about.get("reading_version") == ReadingRules().version
    is_there = all(Path(path).exists() for path in config.data.paths().values())
    if not (is_there and "fingerprint" in about and (last.exists() or has_todays_rules)):
        return []
    try:
        stored = DataSpec.from_checkpoint(read_run_checkpoint(last)) if last.exists() else None
        return differing_sources(about["fingerprint"], load_data(config, stored).fingerprint)
    except Exception as error:  # the user's own code may raise anything
        log.warning(f"The data can't be compared with that of {nearby(run)}: {reason_for(error)}")
        return []
