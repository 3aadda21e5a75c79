"""A secret reaches the user's code, and no file, page, table, logger or message."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from support import TINY, finish, start, stateful, tiered
from support.short_runs import fit, linear
from truestep.utils.concealing import conceal_override, is_secret

TOKEN, OTHER = "made-up-4711", "made-up-0815"
GATED = ("model._target_=support.stateful.Gated", TINY[0], *TINY[2:])
FROM_ENV = "+model.token=${oc.env:HUB}"


def assert_nowhere(*texts):
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "conf"]
    assert files and [path for path in files if b"made-up-" in path.read_bytes()] == []
    assert not list(Path().rglob("*made-up-*"))
    assert not any("made-up-" in text for text in texts)


def received():
    return [bytes.fromhex(line).decode() for line in Path("received.hex").read_text().split()]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *((name, TOKEN, True) for name in ("token", "hf_token", "use_auth_token", "SLACK_TOKEN")),
        *((name, TOKEN, True) for name in ("apiKey", "AWS_SECRET_ACCESS_KEY", "client_secret")),
        *((name, "abc", True) for name in ("password", "PGPASSWORD", "db_pwd")),
        *((name, TOKEN, False) for name in ("pad_token", "cls_token", "tokenizer", "sort_key")),
        *((name, TOKEN, False) for name in ("PWD", "secret_dir", "token_type", "forward_pass")),
        ("token", "<|endoftext|>", False),
        ("use_auth_token", True, False),
        ("max_token", 512, False),
    ],
)
def test_what_is_a_secret(name, value, expected):
    assert is_secret(name, value) == expected


@pytest.mark.parametrize(
    "override",
    [
        "+data.db=sql://${oc.env:USER}@host",
        "+data.db=sql://${oc.env:USER}:${oc.env:PASSWORD}@host",
        r"+data.db=sql\://me\:$\{secret\:data.db\}@host",
        "+data.url=https://example.org:8080/files?page=a@b",
        "+model.token=null",
        "+model.tokenizer={pad_token:'<pad>',max_token:5}",
    ],
)
def test_an_override_without_a_secret_stays_as_it_is(override):
    assert conceal_override(override) == override


WAYS = {
    "a variable": (FROM_ENV, TOKEN),
    "typed": (f"+model.token={TOKEN}", TOKEN),
    "a variable's name": ("+model.other=Bearer ${oc.env:MY_API_KEY}", f"Bearer {TOKEN}"),
    "a URL": (f"+model.other=sql://me:{TOKEN}@host/db", f"sql://me:{TOKEN}@host/db"),
    "a URL's variable": ("+model.other=sql://me:${oc.env:HUB}@host", f"sql://me:{TOKEN}@host"),
    "a dict": (f"+model.other={{name:me,password:{TOKEN}}}", {"name": "me", "password": TOKEN}),
}


@pytest.mark.parametrize("way", tiered(list(WAYS), quick=["a variable", "a URL", "a dict"]))
def test_it_reaches_the_code_and_nothing_else(train, cli, monkeypatch, way):
    monkeypatch.setenv("HUB", TOKEN)
    monkeypatch.setenv("MY_API_KEY", TOKEN)
    override, expected = WAYS[way]
    run = train(*GATED, override, "hydra.output_subdir=.hydra", report=way == "typed")
    assert set(received()) == {str(expected)}
    assert_nowhere(run.output, cli("train", *GATED, override, "--cfg=all", "--resolve"))


def test_a_resume_takes_todays_value_of_the_variable(train, resume, cli, at_step, monkeypatch):
    monkeypatch.setenv("HUB", TOKEN)
    at_step(2)
    run = train(*GATED, FROM_ENV, expect=75)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["model"]["token"] == FROM_ENV[13:]
    monkeypatch.delenv("HUB")
    assert "variable HUB" in resume(run, expect=2).output
    monkeypatch.setenv("HUB", OTHER)
    at_step(4)
    resume(run, expect=75)
    assert received()[-1] == OTHER
    assert "Resuming" in train(*GATED, f"+model.token={TOKEN}", folder=run.path).output
    assert received()[-1] == TOKEN
    assert_nowhere()


def test_a_command_that_needs_a_typed_secret_again_is_refused(train, resume, cli, monkeypatch):
    run = train(*GATED, f"+model.token={TOKEN}")
    for command in (["evaluate", run.path], ["rerun", run.path]):
        assert "'+model.token=${oc.env:NAME}'" in cli(*command, expect=2)
    assert "oc.env" in resume(run, "trainer.epochs=4", expect=2).output
    monkeypatch.setenv("TRUESTEP_MODEL_TOKEN", OTHER)
    assert "val/loss" in cli("evaluate", run.path) and received()[-1] == OTHER
    monkeypatch.setenv("HUB", TOKEN)
    resume(run, "trainer.epochs=4", FROM_ENV)
    assert received()[-1] == TOKEN


def test_an_exception_that_quotes_it_is_recorded_without_it(train):
    run = train(*GATED, f"+model.token={TOKEN}", "+model.is_refused=true", expect=1)
    assert "401 for" in run.summary["reason"]
    assert_nowhere(run.output)


def test_a_key_that_follows_a_secret_is_one_too(train, monkeypatch):
    monkeypatch.setenv("HUB", TOKEN)
    assert_nowhere(train(*GATED, "+model.copy=${model.token}", FROM_ENV).output)


def test_a_password_that_is_also_a_word_of_the_config_breaks_nothing(train, resume, monkeypatch):
    shutil.copy(stateful.__file__, "warehouse.py")
    monkeypatch.setenv("HUB", "warehouse")
    words = ("model._target_=warehouse.Gated", *GATED[1:], "+model.other=sql://me:${oc.env:HUB}@db")
    resume(train(*words), "trainer.epochs=4")
    assert set(received()) == {"sql://me:warehouse@db"}


def test_runs_that_differ_only_in_a_secret_are_one_setting(train, cli, monkeypatch):
    monkeypatch.setenv("HUB", TOKEN)
    ways = enumerate([FROM_ENV, f"+model.token={OTHER}"])
    runs = [train(*GATED, way, f"seed={seed}").path for seed, way in ways]
    assert len(json.loads(cli("compare", *runs, "--format=json"))["settings"]) == 1
    assert "token" not in cli("ls", ".")


@pytest.mark.parametrize("launcher", ["basic", pytest.param("parallel", marks=pytest.mark.slow)])
def test_a_swept_secret_tells_trials_apart(sweep, cli, launcher):
    words = (*GATED, f"+model.token={TOKEN},{OTHER}", f"hydra/launcher={launcher}")
    output = sweep(*words)
    assert set(received()) == {TOKEN, OTHER} and sweep(*words).count("finished earlier") == 2
    assert len(json.loads(cli("compare", "sweep", "--format=json"))["settings"]) == 2
    assert_nowhere(output, cli("compare", "sweep", "--out=table.tex"), cli("ls", "sweep"))


@pytest.mark.slow
def test_a_sweep_goes_on_with_a_new_secret_from_a_config_file(sweep, cli, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", TOKEN)
    Path("conf/model").mkdir(parents=True)
    option = "defaults: [custom]\n_target_: support.stateful.Gated\ntoken: {}  # mine\n"
    words = ("model=mine", *TINY[:1], "trainer.epochs=1", "hydra.job.env_copy=[MY_API_KEY]")
    for token, seeds in ((TOKEN, "0"), (OTHER, "0,1")):
        Path("conf/model/mine.yaml").write_text(option.format(token))
        output = sweep(*words, f"seed={seeds}")
    assert output.count("finished earlier") == 1 and received()[-1] == OTHER
    assert_nowhere(cli("report", "sweep"), cli("compare", "sweep", "--out=page.html"))


def test_slurm_gets_no_typed_secret(sweep, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    output = sweep(*GATED, f"+model.token={TOKEN}", "hydra/launcher=slurm", expect=2)
    assert "'+model.token=${oc.env:NAME}'" in output and not Path("sweep").exists()


@pytest.mark.slow
def test_wandb_gets_it_neither_from_the_config_nor_from_the_command():
    words = (*GATED, f"+model.token={TOKEN}", "logger=wandb", "report=false", "hydra.run.dir=run")
    result = finish(start(*words, WANDB_X_DISABLE_META="false", HOME=str(Path.cwd())))
    assert result.status == 0 and list(Path("run").rglob("*.wandb")), result.output
    assert_nowhere(result.output)


def test_fit_keeps_a_secret_in_its_settings_out():
    settings = {"scheduler._target_": "support.stateful.gated_shape", "scheduler.api_key": TOKEN}
    fit(linear, settings | {"scheduler": "custom"})
    assert set(received()) == {TOKEN}
    files = [file for file in Path().rglob("*.*") if file.suffix != ".py"]  # this one is copied
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []


@pytest.mark.slow
def test_the_pages_and_tables_of_an_older_run_hide_its_secret(train, cli):
    runs = [train(*GATED, f"+model.token={TOKEN}", f"seed={n}") for n in (0, 1)]
    for run, secret in zip(runs, (TOKEN, OTHER), strict=True):
        for name in ("config.yaml", "run.json"):
            text = (run.path / name).read_text().replace("${secret:model.token}", secret)
            (run.path / name).write_text(text.replace('"limits"', '"unknown"'))
    outputs = [cli("ls", "."), cli("compare", ".", "--format=latex"), cli("report", runs[0].path)]
    assert "made-up-" not in "".join([*outputs, (runs[0].path / "report.html").read_text()])
    cli("train", f"resume={runs[1].path}", "trainer.epochs=4")
    assert received()[-1] == OTHER
