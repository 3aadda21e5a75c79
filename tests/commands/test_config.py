import re
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path

import pytest
import yaml

from support import ROOT, TINY, own
from support.hydra_cache import cached_hydra  # noqa: F401
from truestep.config.compose import composing
from truestep.config.registry import GROUPS, option_class
from truestep.config.schema import parse_config
from truestep.utils.environment import CONF
from truestep.utils.keys import quoted


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("optimizer.lrr=0.1", "Did you mean optimizer.lr?"),
        ("+optimizer.lrr=0.1", "Did you mean optimizer.lr?"),
        ("+lr=0.1", "Did you mean optimizer.lr?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("++trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("+trainr.epochs=3", "Did you mean trainer.epochs?"),
        ("trainer.max_epochs=3", "Did you mean trainer.epochs?"),
        ("optimzer=sgd", "Did you mean optimizer?"),
        ("optimizer=adamww", "Did you mean adamw?"),
        ("experiment=fashion", "Did you mean fashion_"),
        ("optimizer.momentum=0.9", "belongs to optimizer=sgd"),
        ("optimizer.lr=-1", "a number of at least 0"),
        ("optimizer.lr=fast", "a number of at least 0"),
        ("optimizer.lr=nan", "a number of at least 0"),
        ("trainer.batch_size=0", "a whole number of at least 1"),
        ("trainer.batch_size=true", "a whole number of at least 1"),
        ("trainer.epochs=1.5", "a whole number"),
        ("trainer.micro_batch_size=0", "at least 1, or auto, or null"),
        ("model.dropout=1", "at least 0 and below 1"),
        ("model.activation=rule", "relu or leaky_relu"),
        ("optimizer.betas=[0.9]", "a list of 2"),
        ("optimizer.groups=[{patern:a}]", "pattern: text"),
        ("scheduler.warmup_steps=11 trainer.max_steps=10", "Choose 0 to 10"),
        ("scheduler.warmup_steps=34 trainer.epochs=1", "Choose 0 to 33"),
        ("scheduler.min_lr=1", "above the peak rate"),
        ("trainer.monitor=val/acuracy", "Did you mean val/accuracy?"),
        ("trainer.monitor=val/rmse", "is not measured in this run"),
        ("trainer.monitor=test/accuracy", "must be a validation metric"),
        ("trainer=3", "group of keys"),
        ("device=gpu", "auto, cpu, cuda"),
        ("data=csv", "needs data.path"),
        ("data=csv data.path=nowhere.csv", "nowhere.csv does not exist"),
        ("task.loss=l1", "no meaning here"),
        ("task.class_weights=[1,2]", "each of the 3 classes"),
        ("model=cnn", "needs images"),
        ("model=custom", "needs model._target_"),
        ("model._target_=nets.Mine", "there is no nets.py"),
        ("model._target_=support.parts.plian", "Did you mean plain?"),
        ("model._target_=support.parts.plain +model.widht=3", "Did you mean width?"),
        ("model._target_=support.parts.plain model.width=3", "write +model.width"),
        ("optimizer.lr=0.1,0.2", "add --multirun"),
        ("seed=range(2)", "requires --multirun"),
        ("+seed=1", "seed exists already"),
        ("hydra/launcher=parallel", "Add --multirun"),
        ("distributed=ddp", "torchrun --standalone"),
        ("data.drop_last=true trainer.batch_size=5000", "leaves no batch"),
        ("epochs", "An override is KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(refused, overrides, words):
    message = refused(*overrides.split())
    assert words in message and len(message.splitlines()) <= 4


def test_a_default_warm_up_shrinks(train):
    assert train(*TINY, "trainer.max_steps=1").logged("lr") == [0.003]


def test_the_yaml_and_the_schema_agree():
    for group, options in GROUPS.items():
        assert {file.stem for file in (CONF / group).glob("*.yaml")} == set(options)
    with composing() as composer:
        assert composer.plain(composer.compose([])) == parse_config({}).plain()
        for names in zip_longest(*GROUPS.values()):  # one option of each group at a time
            chosen = {group: name for group, name in zip(GROUPS, names, strict=True) if name}
            written = composer.plain(composer.compose([f"{g}={n}" for g, n in chosen.items()]))
            for group, name in chosen.items():
                declared = option_class(group, name)(name=name).model_dump(by_alias=True)
                assert {"name": "custom"} | written[group] == declared


@pytest.mark.parametrize("name", [file.stem for file in (CONF / "experiment").glob("*.yaml")])
def test_experiments_compose(name):
    with composing() as composer:
        composed = composer.compose([f"experiment={name}"])
        if "path" in composed.data:
            composed.data.path = "somewhere"
        assert composer.checked(composed).optimizer.lr > 0


@pytest.mark.parametrize("text", ["a=b,c", "it's", "Größe (cm)", "back\\slash\\", "\\'", "007x"])
def test_quoting_survives_hydras_parser(text):
    with composing() as composer:
        assert composer.parse([f"key={quoted(text)}"])[0].value() == text


def test_own_options_and_experiments(train):
    for name, content in {
        "model/mine": {"defaults": ["custom"], "_target_": "support.parts.plain", "width": 5},
        "experiment/short": {
            "defaults": [{"override /model": "mine"}],
            "trainer": {"max_steps": 2},
        },
    }.items():
        Path(f"conf/{name}").parent.mkdir(parents=True)
        header = "# @package _global_\n" if "experiment" in name else ""
        Path(f"conf/{name}.yaml").write_text(header + yaml.safe_dump(content))
    run = train("experiment=short", "model.width=6", "model.init=xavier")
    assert run.summary["step"] == 2 and run.weights["0.weight"].shape == (6, 2)


@pytest.mark.slow
def test_arguments_that_share_a_name_with_truesteps_keys_arrive(train, resume, at_step):
    Path("named_parts.py").write_text(
        "import torch\n"
        "def net(in_features, out_features, name):\n"
        "    sizes = (in_features, len(name)), (len(name), out_features)\n"
        "    return torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sizes))\n"
        "def data(classes):\n"
        "    return [(torch.randn(2), n % classes) for n in range(40)]\n"
    )
    overrides = ("model=custom", "model._target_=named_parts.net", "+model.name=seven..")
    overrides += ("data._target_=named_parts.data", "+data.classes=5", "trainer.max_steps=4")
    at_step(2)
    run = resume(train(*overrides, expect=75), *overrides)
    assert run.weights["1.weight"].shape == (5, 7)


def test_an_exception_in_own_code_keeps_its_traceback(train):
    run = train(*own("model", "Eventful", event="raise", at=9), expect=1)
    assert 'raise ValueError("planted failure")' in run.output
    assert (run.summary["status"], run.summary["reason"]) == (
        "failed",
        "ValueError: planted failure",
    )
    assert "Traceback" in (run.path / "rank0.log").read_text()


def imports_of(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True
    )
    return result.stdout, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_shows_the_groups_without_importing_torch():
    text, imported = imports_of(ROOT / "train.py", "--help")
    shown = re.findall(r"(?m)^(\S+): ", text.partition("== Groups ==")[2].partition("== Keys")[0])
    assert set(shown) == {*GROUPS, "experiment", "hydra/launcher", "hydra/sweeper"}
    assert "hydra" in imported and not imported & {"torch", "wandb", "matplotlib"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "train optimizer.lrr=1",
        "train +optimizer.lrr=1",
        "train -m +lr=1,2",
        "doctor lr=1",
        "report RUN",
    ],
)
def test_quick_commands_leave_torch_alone(train, arguments):
    if "RUN" in arguments:
        train(*TINY, folder=Path("RUN"))
    _, imported = imports_of("-m", "truestep", *arguments.split())
    assert "truestep.commands.cli" in imported and not imported & {"torch", "wandb"}
    assert ("matplotlib" in imported) == ("RUN" in arguments) == Path("RUN/report.html").exists()
