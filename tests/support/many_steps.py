"""Trains several research steps on the ranks of one torchrun, whose start takes seconds."""

import faulthandler
import gc
import json
import sys
from pathlib import Path

from support import steps
from truestep.errors import AnotherRankFailed, UsageError

if __name__ == "__main__":
    gc.freeze()
    faulthandler.dump_traceback_later(180)  # the test's time-out then shows where it hangs
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        try:
            steps.fit(*arguments)
        except (UsageError, AnotherRankFailed) as refusal:
            Path(f"{arguments[1]}.refused").write_text(str(refusal))
