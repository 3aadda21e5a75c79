"""Trains several of the twin table's cases on the ranks of one torchrun."""

import faulthandler
import gc
import json
import sys
from pathlib import Path

from support import research, twin  # noqa: F401

if __name__ == "__main__":
    gc.freeze()
    faulthandler.dump_traceback_later(180)  # the test's time-out then shows where it hangs
    for name, folder, settings in json.loads(Path(sys.argv[1]).read_text()):
        twin.fit(name, folder, settings)
