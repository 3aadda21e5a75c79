"""What holds for the stored folders of every release."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from support import ROOT, Run, on_ranks
from truestep.config.schema import parse_config
from truestep.storage.provenance import own_edits
from truestep.storage.runs import runs_under
from truestep.utils.keys import flatten

FIXTURES = ROOT / "tests/fixtures"
# Add a line for a new release. Never change one: write a new fixture instead.
CHECKSUMS = {
    "format_1": "39de363a237f75e3",
    "format_1_outcome.json": "c4a47f84928c0fd0",
    "release_0c26845": "fd91299d377f2de4",
    "release_562bb41": "109d38ddd29275c7",
}


def checksum(entry):
    """Return a digest of the names and bytes of a file, or of all files in a folder."""
    files = [path for path in [entry, *entry.rglob("*")] if path.is_file()]
    names = sorted(path.relative_to(FIXTURES).as_posix() for path in files)
    digest = hashlib.sha256()
    for name in names:
        digest.update(name.encode() + hashlib.sha256((FIXTURES / name).read_bytes()).digest())
    return digest.hexdigest()[:16]


def test_the_stored_folders_never_change():
    assert {entry.name: checksum(entry) for entry in FIXTURES.iterdir()} == CHECKSUMS


@pytest.mark.slow
def test_runs_go_on_with_two_ranks(cli):
    """They share one launch, which takes longer than both."""
    first, second = FIXTURES / "release_562bb41", FIXTURES / "release_0c26845"
    shutil.copytree(first / "two_ranks", "two_ranks")
    shutil.copytree(second / "virtual_ranks", "virtual_ranks")
    shutil.copy(second / "stored_data.py", ".")
    older, newer = (json.loads((one / "outcomes.json").read_text()) for one in (first, second))
    outcomes = {"two_ranks": older["two_ranks"], "virtual_ranks": newer["virtual_ranks"]["resumed"]}
    # The ranks are other processes, in which uncommitted edits to truestep count as changed code.
    edits = ["code=current"] if own_edits().meanings else []
    statuses, output = on_ranks(2, [[f"resume={name}", *edits] for name in outcomes])
    assert statuses == [[0, 0], [0, 0]], output
    for name, outcome in outcomes.items():
        summary = Run(Path(name)).summary
        assert (summary["status"], summary["step"]) == (outcome["status"], outcome["step"])
        for key in ("last", "best", "test"):
            assert summary[key] == pytest.approx(outcome[key], rel=1e-4, abs=1e-6), (name, key)
    best = {key: value for key, value in outcomes["two_ranks"]["best"].items() if key != "step"}
    assert json.loads(cli("evaluate", "two_ranks", "--json")) == pytest.approx(best, rel=1e-4)


def test_no_key_that_came_later_sets_an_older_run_apart():
    today = flatten(parse_config({}).plain())
    valued = {
        key for key, value in today.items() if key.startswith("trainer.") and value is not None
    }
    runs = [run for run in runs_under(FIXTURES) if run.config]
    assert runs and all(valued <= run.config.keys() for run in runs)
