"""Plain Hydra is the reference: truestep gives its result, or refuses by name before training."""

import csv
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import instantiate

from support import ROOT, Run, assert_same_run, environment, finish, start
from support.hydra_cache import cached_hydra  # noqa: F401
from support.hydra_users import echo
from truestep.config.schema import parse_config
from truestep.errors import UsageError
from truestep.utils import user_code
from truestep.utils.keys import flatten

USERS = "support.hydra_users"
SHORT = ("data.points=60", "trainer.max_steps=4", "trainer.checks=false")
RECORDING = (*SHORT, "model=custom", f"model._target_={USERS}.recording_model")
WHERE = "+model.where=${hydra:runtime.output_dir}/figures"
TAG = "+model.tag=${now:%H-%M-%S.%f}"
COLOUR = "+hydra.job.env_set.COLOUR=red"


def plain_hydra(*overrides):
    fixed = ("-m", "report=false", "device=cpu", "hydra.sweep.dir=plain")
    numbered = ("hydra.sweep.subdir=${hydra.job.num}", "hydra.run.dir=unused")
    result = finish(
        start(*fixed, *numbered, *overrides, script=ROOT / "tests/support/hydra_users.py")
    )
    assert result.status == 0, result.output
    return [config_of(folder) for folder in sorted(Path("plain").glob("[0-9]*"))]


def trials(folder="sweep"):
    with Path(folder, "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(list(Path(folder).rglob("summary.json")))
    return [Path(folder, row["run"]).absolute() for row in rows]


def config_of(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


def seen_in(folder):
    return json.loads((folder / "seen.json").read_text())


def assert_knows_its_folder(folder):
    seen = seen_in(folder)
    assert (seen["folder"], seen["where"]) == (str(folder), f"{folder}/figures")


def diary():
    return f"+hydra.callbacks.diary={{_target_:{USERS}.Diary,file:'{Path.cwd()}/diary.txt'}}"


def read_diary():
    lines = Path("diary.txt").read_text().splitlines()
    Path("diary.txt").unlink()
    return lines


@pytest.mark.slow
def test_interpolations_resolve_for_each_trial_as_in_plain_hydra(sweep):
    overrides = (*RECORDING, "seed=1,2", "optimizer=sgd,adam", "data.split_seed=${seed}", COLOUR)
    overrides += ("+model.tag=${hydra:runtime.choices.optimizer}_${oc.env:COLOUR}", diary())
    overrides += ("+model.where=${optimizer.lr}", "scheduler.warmup_steps=${hydra:job.num}")
    expected, events = plain_hydra(*overrides), read_diary()
    sweep(*overrides)
    assert len(expected) == 4 and read_diary() == events
    for folder, config in zip(trials(), expected, strict=True):
        assert config.items() <= config_of(folder).items()
    assert sweep(*overrides).count("finished earlier") == 4


@pytest.mark.slow
def test_a_key_that_follows_the_seed_is_averaged_and_the_best_can_be_run_again(sweep, train):
    output = sweep(*SHORT, "seed=1,2", "data.split_seed=${seed}", "data.noise=${hydra:job.num}")
    assert "data.split_seed" not in Path("sweep/sweep.csv").read_text()
    command = [word.strip("'") for word in output.split("again:\n")[1].splitlines()[0].split()]
    assert_same_run(train(*command[2:]), Run(trials()[0]))


@pytest.mark.slow
def test_a_sweep_that_names_its_folder_and_the_time_is_found_again(sweep, at_step):
    overrides = (*RECORDING, WHERE, TAG)
    at_step(2)
    sweep(*overrides, "seed=1,2", expect=75)
    Path("sweep").rename("moved")
    assert "finished earlier" not in sweep(*overrides, "seed=1,2", folder="moved")
    assert sweep(*overrides, "seed=0,1,2", folder="moved").count("finished earlier") == 2
    assert len(trials("moved")) == 3
    for folder in trials("moved"):
        assert_knows_its_folder(folder)
    assert len(json.loads((trials("moved")[0] / "run.json").read_text())["starts"]) == 2


@pytest.mark.slow
def test_the_parallel_launcher_runs_each_trial_as_a_hydra_job(sweep):
    launcher = ("hydra/launcher=parallel", "hydra.launcher.workers=1")
    settings = (COLOUR, diary(), "hydra.job.chdir=true", "hydra/job_logging=default")
    sweep(*RECORDING, WHERE, *launcher, *settings, "+model.fail=false,true", expect=1)
    assert read_diary()[1:-1] == [
        "job start 0",
        "job end COMPLETED",
        "job start 0",
        "job end FAILED",
    ]
    for folder in trials():
        assert_knows_its_folder(folder)
        assert (seen_in(folder)["cwd"], seen_in(folder)["colour"]) == (str(folder), "red")
        assert (folder / "truestep.log").read_text().count("a line of mine") == 1


@pytest.mark.slow
def test_trials_can_be_named_as_in_plain_hydra(sweep):
    numbered = (*RECORDING, WHERE, "hydra.sweep.subdir=runs/${hydra.job.num}")
    sweep(*numbered, "seed=1,2", "hydra.output_subdir=.hydra")
    assert trials() == [Path("sweep/runs", name).absolute() for name in "01"]
    for folder in trials():
        assert_knows_its_folder(folder)
        assert (folder / ".hydra/overrides.yaml").exists()
    assert sweep(*numbered, "seed=1,2,3").count("finished earlier") == 2
    assert "two configs (seed: 1 → 0)" in sweep(*numbered, "seed=0,1", expect=2)
    assert "two configs" in sweep("hydra.sweep.subdir=same", "seed=0,1", folder="new", expect=2)


def test_a_run_keeps_its_hydra_settings_when_repeated_moved_and_resumed(
    train, resume, at_step, cli, monkeypatch
):
    monkeypatch.setenv("TOKEN", "a secret")
    overrides = (*RECORDING, WHERE, TAG, COLOUR, diary(), "hydra.job.chdir=true")
    overrides += ("hydra.job.env_copy=[TOKEN]",)
    at_step(1)
    run = train(*overrides, expect=75)
    assert_knows_its_folder(run.path)
    at_step(2)
    train(*overrides, folder=run.path, expect=75)
    moved, tag = Run(run.path.rename(run.path.with_name("moved"))), config_of(Path("moved"))
    at_step(3)
    resume(moved, expect=75)
    assert_knows_its_folder(moved.path)
    seen = seen_in(moved.path)
    assert (seen["cwd"], seen["colour"], seen["tag"]) == (str(moved.path), "red", tag["model.tag"])
    resume(moved, *overrides, "+hydra.job.env_set.OTHER=1", "++hydra.job.env_set.COLOUR=blue")
    assert seen_in(moved.path)["colour"] == "blue" and "COLOUR" not in os.environ
    assert read_diary() == ["run start", "job start 0", "job end COMPLETED", "run end"] * 4
    assert "a secret" not in (moved.path / "run.json").read_text()
    assert_same_run(moved, train(*RECORDING))
    (moved.path / "seen.json").unlink()
    cli("evaluate", moved.path)
    assert seen_in(moved.path)["folder"] == str(moved.path)


def test_the_doctor_gives_own_code_the_runs_folder(cli):
    cli("doctor", *RECORDING, WHERE, COLOUR, "hydra.run.dir=checked", "hydra.job.chdir=true")
    folder = Path("checked").absolute()
    assert_knows_its_folder(folder)
    assert (seen_in(folder)["cwd"], seen_in(folder)["colour"]) == (str(folder), "red")


def test_callbacks_see_a_failure(train):
    run = train(*RECORDING, "+model.fail=true", diary(), expect=1)
    assert 'raise ValueError("planted failure")' in run.output
    assert read_diary() == ["run start", "job start 0", "job end FAILED", "run end"]


@pytest.mark.slow
def test_logging_settings_apply_to_own_code(train):
    assert "a line of mine" not in train(*RECORDING).output
    assert "a line of mine" in train(*RECORDING, "hydra.verbose=mine").output
    silenced = train(*RECORDING, "hydra/job_logging=disabled")
    assert (silenced.path / "rank0.log").read_text()


@pytest.mark.slow
def test_options_are_found_on_the_search_path_and_placed_by_package(train, resume):
    Path("my_configs/model").mkdir(parents=True)
    Path("my_configs/__init__.py").touch()
    Path("my_configs/model/mine.yaml").write_text(
        f"defaults: [custom]\n_target_: {USERS}.recording_model\nwhere: here\n"
    )
    overrides = ("hydra.searchpath=[pkg://my_configs]", "model=mine", "+optimizer@model.tag=sgd")
    run = train(*SHORT, *overrides, "~model.where")
    assert seen_in(run.path)["where"] is None and seen_in(run.path)["tag"]["momentum"] == 0.9
    assert "already finished" in resume(run, *overrides, "~model.where").output
    assert "config.yaml" in resume(run, "--cfg", "job", expect=2).output
    assert "can't be applied" in resume(run, "+optimizer@model.other=sgd", expect=2).output


@pytest.mark.slow
def test_hydra_mode_makes_a_sweep(cli):
    cli("train", *SHORT, "report=false", "hydra.mode=MULTIRUN", "hydra.sweep.dir=sweep", "seed=0,1")
    assert len(trials()) == 2


def test_a_key_whose_default_is_off_can_be_removed(train):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ntrainer: {patience: 3}")
    run = train(*SHORT, "experiment=mine", "~trainer.patience", "~logger")
    assert config_of(run.path)["trainer.patience"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("~trainer.clip_norm", "bring back the default, trainer.clip_norm=1.0"),
        ("~trainer", "bring back the default"),
        ("~scheduler", "can't do without scheduler"),
        ("experiment=no_schedule", "can't do without scheduler"),
        ("experiment=headless", "# @package _global_"),
        ("trainer.epochs=???", "needs a value: trainer.epochs="),
        ("seed=${nothing}", "'nothing' not found"),
        ("seed=${oc.env:NOT_SET}", "NOT_SET"),
        ("model@teacher=mlp", "No option is chosen at model@teacher"),
        ("data=csv data.path=a,b.csv", "write \"data.path='a,b.csv'\""),
        ("-m data=csv data.path=a,b.csv", "write \"data.path='a,b.csv'\""),
        ("hydra.run.dir=c,d", "write \"hydra.run.dir='c,d'\""),
        ("-m hydra.sweep.dir=c,d", "write \"hydra.sweep.dir='c,d'\""),
        ("--lr 0.1", "write optimizer.lr=0.1"),
        ("--batch-size=8", "write trainer.batch_size=8"),
        ("--optimizer sgd", "write optimizer=sgd"),
        ("--resolve", "only applies to --cfg"),
        ("--package model", "only applies to --cfg"),
        ("--run -m", "exclude each other"),
        ("--experimental-rerun config.pickle", "use resume="),
        ("-m seed=range(0,0)", "seed=range(0,0) gives no values"),
        ("-m optimizer=glob(x*)", "gives no values"),
        ("-m hydra/launcher=submitit_local", "hydra/launcher=parallel"),
        ("-m hydra/launcher=submitit_slurm", "hydra/launcher=slurm"),
        ("-m hydra/launcher=joblib", "hydra/launcher=parallel"),
        ("hydra.run.dir=table.csv", "table.csv is a file"),
        ("-m hydra.sweep.dir=table.csv/inside", "table.csv is a file"),
        ("hydra.output_subdir=.", "would overwrite"),
        ("hydra.job.env_copy=[NOT_SET]", "'NOT_SET' is not set"),
        ("+hydra.callbacks.mine._target_=nowhere.Mine", "hydra.callbacks"),
        ("init_from=table.csv", "is not a checkpoint"),
        ("data=csv data.path=~no_such_user/x", "home folder of the user"),
        ("hydra.run.dir=~no_such_user/x", "home folder of the user"),
        ("resume=~no_such_user/x", "home folder of the user"),
        ("trainer.threads=100000", "at most 1024"),
        ("data.num_workers=100000", "at most 1024"),
        ("optimizer._target_=torch.optim.SGD +optimizer._args_=[0.1]", "by name"),
        ("model._target_=torch.nn.Linear +model._args_=3", "must be a list"),
        ("model._target_=torch.nn.Tanh +model._partial_=yes", "true or false"),
        ("model._target_=torch.nn.Linear +model._args_=[2] +model.in_features=2", "also given"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(cli, arguments, words):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/headless.yaml").write_text("trainer: {epochs: 1}")
    Path("conf/experiment/no_schedule.yaml").write_text(
        "# @package _global_\ndefaults: [{override /scheduler: null}]"
    )
    for name in ("table.csv", "a,b.csv"):
        Path(name).write_text("a,b\n1,2\n")
    assert words in cli("train", *arguments.split(), expect=2)
    assert not list(Path().glob("outputs/*"))


def test_the_doctor_explains_a_flag_too(cli):
    assert "write optimizer.lr=0.1" in cli("doctor", "--lr", "0.1", expect=2)


def comparable(value):
    if isinstance(value, partial):
        return "partial", value.func, comparable(value.args), comparable(value.keywords)
    if isinstance(value, dict):
        return type(value), {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [comparable(item) for item in value]
    return type(value), value


ECHO = {"_target_": f"{USERS}.echo"}
CALLS = [
    {"_args_": [1, [2], ECHO | {"a": 3}], "b": {"c": [ECHO]}},
    {"a": ECHO | {"_partial_": True, "_args_": [1], "b": ECHO}},
    {"a": ECHO | {"_partial_": False, "_convert_": "partial", "b": [1]}},
    {"_recursive_": False, "_args_": [ECHO], "a": ECHO | {"_partial_": True}},
    {"a": ECHO | {"_recursive_": False, "b": ECHO}, "c": ECHO},
    {"a": {"_recursive_": False, "b": ECHO | {"c": ECHO}}},
    {"_convert_": "object", "_partial_": False, "a": {"b": [1]}, "name": "mine"},
]


@pytest.mark.parametrize("keys", CALLS)
def test_reserved_keys_mean_what_they_do_to_hydra(keys):
    expected = comparable(instantiate(ECHO | keys, _convert_="all"))
    option = parse_config({"model": ECHO | keys}).model
    assert comparable(option.instantiate("model", {})) == expected
    assert comparable(user_code.build_nested(ECHO | keys, "model.part")) == expected
    assert not option.arguments("model").keys() & set(user_code.RESERVED_KEYS)


def test_omegaconf_containers_are_refused():
    assert user_code.build_nested(ECHO | {"_convert_": "none", "a": 1}, "part") == echo(a=1)
    with pytest.raises(UsageError, match=r"part\._convert_=none"):
        user_code.build_nested(ECHO | {"_convert_": "none", "a": [1]}, "part")


@pytest.mark.slow
def test_truestep_completes_a_partial_option(train):
    whole = (*SHORT, "model._target_=torch.nn.Linear", "optimizer._target_=torch.optim.RMSprop")
    partials = [f"+{group}._partial_=true" for group in ("model", "optimizer", "task")]
    partials += ["+optimizer.params=???", "+model._args_=[2]"]
    for loss in ("torch.nn.CrossEntropyLoss", f"{USERS}.scaled_loss"):
        expected = train(*whole, f"task._target_={loss}")
        assert_same_run(train(*whole, f"task._target_={loss}", *partials), expected)
    doubled = train(*whole, f"task._target_={loss}", *partials, "+task.scale=2")
    ratio = torch.tensor(doubled.logged("train/loss")) / torch.tensor(expected.logged("train/loss"))
    assert ratio.tolist() == pytest.approx([2] * len(ratio), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["python train.py", "truestep train"])
def test_bash_completes_a_line(program):
    """In an interactive bash on a terminal, with a real Tab."""
    shutil.copy(ROOT / "train.py", ".")
    typed = [
        f'eval "$({program} -sc install=bash)"',
        f"{program} optimizer=sg\t optimizer.mom\t\x01echo completed: ",
        "exit\n",
    ]
    keyboard, terminal = os.openpty()
    os.write(keyboard, "\n".join(typed).encode())
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "--norc", "-i"],
        stdin=terminal,
        capture_output=True,
        text=True,
        env=environment(PATH=path, HISTFILE=os.devnull, INPUTRC=os.devnull),
        start_new_session=True,
        timeout=100,
    )
    os.close(keyboard)
    os.close(terminal)
    assert result.stdout == f"completed: {program} optimizer=sgd optimizer.momentum=\n"
