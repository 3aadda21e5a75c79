"""A sweep's trials run one copy of the code, on one version of the data."""

import shutil
from pathlib import Path

import pytest

from support import TINY, Run, assert_same_run, contents
from support.checkout import FILES, MINE, edit, forget, write
from support.hydra_cache import cached_hydra  # noqa: F401
from support.sweeps import rows
from support.tables import write_clean

pytestmark = pytest.mark.usefixtures("checkout")


def trial(number):
    return Run(Path("sweep", rows()[number]["run"]))


def test_trials_run_the_copy_although_the_checkout_changes_under_them(sweep, train):
    alone = train(*MINE, "seed=1")
    spoil = "\nPath('parts/constants.py').write_text('FACTOR = 0.0')\n"
    write({"nets.py": FILES["nets.py"] + spoil})
    sweep(*MINE, "seed=0,1")
    assert Path("parts/constants.py").read_text() == "FACTOR = 0.0"
    assert_same_run(trial(1), alone)
    assert (trial(1).path / "code/parts/constants.py").read_text() == FILES["parts/constants.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [(), ("conf/experiment/sizes.yaml", "16", "8")], ids=["module", "config"]
)
def test_a_sweep_is_not_extended_with_changed_code_until_code_says_which(sweep, train, change):
    alone = train(*MINE, "seed=2")
    sweep(*MINE, "seed=0,1")
    edit(*change)
    before = contents("sweep")
    refusal = sweep(*MINE, "seed=0,1,2", expect=2)
    assert (change or ["parts/constants.py"])[0] in refusal and "code=saved" in refusal
    assert contents("sweep") == before

    output = sweep(*MINE, "seed=0,1,2", "code=saved")
    assert output.count("finished earlier") == 2 and "truestep rerun sweep/seed-" in output
    assert_same_run(trial(2), alone)
    assert "code" not in rows()[0]

    assert "They count as other settings" in sweep(*MINE, "seed=3", "code=current")
    assert [row["code"] for row in rows()] == ["A", "A", "A", "B"]
    sweep(*MINE, "seed=4")


@pytest.mark.slow
def test_comments_and_a_fixed_failure_need_no_word(sweep):
    edit(new="1 / 0")
    sweep(*MINE, "seed=0,1", expect=1)
    edit(old="1 / 0", new="1.0")
    sweep(*MINE, "seed=0,1")
    edit(new="1.0  # one")
    edit("conf/experiment/short.yaml", "trainer:", "hydra: {verbose: false}\ntrainer:")
    sweep(*MINE, "seed=0,1,2")
    assert [row["status"] for row in rows()] == ["finished"] * 3 and "code" not in rows()[0]


@pytest.mark.slow
def test_a_sweep_without_a_copy_can_be_extended(sweep):
    sweep(*MINE, "seed=0")
    for folder in list(Path("sweep").rglob("code")):
        shutil.rmtree(folder)
    assert "has no copy" in sweep(*MINE, "seed=0,1", "code=saved", expect=2)
    assert "finished earlier" in sweep(*MINE, "seed=0,1")


@pytest.mark.slow
def test_a_sweep_is_not_extended_on_changed_data(sweep):
    table = write_clean(Path("birds.csv"))
    data = ("data=csv", f"data.path={table}", "data.target=species", *TINY[1:])
    sweep(*data, "seed=0,1")
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    assert "data has changed since this sweep began" in sweep(*data, "seed=2", expect=2)
    assert "data has changed" in sweep(*data, "data.split_seed=1,2", expect=2)
    assert len(rows()) == 2


@pytest.mark.slow
def test_a_copy_reads_its_packages_data_and_leaves_out_its_neighbours(sweep):
    lines = "import importlib.resources; importlib.import_module('torch.nn')\n"
    lines += "importlib.resources.files('parts').joinpath('words.txt').read_text()\n"
    write({"nets.py": FILES["nets.py"] + lines, "parts/words.txt": ""})
    sweep(*MINE, "seed=0")
    assert not Path("sweep/code/unused.py").exists()


@pytest.mark.slow
def test_every_trial_keeps_a_module_that_no_import_statement_names(sweep):
    write({"nets.py": FILES["nets.py"] + "exec('import unused')"})
    assert sweep(*MINE, "seed=0,1").count("lacks unused.py") == 1
    assert (trial(1).path / "code/unused.py").exists()
    write({"unused.py": "A = 1"})
    assert "unused.py" in sweep(*MINE, "seed=2", expect=2)


@pytest.mark.slow
def test_saved_code_needs_none_of_the_users_files(sweep):
    sweep(*MINE, "seed=0")
    for name in ("conf", "parts"):
        shutil.rmtree(name)
    forget()
    sweep(*MINE, "seed=0,1", "code=saved")
    assert [row["status"] for row in rows()] == ["finished"] * 2


@pytest.mark.slow
def test_an_edit_splits_only_the_settings_that_use_the_file(sweep):
    both = ("model=mine,mlp", "experiment=short")
    sweep(*both, "seed=0")
    edit()
    sweep(*both, "seed=1", "code=current")
    versions = [(row["model"], row["code"]) for row in rows()]
    assert versions == [("mine", "A"), ("mlp", "A"), ("mine", "B"), ("mlp", "A")]


@pytest.mark.slow
def test_a_sweep_goes_on_in_a_moved_checkout(sweep, at_step, monkeypatch, tmp_path_factory):
    data = ("data=csv", f"data.path={write_clean(Path('b.csv'))}", "data.target=species", *TINY[1:])
    sweep(*data, "seed=0")
    at_step(2)
    sweep(*data, "seed=0,1", expect=75)
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("other") / "checkout"))
    assert sweep(*data, "seed=0,1,2").count("finished earlier") == 1
    assert [row["status"] for row in rows()] == ["finished"] * 3 and "data.path" not in rows()[0]
    Path("b.csv").write_text("\n".join(Path("b.csv").read_text().splitlines()[:-1]))
    assert "data has changed" in sweep(*data, "seed=3", expect=2)


@pytest.mark.slow
def test_splits_are_averaged_as_seeds_are_and_test_metrics_are_shown(sweep, cli):
    output = sweep(*TINY, "data.split_seed=0,1", "optimizer.lr=1e-3,1e-2")
    assert "data.split_seed" not in output.partition("rank")[2].splitlines()[0]
    assert "paired t-test" in output
    assert float(rows()[3]["test/accuracy"]) == trial(3).summary["test"]["test/accuracy"]
    cli("report", "sweep")
    page = Path("sweep/report.html").read_text()
    assert page.count("<th>test/accuracy</th>") == 2 and 'alt="validation curves"' in page


@pytest.mark.slow
def test_report_does_not_take_unrelated_runs_for_a_grid(train, cli):
    for name in "ab":
        train(*TINY, folder=Path("all", name))
    assert "`truestep compare` compares them" in cli("report", "all", expect=2)
