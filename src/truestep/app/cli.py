"""The command line. Commands import what they need when they run, so that --help is instant."""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from truestep.app.job import DEVICE_NAME, is_main_rank, quieten_torch
from truestep.app.output import say, speaking
from truestep.errors import AnotherRankFailed, UsageError


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """`truestep` and `python -m truestep`."""
    sys.exit(run_command(sys.argv[1:] if argv is None else argv, exiting=True))


def train_main() -> NoReturn:
    """`python train.py`."""
    main(["train", *sys.argv[1:]])


def run_command(argv: Sequence[str], *, exiting: bool = False) -> int:
    """Returns the exit status."""
    quieten_torch()
    try:
        with speaking(to_terminal=is_main_rank(), to_stderr=True):
            return _dispatch(list(argv), exiting)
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


def _dispatch(argv: list[str], exiting: bool) -> int:
    if argv[:1] == ["train"]:
        from truestep.app.commands.train import train

        return train(argv[1:], exiting=exiting)
    arguments = vars(_parser().parse_args(argv or ["--help"]))
    module, _, function = arguments.pop("function").partition(".")
    return getattr(import_module(f"truestep.app.commands.{module}"), function)(**arguments) or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truestep", description="Train PyTorch models with a loop that you can read and trust."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser("train", help="train a model; `truestep train --help` lists the options")

    def command(name: str, function: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(function=function)
        return added

    for diagnosing in (
        command("doctor", "diagnosing.doctor", "find out why training is broken; writes no run"),
        command("lr-find", "diagnosing.lr_find", "suggest a learning rate from a range test"),
    ):
        diagnosing.add_argument("overrides", nargs="*", help="the same as for train")
        diagnosing.add_argument("--config-dir", "-cd", help="a folder with more options")

    evaluate = command("evaluate", "using.evaluate", "score a run on a split, or on a new file")
    predict = command(
        "predict", "using.predict", "predict for raw rows, images, arrays or a prompt"
    )
    export = command("export", "using.export", "write a model file that runs without truestep")
    for using in (evaluate, predict, export):
        using.add_argument("run", metavar="RUN", type=Path, help="a run folder or a checkpoint")
        using.add_argument("--checkpoint", choices=["best", "last"], help="default: best")
    for running in (evaluate, predict):
        running.add_argument("--device", type=_device, default="auto", help="default: auto")
    evaluate.add_argument(
        "--split", choices=["val", "test"], help="default: val; with --data, test"
    )
    evaluate.add_argument(
        "--data", metavar="FILE", type=Path, help="labelled data to score instead"
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    predict.add_argument("source", metavar="INPUT", help="a file, a folder of images or a prompt")
    predict.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        required=True,
        help=".csv, or .npy for raw outputs; for text, also .txt",
    )
    predict.add_argument("--layer", metavar="NAME", help="write this layer's activations instead")
    predict.add_argument(
        "--length", type=_at_least_zero(int), default=500, help="text: new tokens (500)"
    )
    predict.add_argument(
        "--temperature", type=_at_least_zero(float), default=0.8, help="text: 0 is greedy (0.8)"
    )
    predict.add_argument("--seed", type=int, default=0, help="text: of the sample (0)")
    export.add_argument(
        "--format", dest="file_format", choices=["pt2", "torchscript", "onnx"], required=True
    )
    export.add_argument("--out", metavar="FILE", type=Path, required=True)

    report = command(
        "report", "reporting.report", "write the report of a run or a sweep, at any time"
    )
    report.add_argument("folder", metavar="RUN_OR_SWEEP", type=Path)
    return parser


def _device(name: str) -> str:
    if not re.fullmatch(DEVICE_NAME, name):
        raise argparse.ArgumentTypeError("must be auto, cpu, cuda, cuda:N or mps")
    return name


def _at_least_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= 0:
            raise argparse.ArgumentTypeError("must be at least 0")
        return kind(text)

    return number
