"""The command line. Commands import what they need when they run, so that --help is instant."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from truestep.app.job import is_main_rank
from truestep.app.output import say, speaking
from truestep.errors import AnotherRankFailed, UsageError


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """`truestep` and `python -m truestep`."""
    sys.exit(run_command(sys.argv[1:] if argv is None else argv))


def train_main() -> NoReturn:
    """`python train.py`."""
    main(["train", *sys.argv[1:]])


def run_command(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        with speaking(to_terminal=is_main_rank(), to_stderr=True):
            return _dispatch(list(argv))
    except UsageError as mistake:
        say(f"Error: {mistake}", sys.stderr)
        return 2
    except AnotherRankFailed:
        return 1
    except KeyboardInterrupt:
        say("Stopped.", sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["train"]:
        from truestep.app.train import train

        return train(argv[1:])
    arguments = vars(_parser().parse_args(argv or ["--help"]))
    module, _, function = arguments.pop("run").partition(".")
    return getattr(import_module(f"truestep.app.{module}"), function)(**arguments) or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truestep", description="Train PyTorch models with a loop that you can read and trust."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser("train", help="train a model; `truestep train --help` lists the options")
    report = commands.add_parser("report", help="write the report of a run or a sweep, at any time")
    report.add_argument("folder", metavar="RUN_OR_SWEEP", type=Path)
    report.set_defaults(run="reporting.report")
    return parser
