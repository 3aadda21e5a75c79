"""What the login node makes of a job that has ended, with SLURM's answer given."""

import json
import threading
from pathlib import Path

import pytest

from truestep.sweep import slurm


@pytest.fixture
def trial():
    Path("trial").mkdir()
    return Path("trial").absolute()


def write(**summary):
    Path("trial/summary.json").write_text(json.dumps({"step": 4, "total_steps": 20} | summary))


@pytest.mark.parametrize("stale", ["running", "interrupted", "failed"])
def test_a_result_that_shows_late_is_waited_for_and_never_overwritten(trial, monkeypatch, stale):
    monkeypatch.setattr(slurm, "_fields", lambda *_: {"JobState": "COMPLETED", "ExitCode": "0:0"})
    write(status=stale)
    threading.Timer(0.2, write, kwargs={"status": "finished"}).start()
    assert slurm.outcome(trial, None, "1", Path("log"))["status"] == "finished"

    monkeypatch.setattr(slurm, "LONGEST_DELAY", 0)
    write(status="running")
    assert slurm.outcome(trial, None, "1", Path("log"))["status"] == "interrupted"
    assert "running" in Path("trial/summary.json").read_text()


@pytest.mark.parametrize(
    ("pause_at", "status"), [(0.2, "stopped"), (0.5, "failed"), (None, "failed")]
)
def test_an_earlier_pause_is_no_result_of_a_job_that_vanished(trial, monkeypatch, pause_at, status):
    monkeypatch.setattr(slurm, "_fields", lambda *_: {"JobState": "CANCELLED", "ExitCode": "0:0"})
    write(status="stopped")
    assert slurm.outcome(trial, pause_at, "1", Path("log"))["status"] == status
