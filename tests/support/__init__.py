"""Shared by the tests: running truestep in this process or in another, and comparing runs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from support import forked

ROOT = Path(__file__).resolve().parents[2]
TINY = ("data.points=120", "model.width=8", "trainer.batch_size=16", "trainer.epochs=3")
# The only parts of a checkpoint that may differ between an unbroken run and a resumed one.
ABOUT_THE_START = ("train_seconds", "config", "total_steps", "machine", "code_directory")


@dataclass
class Run:
    path: Path
    status: int = 0
    output: str = ""

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text(), parse_constant=_refuse)

    @property
    def lines(self):
        text = (self.path / "metrics.jsonl").read_text()
        lines = [json.loads(line, parse_constant=_refuse) for line in text.splitlines()]
        return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines]

    def logged(self, key):
        return [line[key] for line in self.lines if key in line]

    def checkpoint(self, name="last"):
        return torch.load(self.path / "checkpoints" / f"{name}.pt", weights_only=True)

    @property
    def weights(self):
        return self.checkpoint()["model_state_dict"]


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")


def assert_same_bits(a, b, where=""):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same_bits(a[key], b[key], f"{where}/{key}")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), where
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_same_bits(*pair, f"{where}/{index}")
    elif isinstance(a, torch.Tensor):
        assert a.dtype == b.dtype and torch.equal(a, b), where
    else:
        assert a == b or (a != a and b != b), where


def assert_same_run(a, b):
    assert a.lines == b.lines
    for name in ("last", "best"):
        pair = [
            {k: v for k, v in r.checkpoint(name).items() if k not in ABOUT_THE_START}
            for r in (a, b)
        ]
        assert_same_bits(*pair, name)
    for key in ("status", "step", "total_steps", "last", "best", "test"):
        assert a.summary[key] == b.summary[key], key


def largest_difference(a, b):
    assert a.keys() == b.keys()
    return max(float((a[key].cdouble() - b[key].cdouble()).abs().max()) for key in a)


def contents(folder):
    return {
        p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path(folder).rglob("*") if p.is_file()
    }


def make_npz(path, train=50, val=13, features=5, classes=3, regression=False):
    """Returns the override that reads it, and the arrays."""
    rng = np.random.default_rng(0)
    mixing, arrays = rng.normal(size=(features, classes)), {}
    for split, size in (("train", train), ("val", val), ("test", 11)):
        x = rng.normal(size=(size, features)).astype("f4")
        scores = x @ mixing + rng.normal(size=(size, classes)) / 2
        arrays[f"x_{split}"] = x
        arrays[f"y_{split}"] = scores[:, 0].astype("f4") if regression else scores.argmax(1)
    np.savez(path, **arrays)
    return ("data=npz", f"data.path={path}"), {k: torch.from_numpy(v) for k, v in arrays.items()}


def own(group, name, **arguments):
    """Overrides that choose something from support/parts.py."""
    added = [f"+{group}.{key}={value}" for key, value in arguments.items()]
    return (f"{group}=custom", f"{group}._target_=support.parts.{name}", *added)


def tiered(cases, quick):
    """Return the cases as parameters, of which all but those in `quick` are marked slow."""
    assert all(case in cases for case in quick), quick
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def environment(**extra):
    paths = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    return os.environ | paths | extra


def start(*arguments, ranks=None, launcher=(), script=ROOT / "train.py", **variables):
    """Start train.py in a new interpreter and process group, under torchrun if `ranks` is given."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
        *launcher,
    ]
    command = [
        sys.executable,
        *(torchrun if ranks else []),
        str(script),
        *map(str, arguments),
    ]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment(**variables),
        start_new_session=True,
    )


def start_forked(*arguments, ranks=None, **variables):
    """Do as `start` does, without the seconds of imports. support/forked.py says what differs."""
    call = (forked.train, list(map(str, arguments)))
    if ranks:
        call = (forked.torchrun, ranks, *call)
    return forked.Forked(*call, env=environment(**variables))


def finish(process, folder=None, timeout=200):
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise AssertionError(f"timed out:\n{process.communicate(timeout=60)[0]}") from None
    return Run(folder, process.returncode, output)


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def has_lines(folder, count=1):
    file = Path(folder) / "metrics.jsonl"
    return file.exists() and file.read_bytes().count(b"\n") >= count


class Killed(BaseException):
    """Stands in for SIGKILL inside the test's own process: no handler writes anything after it."""


def die(*_):
    raise Killed


def call_on_ranks(ranks, function, calls):
    """Call a function with each tuple of arguments, on the ranks of one torchrun.

    Return each rank's list of results, and the output.
    """
    with tempfile.TemporaryDirectory() as folder:
        call = (forked.torchrun, ranks, forked.call_each, function, list(calls), folder)
        result = finish(forked.Forked(*call, env=environment()))
        assert result.status == 0, result.output
        files = [Path(folder, f"rank{rank}.pt") for rank in range(ranks)]
        return [torch.load(file, weights_only=False) for file in files], result.output


def on_ranks(ranks, commands):
    """Train with each list of overrides. Return each rank's exit statuses, and the output."""
    commands = [list(map(str, command)) for command in commands]
    return call_on_ranks(ranks, forked.train_and_go_on, commands)
