"""The manual says what the code does."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, environment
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
    ):
        assert target.startswith("https://") or (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE
            )
            assert anchor in [h.lower().replace(" ", "-").replace("'", "") for h in headings]


def runnable_commands(page):
    """Return the lines after a $ that name no file of the reader's own."""
    lines = re.findall(r"^\$ (.*)", page.read_text(), re.MULTILINE)
    return [line for line in lines if not re.search(r"\b(FILE|DIR)\b", line)]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(runnable_commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, cli, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("outputs"))
    shutil.copy(ROOT / "train.py", ".")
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


def test_the_table_of_findings_has_every_name_and_no_other():
    table = (ROOT / "docs/guarantees.md").read_text().partition("## Allow")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(ALLOWABLE)
