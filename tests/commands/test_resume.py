import json
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support import (
    ROOT,
    TINY,
    Killed,
    Run,
    assert_same_run,
    contents,
    die,
    largest_difference,
    make_npz,
    own,
)
from support.hydra_cache import cached_hydra  # noqa: F401
from truestep.data.loader import Loader
from truestep.storage import checkpoint_files

LIVELY = (*TINY, "model.dropout=0.2", "trainer.log_every=4", "trainer.eval_every=2")


@pytest.fixture(scope="module")
def trained():
    """Runs that several tests need, by their step and overrides. No test may change them."""
    return {}


@pytest.fixture
def stopped(trained, train, at_step, tmp_path, tmp_path_factory):
    """Return a fresh copy of a run that a signal has stopped."""

    def run(*overrides, step=8):
        if (step, overrides) not in trained:
            at_step(step)
            folder = tmp_path_factory.mktemp("stopped") / "run"
            trained[step, overrides] = train(*LIVELY, *overrides, folder=folder, expect=75)
        return Run(shutil.copytree(trained[step, overrides].path, tmp_path / "stopped"))

    return run


@pytest.fixture
def unbroken(trained, train, tmp_path_factory):
    """Return the run that was never stopped, to compare with."""

    def run(*overrides):
        if (None, overrides) not in trained:
            folder = tmp_path_factory.mktemp("unbroken") / "run"
            trained[None, overrides] = train(*LIVELY, *overrides, folder=folder)
        return trained[None, overrides]

    return run


@pytest.fixture
def killed(train, at_step, tmp_path):
    def run(*overrides, step):
        at_step(step, signal.SIGKILL)
        with pytest.raises(Killed):
            train(*overrides, folder=tmp_path / "killed")
        return Run(tmp_path / "killed")

    return run


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 24))]
)
def test_any_config_stopped_anywhere_ends_bit_identical(train, cli, at_step, tmp_path, seed):
    draw = random.Random(seed)
    scheduler = ["cosine", "onecycle", "plateau", "cyclic", "wsd", "constant"][seed % 6]
    overrides = [
        *own("data", "Noisy"),
        *own("model", "Shaky", dropout=draw.choice([0, 0.3])),
        f"scheduler={scheduler}",
        *(["scheduler.patience=0", "scheduler.factor=0.7"] if scheduler == "plateau" else []),
        *([f"scheduler.cycle_momentum={draw.random() < 0.5}"] if "cycl" in scheduler else []),
        f"precision={draw.choice(['fp32', 'bf16', 'fp16'])}",
        f"optimizer={draw.choice(['adamw', 'adam', 'sgd', 'muon'])}",
        f"trainer.micro_batch_size={draw.choice(['null', 3, 5])}",
        f"trainer.ema_decay={draw.choice(['null', 0.8])}",
        f"data.num_workers={draw.choice([0, 0, 2])}",
        f"trainer.eval_every={draw.choice(['null', 2])}",
        f"trainer.eval_batch_size={draw.choice(['auto', 4])}",  # small: a stop lands inside one
        f"checkpoint.every_steps={draw.choice(['null', 3])}",
        *("trainer.batch_size=8", "trainer.max_steps=20", "trainer.log_every=3", f"seed={seed}"),
    ]
    folder = tmp_path / "broken"
    for step in sorted(draw.sample(range(1, 20), draw.randint(1, 3))):
        at_step(step, number := draw.choice([signal.SIGKILL, signal.SIGTERM]))
        if number == signal.SIGKILL:
            with pytest.raises(Killed):
                train(*overrides, folder=folder)
        else:
            train(*overrides, folder=folder, expect=75)
    cli("train", f"resume={folder}")
    assert_same_run(Run(folder), train(*overrides))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_saves_and_says_how_to_go_on(train, at_step, number):
    at_step(7, number)
    run = train(*LIVELY, expect=75)
    assert (run.summary["status"], run.summary["step"], run.checkpoint()["step"]) == (
        "interrupted",
        7,
        7,
    )
    assert number.name in run.summary["reason"] and "train resume=run0" in run.output


@pytest.mark.slow
def test_a_stop_inside_an_evaluation_repeats_it(stopped, resume, unbroken):
    run = stopped("trainer.eval_batch_size=4", step=8)
    assert run.lines[-1]["step"] == 6 and run.checkpoint()["step"] == 8
    assert_same_run(resume(run), unbroken("trainer.eval_batch_size=4"))


@pytest.mark.slow
def test_a_stop_in_the_last_evaluation(stopped, resume, unbroken):
    run = stopped("trainer.eval_batch_size=4", step=18)
    assert_same_run(resume(run), unbroken("trainer.eval_batch_size=4"))


def test_max_minutes_stops_in_the_same_way(train, unbroken, resume):
    run = train(*LIVELY, "trainer.max_minutes=1e-9", expect=75)
    assert "max_minutes" in run.summary["reason"]
    assert resume(run, expect=75).summary["step"] == 2
    assert_same_run(resume(run, "trainer.max_minutes=null"), unbroken())


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", ["optimizer=adamw8bit model.width=80", "trainer.patience=3 optimizer.lr=0.3"]
)
def test_8_bit_moments_and_early_stopping_resume(stopped, resume, unbroken, extra):
    assert_same_run(resume(stopped(*extra.split(), step=5)), unbroken(*extra.split()))


@pytest.mark.slow
def test_augmented_images_in_a_channels_last_model(train, resume, at_step):
    rng = np.random.default_rng(0)
    np.savez("images.npz", x=rng.integers(0, 256, (40, 8, 8, 3), dtype="u1"), y=np.arange(40) % 2)
    overrides = (
        "data=npz",
        "data.path=images.npz",
        "data.flip=true",
        "data.crop_padding=1",
        "model=cnn",
    )
    overrides += (
        "model.channels=[4,4]",
        "model.dropout=0.2",
        "trainer.batch_size=8",
        "trainer.epochs=3",
    )
    at_step(6)
    assert_same_run(resume(train(*overrides, expect=75)), train(*overrides))


@pytest.mark.slow
def test_resuming_replays_no_batch(stopped, resume, monkeypatch):
    run, taken, take = stopped(step=16), [], Loader.read_next
    monkeypatch.setattr(Loader, "read_next", lambda loader: taken.append(1) or take(loader))
    resume(run)
    assert len(taken) == 2


@pytest.mark.slow
def test_a_save_at_50_and_a_kill_at_62(killed, resume, train, at_step):
    data, _ = make_npz("data.npz", train=90)  # on which every evaluation is a new best
    overrides = (*data, *TINY[1:], "trainer.max_steps=80", "trainer.log_every=1")
    overrides += ("checkpoint.every_steps=50",)
    run = killed(*overrides, step=62)
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 62, "train/lo')
    assert (run.checkpoint()["step"], run.checkpoint("best")["step"]) == (50, 60)

    at_step(51)
    resume(run, expect=75)
    assert run.logged("step") == list(range(1, 52))
    assert run.checkpoint("best")["step"] == run.summary["best"]["step"] == 48
    assert_same_run(resume(run), train(*overrides))
    assert {path.name for path in run.path.glob("checkpoints/*")} == {
        "last.pt",
        "previous.pt",
        "best.pt",
        "best-at-48.pt",
    }


@pytest.mark.slow
def test_a_kill_before_the_first_checkpoint_starts_over(killed, resume, unbroken):
    run = resume(killed(*LIVELY, step=2))
    assert "starts over" in run.output
    assert_same_run(run, unbroken())


@pytest.mark.slow
def test_a_kill_at_any_rename_loses_nothing(train, monkeypatch, tmp_path):
    overrides = (*LIVELY, "trainer.max_steps=6", "checkpoint.every_steps=2")
    renames, replace = [], Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: renames.append(1) or replace(*paths))
        whole = train(*overrides)
    for fatal in range(len(renames)):
        count = iter(range(len(renames)))
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(
                Path,
                "replace",
                lambda *paths, c=count, f=fatal: die() if next(c) == f else replace(*paths),
            )
            train(*overrides, folder=tmp_path / f"kill{fatal}")
        assert_same_run(train(*overrides, folder=tmp_path / f"kill{fatal}"), whole)


def test_a_full_disk_is_loud_and_spares_the_checkpoint_before(stopped, resume, unbroken):
    run = stopped()
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, limits[1]))  # room for all but checkpoints
    try:
        output = resume(run, expect=2).output
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "Could not write" in output and "File too large" in output
    assert run.summary["status"] == "failed" and run.checkpoint()["step"] == 8
    assert not list(run.path.rglob("*.tmp"))
    assert_same_run(resume(run), unbroken())


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(stopped, resume, unbroken, damage):
    run = stopped("checkpoint.every_steps=5", step=14)
    last = run.path / "checkpoints/last.pt"
    content, weight = last.read_bytes(), run.weights["head.weight"].numpy().tobytes()
    last.write_bytes(content[:5000] if damage == "cut" else content.replace(weight, weight[::-1]))
    if damage == "gone":
        last.unlink()
    assert "Falling back to previous.pt, step 10" in resume(run).output
    assert_same_run(run, unbroken())


def test_with_no_whole_checkpoint_nothing_is_touched(stopped, resume):
    run = stopped()
    for name in ("last", "best"):
        (run.path / f"checkpoints/{name}.pt").write_bytes(b"junk")
    before = contents(run.path)
    assert "No whole checkpoint" in resume(run, expect=2).output and contents(run.path) == before


@pytest.mark.slow
@pytest.mark.parametrize(("extra", "status"), [((), 0), (("optimizer.lr=1e20",), 3)])
def test_a_run_that_is_over_says_so_and_changes_nothing(train, resume, extra, status):
    run = train(*TINY, *extra, expect=status)
    before = contents(run.path)
    assert "has already" in train(*TINY, *extra, folder=run.path, expect=status).output
    assert "has already" in resume(run, expect=status).output
    assert contents(run.path) == before


def test_another_config_aimed_at_a_run_is_refused(stopped, train):
    run = stopped()
    before = contents(run.path)
    output = train(*LIVELY, "optimizer.lr=0.1", folder=run.path, expect=2).output
    assert "optimizer.lr: 0.003 → 0.1" in output and contents(run.path) == before


def test_a_folder_with_someone_elses_config_is_refused(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "might overwrite: config.yaml" in train(folder=tmp_path, expect=2).output
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.width=9", "init_from"),
        ("model=cnn", "init_from"),
        ("data.noise=0.5", "init_from"),
        ("optimizer=sgd", "optimizer: adamw → sgd"),
        ("scheduler=onecycle", "scheduler: cosine → onecycle"),
        ("seed=1", "seed: 0 → 1"),
        ("trainer.batch_size=8", "trainer.batch_size"),
        ("trainer.ema_decay=0.9", "trainer.ema_decay"),
        ("debug=overfit", "init_from"),
        ("experiment=fashion_mlp", "experiment=fashion_mlp can't be applied"),
        ("trainer.epochs=1", "would have no effect"),
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("hydra.run.dir=elsewhere", "in its own folder"),
    ],
)
def test_overrides_that_cannot_apply_are_refused_by_name(stopped, resume, override, words):
    run = stopped()
    before = contents(run.path)
    assert words in resume(run, override, expect=2).output and contents(run.path) == before


def test_overrides_apply_to_the_saved_config(stopped, resume):
    changes = ("optimizer.lr=1e-5", "optimizer.momentum=0.8", "trainer.clip_norm=1e-4")
    run = resume(stopped("optimizer=sgd", "scheduler=constant"), *changes)
    assert run.logged("lr") == [0.1, 0.1, 1e-5, 1e-5, 1e-5] and run.logged("clip_fraction")[-1] == 1
    assert run.checkpoint()["optimizer_state_dict"]["param_groups"][0]["momentum"] == 0.8
    assert "The last rate was 0.1; the next is 1e-05" in run.output
    recorded = json.loads((run.path / "run.json").read_text())["starts"][1]
    assert (
        recorded["step"] == 8
        and {"key": "optimizer.lr", "old": 0.1, "new": 1e-5} in recorded["changes"]
    )


def test_a_finished_run_can_be_made_longer(train, resume):
    steady = (*TINY, "scheduler=constant", "model.dropout=0.2", "trainer.log_every=6")
    run = train(*steady)
    assert "would have no effect" in resume(run, "optimizer.lr=0.1", expect=2).output
    assert "recomputed for 30 updates" in resume(run, "trainer.epochs=5").output
    assert_same_run(run, train(*steady, "trainer.epochs=5"))


@pytest.mark.slow
def test_a_longer_cosine_run_follows_the_longer_schedule(stopped, resume, unbroken):
    warm_up = "scheduler.warmup_steps=2"
    longer = resume(stopped(warm_up), "trainer.epochs=6")
    assert longer.logged("lr")[2:] == unbroken(warm_up, "trainer.epochs=6").logged("lr")[2:]


@pytest.mark.slow
def test_a_diverged_run_goes_on_at_a_lower_rate(train, resume):
    run = train(*TINY, "optimizer.lr=1e20", expect=3)
    assert resume(run, "optimizer.lr=1e-3").summary["status"] == "finished"


@pytest.mark.slow
def test_a_new_layout_changes_only_rounding(stopped, resume, unbroken):
    plain = ("optimizer=sgd", "model.dropout=0")
    run = resume(
        stopped(*plain), "trainer.micro_batch_size=5", "logger=local", "trainer.log_every=1"
    )
    assert "Float rounding may differ" in run.output
    assert largest_difference(run.weights, unbroken(*plain).weights) < 1e-6


@pytest.mark.slow
def test_data_may_move_but_not_change(train, resume, at_step, monkeypatch):
    data, _ = make_npz("data.npz")
    at_step(3)
    run = train(*data, "trainer.max_steps=6", expect=75)
    shutil.move("data.npz", "moved.npz")
    make_npz("data.npz", train=51)
    assert "The data has changed" in resume(run, expect=2).output
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert resume(run, "data.path=../moved.npz").summary["status"] == "finished"


@pytest.mark.slow
def test_own_code_is_found_from_another_directory(train, cli, at_step, monkeypatch, tmp_path):
    Path("far_nets.py").write_text("from torch.nn import Linear as Mine")
    at_step(3)
    train("model._target_=far_nets.Mine", "trainer.max_steps=6", folder="a=b", expect=75)
    monkeypatch.delitem(sys.modules, "far_nets")
    monkeypatch.chdir("/")
    assert "Resuming at step 3" in cli("train", f"resume={tmp_path}/a=b")


def without(run, key):
    checkpoint = run.checkpoint()
    del checkpoint[key]
    torch.save(checkpoint, run.path / "checkpoints/last.pt")
    return run


def test_a_part_that_an_older_checkpoint_lacks_starts_fresh(stopped, resume, unbroken):
    run = resume(without(stopped(), "guard_state_dict"))
    assert "no guard_state_dict, so that starts fresh" in run.output
    assert largest_difference(run.weights, unbroken().weights) == 0


def test_a_checkpoint_that_does_not_say_where_the_run_is_is_refused(stopped, resume):
    assert (
        "no loader_state_dict" in resume(without(stopped(), "loader_state_dict"), expect=2).output
    )


@pytest.mark.slow
def test_the_run_of_format_1_opens_and_resumes(cli, resume, train):
    run = Run(Path(shutil.copytree(ROOT / "tests/fixtures/format_1", "old")))
    earlier = run.lines
    assert "Interrupted, at step 8" in cli("report", run.path)
    resume(run)
    expected = json.loads((ROOT / "tests/fixtures/format_1_outcome.json").read_text())
    assert run.lines[: len(earlier)] == earlier and run.summary["step"] == 18
    assert run.summary["last"] == pytest.approx(expected["last"], rel=1e-4)
    assert run.summary["test"] == pytest.approx(expected["test"], rel=1e-4)


@pytest.mark.parametrize("file", ["summary.json", "checkpoints/last.pt"])
def test_a_newer_format_is_refused(stopped, resume, file):
    run = stopped()
    if file.endswith("json"):
        (run.path / file).write_text(json.dumps(run.summary | {"format_version": 2}))
    else:
        torch.save(run.checkpoint() | {"format_version": 2}, run.path / file)
    assert "from a newer truestep" in resume(run, expect=2).output


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_loading_never_runs_code(refused):
    torch.save({"model_state_dict": Trap()}, "trap.pt")
    assert "could run code" in refused("init_from=trap.pt") and not Path("sprung").exists()
    with pytest.raises(checkpoint_files.DamagedCheckpoint):
        checkpoint_files.read_checkpoint(Path("trap.pt"))


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "words"), [(0, "from 1 to 18"), (1, "from 7 to 18")])
def test_a_hole_in_the_history_is_said(train, resume, kept, words):
    file = (run := train(*TINY)).path / "metrics.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:kept]))
    assert words in resume(run, "trainer.epochs=4").summary["warnings"][0]
