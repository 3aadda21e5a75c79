"""Runs several truestep commands on the ranks of one torchrun, whose start takes seconds."""

import faulthandler
import gc
import json
import os
import sys
from pathlib import Path

from truestep.commands.cli import main

if __name__ == "__main__":
    gc.freeze()
    plan, statuses = Path(sys.argv[1]), []
    for command in json.loads(plan.read_text()):
        faulthandler.dump_traceback_later(150)  # so that a time-out shows where a rank hangs
        statuses.append(main(["train", "report=false", *command], exiting=False))
    plan.with_suffix(f".rank{os.environ['RANK']}").write_text(json.dumps(statuses))
