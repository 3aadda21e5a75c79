"""The command line. Commands import what they need when they run, so that --help is instant."""

import argparse
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from truestep.errors import ALLOWABLE, AnotherRankFailed, UsageError
from truestep.utils import concealing
from truestep.utils.console import routing_log, say
from truestep.utils.environment import DEVICE_NAME, is_main_rank, quieten_torch

# The module of each command that has none of its own name.
SHARED_MODULES = dict.fromkeys(["evaluate", "predict", "export"], "inference")
SHARED_MODULES |= dict.fromkeys(["ls", "compare", "report"], "results")
SHARED_MODULES["lr_find"] = "doctor"
FORMATS = ["table", "markdown", "latex", "csv", "json"]


def main(argv: Sequence[str] | None = None, *, exiting: bool = True) -> int:
    """Run a command and return its exit status. `exiting` says the process ends afterwards."""
    argv = list(sys.argv[1:] if argv is None else argv)
    quieten_torch()
    concealing.forget()  # an earlier command's, in the same process
    try:
        with routing_log(to_terminal=is_main_rank(), to_stderr=True):
            if argv[:1] == ["train"]:  # whose arguments Hydra parses
                from truestep.commands.train import train

                return train(argv[1:], exiting=exiting)
            arguments = _parse_arguments(argv or ["--help"])
            name = arguments.pop("command").replace("-", "_")
            if (allowed := arguments.pop("allow")) and "overrides" in arguments:
                arguments["overrides"].append(f"allow=[{','.join(allowed)}]")
            if name == "rerun":
                arguments["exiting"] = exiting
            module = SHARED_MODULES.get(name, name)
            command = getattr(import_module(f"truestep.commands.{module}"), name)
            if module != "inference":
                return command(**arguments) or 0
            from truestep.run.hydra_job import as_in_saved_run

            with as_in_saved_run(arguments["run"]):
                return command(**arguments) or 0
    except UsageError as mistake:
        say(f"Error: {mistake}", sys.stderr)
        return 2
    except AnotherRankFailed:
        return 1
    except KeyboardInterrupt:
        say("Stopped.", sys.stderr)
        return 1
    except Exception:
        say(traceback.format_exc().rstrip(), sys.stderr)
        return 1


def _parse_arguments(argv: list[str]) -> dict[str, Any]:
    parser = _build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    # argparse leaves over the positional arguments that come after a flag.
    listing = next((key for key in ("words", "overrides") if key in arguments), None)
    if listing and not any(word.startswith("-") for word in unknown):
        return vars(arguments) | {listing: [*vars(arguments)[listing], *unknown]}
    if unknown and unknown[0].startswith("-") and "overrides" in arguments:
        from truestep.config.mistakes import unknown_flag

        raise unknown_flag(argv[argv.index(unknown[0]) :])
    return vars(parser.parse_args(argv))


def _build_parser() -> argparse.ArgumentParser:
    purpose = "Train PyTorch models with a loop that you can read and trust."
    parser = argparse.ArgumentParser(prog="truestep", description=purpose)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    add("train", "train a model; `truestep train --help` lists the options")
    doctor = add("doctor", "find out why training is broken; writes no run")
    lr_find = add("lr-find", "suggest a learning rate from a range test")
    coord_check = add("coord-check", "check that muP scales each layer rightly as the model widens")
    evaluate = add("evaluate", "score a run on a split, or on a new file")
    predict = add("predict", "apply a run to new rows, images, arrays or a prompt")
    export = add("export", "write a model file that runs without truestep")
    report = add("report", "write the report of a run or a sweep, at any time")
    ls = add("ls", "list runs with their status, score and the keys in which they differ")
    compare = add("compare", "compare settings over their seeds, as a table, a figure or a page")
    rerun = add("rerun", "repeat a run from its saved config and code, and compare the weights")

    for command in (doctor, lr_find, coord_check):
        about = "KEY=VALUE, as for train"
        if command is coord_check:
            about += "; one key lists the sizes, as in model.width=32,64,128,256"
        command.add_argument("overrides", nargs="*", help=about)
        command.add_argument("--config-dir", "-cd", help="a folder with your own config files")
    for command in (
        doctor,
        lr_find,
        coord_check,
        rerun,
        evaluate,
        predict,
        export,
        report,
        ls,
        compare,
    ):
        about = "overrule the refusal that printed this name"
        command.add_argument(
            "--allow", action="append", choices=ALLOWABLE, metavar="NAME", help=about
        )
    for command in (evaluate, predict, export):
        command.add_argument("run", metavar="RUN", type=Path, help="a run folder or a checkpoint")
        command.add_argument("--checkpoint", choices=["best", "last"], help="default: best")
    for command in (evaluate, predict, export, rerun):
        about = "if your code has changed since the run: use its copy, or today's"
        default = "saved" if command is rerun else None
        command.add_argument("--code", choices=["saved", "current"], default=default, help=about)
    for command in (evaluate, predict):
        command.add_argument("--device", type=_device_name, default="auto", help="default: auto")

    evaluate.add_argument("--split", help="val (the default), test or val_NAME")
    evaluate.add_argument("--data", metavar="FILE", type=Path, help="a labelled file to score")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")

    formats = ".csv, or .npy for raw outputs; for text, also .txt"
    whole, amount = _at_least_zero(int), _at_least_zero(float)
    predict.add_argument("source", metavar="INPUT", help="a file, a folder of images or a prompt")
    predict.add_argument("--out", metavar="FILE", type=Path, required=True, help=formats)
    predict.add_argument("--layer", metavar="NAME", help="write this layer's activations instead")
    text = predict.add_argument_group("for a language model")
    text.add_argument("--length", type=whole, default=500, help="tokens to write (default: 500)")
    text.add_argument("--temperature", type=amount, default=0.8, help="0 is greedy (default: 0.8)")
    text.add_argument("--seed", type=int, default=0, help="seeds the sampling (default: 0)")

    export.add_argument("--format", choices=["pt2", "torchscript", "onnx", "hf"], required=True)
    export.add_argument("--out", metavar="FILE", type=Path, required=True, help="for hf, a folder")

    report.add_argument("folder", metavar="RUN_OR_SWEEP", type=Path)

    where = "a folder (default: outputs), and filters such as optimizer=sgd"
    ls.add_argument("words", nargs="*", metavar="FOLDER | KEY=VALUE", help=where)
    ls.add_argument("--json", action="store_true", help="print a list of objects")

    where = "runs or folders of runs, and filters such as optimizer=sgd"
    compare.add_argument("words", nargs="+", metavar="FOLDER | KEY=VALUE", help=where)
    compare.add_argument("--metric", help="such as test/accuracy (default: trainer.monitor)")
    about = "rank the runs separately for each value of this key (default: sweep.by)"
    compare.add_argument("--by", metavar="KEY", action="append", help=about)
    about = "where on its curve a run is scored; auto, the default, ignores lucky evaluations"
    compare.add_argument("--score", choices=["auto", "best", "last"], help=about)
    compare.add_argument("--pivot", metavar="KEY", help="a key whose values become the columns")
    about = "a figure's x axis: a key, or step, examples or tokens (default: the rate)"
    compare.add_argument("--x", metavar="KEY", help=about)
    compare.add_argument("--format", choices=FORMATS, help="default: by the ending of --out")
    about = "write a table, a page (.html) or a figure (.pdf, .svg, .png); may be repeated"
    compare.add_argument("--out", metavar="FILE", type=Path, action="append", help=about)

    rerun.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    rerun.add_argument("overrides", nargs="*", help="KEY=VALUE, as on resume, or hydra.run.dir")
    return parser


def _device_name(name: str) -> str:
    if not re.fullmatch(DEVICE_NAME, name):
        raise argparse.ArgumentTypeError("must be auto, cpu, cuda, cuda:N or mps")
    return name


def _at_least_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= 0:
            raise argparse.ArgumentTypeError("must be at least 0")
        return kind(text)

    return number
