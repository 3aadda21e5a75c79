"""The manual says what the code does."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, Run, assert_same_run, environment, finish, start
from truestep.config.mistakes import CONF
from truestep.config.registry import GROUPS, option_class
from truestep.config.schema import parse_config
from truestep.errors import ALLOWABLE
from truestep.utils.keys import flatten, show

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONFIGURATION = (ROOT / "docs/configuration.md").read_text()
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in CONFIGURATION.splitlines()
    if line.startswith("| `")
]


def names_in(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_configuration_page_has_every_key_and_no_other():
    defaults = flatten(parse_config({}).plain())
    keys = {key for key in defaults if key.partition(".")[0] not in GROUPS}
    for group, options in GROUPS.items():
        for name in options:
            keys |= {
                f"{group}.{key}"
                for key in option_class(group, name)(name=name).model_dump(by_alias=True)
                if key != "name"
            }
    groups = {*GROUPS, "experiment", "hydra/launcher", "hydra/sweeper"}
    assert {name for row in ROWS for name in names_in(row[0])} - groups == keys
    for key, default, *_ in ROWS:
        if key.strip("`") in defaults and key.strip("`").partition(".")[0] not in GROUPS:
            assert default == f"`{show(defaults[key.strip('`')])}`", key


def test_the_configuration_page_has_every_option():
    listed = {row[0].strip("`"): names_in(row[1]) for row in ROWS if len(row) == 2}
    assert {group: listed[group] for group in GROUPS} == {g: list(o) for g, o in GROUPS.items()}
    assert set(listed["experiment"]) == {file.stem for file in CONF.glob("experiment/*.yaml")}


def test_the_python_reference_is_current():
    script = runpy.run_path(ROOT / "scripts/write_api_page.py")
    assert script["page"]() == script["PAGE"].read_text(), "run scripts/write_api_page.py"


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nothing.md", "data.md#nothing", "../src/nothing.py"])
def test_a_broken_link_fails_the_site(target):
    for name in ("docs", "scripts"):
        shutil.copytree(ROOT / name, name)
    for name in ("README.md", "CHANGELOG.md", "mkdocs.yml", "src", "conf", "examples", "tests"):
        Path(name).symlink_to(ROOT / name)
    with Path("docs/secrets.md").open("a") as page:
        page.write(f"\n[Broken]({target})\n")
    built = subprocess.run(
        [sys.executable, "-m", "mkdocs", "build"], capture_output=True, text=True
    )
    assert built.returncode and "Aborted with 1 warnings" in built.stdout + built.stderr


# The tutorial's study, cut to a few updates and trials.
SHORTER = {
    "experiment=tutorial": "experiment=tutorial trainer.max_steps=12 scheduler.warmup_steps=2",
    "max_minutes=0.01": "max_minutes=1e-9",
    "lr=0.002,0.006,0.02,0.06": "lr=0.006,0.02",
    "max_steps=400,800,1600": "max_steps=10,20",
    "seed=0,1,2": "seed=0,1",
}


def runnable_commands(page):
    """Return the lines after a $ that name no file of the reader's own."""
    lines = re.findall(r"^\$ (.*)", page.read_text().replace("\\\n", ""), re.MULTILINE)
    for long, short in SHORTER.items() if page.name == "tutorial.md" else ():
        assert any(long in line for line in lines), long
        lines = [line.replace(long, short) for line in lines]
    return [line for line in lines if not re.search(r"\b(FILE|DIR)\b", line)]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(runnable_commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, cli, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("outputs"))
    shutil.copy(ROOT / "train.py", ".")
    Path("input.txt").write_text("to be or not to be, that is the question. " * 100)
    for line in runnable_commands(page):
        words = shlex.split(line, comments=True)
        status = int(found[1]) if (found := re.search(r"# exits with (\d+)", line)) else 0
        if words[0] == "cd":
            monkeypatch.chdir(words[1])
        elif words[0] == "truestep":
            cli(*words[1:], expect=status)
        elif words[:2] == ["python", "train.py"]:
            cli("train", *words[2:], expect=status)
        else:
            path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
            assert (
                subprocess.run(line, shell=True, env=environment(PATH=path), timeout=200).returncode
                == status
            )
    if page.name == "tutorial.md":
        assert_same_run(Run(Path("outputs/stopped")), Run(Path("outputs/first")))
        assert "tabular" in Path("rates.tex").read_text()


def test_the_table_of_findings_has_every_name_and_no_other():
    table = (ROOT / "docs/guarantees.md").read_text().partition("## Allow")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(ALLOWABLE)


@pytest.mark.slow
def test_each_port_ends_on_the_weights_of_its_original():
    """The guide's last block compares them."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/porting.md").read_text())
    assert blocks[-1].count("\nassert_same_weights(") == 4
    Path("ported.py").write_text("\n\n".join(blocks))
    result = finish(start(script="ported.py"))
    assert result.status == 0, result.output
    assert not any(Run(run.parent).summary["warnings"] for run in Path().glob("*/*/summary.json"))
