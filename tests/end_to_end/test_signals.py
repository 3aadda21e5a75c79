import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import (
    ROOT,
    TINY,
    Run,
    assert_same_run,
    contents,
    environment,
    finish,
    has_lines,
    own,
    start,
    start_forked,
    wait_for,
)


def test_ctrl_c_reaches_the_workers_too_and_the_printed_command_resumes(train, cli, tmp_path):
    overrides = (
        *own("data", "Noisy", pause=0.002),
        "data.num_workers=2",
        "model.dropout=0.2",
        "report=false",
    )
    overrides += ("trainer.batch_size=8", "trainer.epochs=12", "device=cpu")
    folder = tmp_path / "my run"
    for lines, number in ((1, signal.SIGINT), (6, signal.SIGTERM)):
        process = start_forked(*overrides, f"hydra.run.dir={folder}")
        wait_for(lambda lines=lines: has_lines(folder, lines))
        os.killpg(process.pid, number)
        stopped = finish(process)
        assert stopped.status == 75 and "Traceback" not in stopped.output, stopped.output
    cli("train", shlex.split(stopped.output.splitlines()[-1])[-1])
    assert_same_run(Run(folder), train(*overrides, "data.num_workers=0"))


@pytest.mark.slow
def test_a_second_writer_is_refused_and_a_second_ctrl_c_leaves_at_once(train, tmp_path):
    overrides = (
        *own("model", "Eventful", pause=0.0),
        "trainer.epochs=100000",
        "report=false",
        "device=cpu",
    )
    folder = tmp_path / "run"
    process = start_forked(*overrides, f"hydra.run.dir={folder}")
    wait_for(lambda: has_lines(folder))
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    before = contents(folder)
    assert f"in use by process {process.pid}" in train(*overrides, folder=folder, expect=2).output
    assert contents(folder) == before
    process.kill()
    finish(process)
    train(*overrides, "trainer.max_minutes=1e-9", folder=folder, expect=75)  # the lock died with it

    slow = start(*own("model", "Eventful", pause=600), "trainer.checks=false")
    slow.stdout.readline()
    wait_for(lambda: slow.send_signal(signal.SIGINT) or slow.poll() is not None, timeout=60)
    assert slow.returncode == 1 and "Left at once" in finish(slow).output


@pytest.mark.slow
def test_a_signal_after_the_end_leaves_the_exit_status_alone():
    process = start("trainer.max_steps=1", "report=false")
    next(line for line in process.stdout if line.startswith("Run folder"))
    wait_for(lambda: process.send_signal(signal.SIGTERM) or process.poll() is not None)
    assert finish(process).status == 0


@pytest.mark.slow
def test_real_kills_at_random_moments():
    command = [
        sys.executable,
        ROOT / "scripts/kill_test.py",
        "--signals=3",
        "--steps=200",
        "--seed=12",  # which draws SIGKILL at any time, and SIGTERM and SIGKILL in a save
    ]
    assert "each ended bit-identical" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_a_terminal_that_closes_saves_the_run_and_nohup_goes_on(train, at_step, request):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite may be under nohup itself
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))
    command = [sys.executable, ROOT / "train.py", "trainer.epochs=9999", "hydra.run.dir=run"]
    terminal, inside = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    process = subprocess.Popen(command, env=environment(TERM="xterm"), **streams)
    request.addfinalizer(process.kill)
    wait_for(lambda: has_lines("run", 20))
    os.close(inside)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 75
    assert Run(Path("run")).summary["reason"] == "received SIGHUP"

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step(2, signal.SIGHUP)
    assert train(*TINY).summary["status"] == "finished"


@pytest.mark.slow
def test_ctrl_c_is_saved_with_workers_that_are_spawned():
    Path("spawning.py").write_text(
        "import multiprocessing, sys\n"
        "from truestep.commands.cli import main\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    sys.exit(main(['train', *sys.argv[1:]]))\n"
    )
    overrides = (*own("data", "Noisy"), "data.num_workers=1", "trainer.epochs=9999")
    process = start(*overrides, "data.val_fraction=0", "hydra.run.dir=run", script="spawning.py")
    wait_for(lambda: has_lines("run"))
    os.killpg(process.pid, signal.SIGINT)
    stopped = finish(process)
    assert stopped.status == 75 and "Traceback" not in stopped.output, stopped.output
