"""A run keeps its code, says when that has changed, and can go back to it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

import truestep
from support import ROOT, TINY, Run, assert_same_run, contents, environment, largest_difference
from support.checkout import FILES, MINE, edit, forget, write
from support.hydra_cache import cached_hydra  # noqa: F401
from support.tables import write_clean
from truestep.storage.code import discovery
from truestep.storage.code.meaning import meaning_of

pytestmark = pytest.mark.usefixtures("checkout")


def copied(run, name="code"):
    files = (path for path in (run.path / name).rglob("*") if path.is_file())
    return {str(path.relative_to(run.path / name)) for path in files} - {"truestep.diff"}


def test_the_copy_has_what_was_used_and_nothing_else(train, monkeypatch):
    monkeypatch.setenv("SECRET", "hidden-token")
    run = train(*MINE)
    used = {name for name in FILES if name.endswith((".py", ".yaml")) and "unused" not in name}
    assert copied(run) == used | {"code.json"}
    assert all((run.path / "code" / name).read_text() == FILES[name] for name in used)
    assert not any(b"hidden-token" in content for content, _ in contents(run.path).values())
    packages = json.loads((run.path / "run.json").read_text())["starts"][0]["packages"]
    assert (packages["torch"], packages["yaml"]) == (torch.__version__, yaml.__version__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ("import importlib; importlib.import_module('parts.' + 'unused')", "parts/unused.py"),
        ("import sys; sys.path.append('lib'); import far; sys.path.pop()", "far.py"),
        ("exec('import unused')", "unused.py"),
        ("import lib.far", "lib/far.py"),
    ],
)
def test_other_ways_to_import_are_followed(train, cli, lines, found):
    write({"nets.py": FILES["nets.py"] + lines, "lib/far.py": ""})
    assert found in copied(run := train(*MINE))
    for name in ("lib", "parts"):
        shutil.rmtree(name)
    Path("unused.py").unlink()
    forget()
    sys.modules.pop("lib", None)
    assert "is bit-identical" in cli("rerun", run.path)


def test_past_the_size_limit_the_rest_is_named(train, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_BYTES", len(FILES["nets.py"]) + 10)
    run = train(*MINE)
    assert "nets.py" in copied(run) and "parts/scaling.py" in run.summary["warnings"][0]


def test_a_resume_names_the_change_and_code_saved_undoes_it(train, resume, at_step):
    whole = train(*MINE)
    at_step(5)
    stopped = train(*MINE, expect=75)
    other = Run(Path(shutil.copytree(stopped.path, "other")).absolute())
    edit()
    back = resume(stopped, "code=saved")
    assert_same_run(back, whole)
    assert not back.summary["warnings"] and not (back.path / "code-2").exists()

    assert "has changed since this run: parts/constants.py." in resume(other, expect=2).output
    resume(other, "code=current")
    assert largest_difference(other.weights, whole.weights) > 1e-3
    assert (other.path / "code/parts/constants.py").read_text() == "FACTOR = 1.0\n"
    assert (other.path / "code-2/parts/constants.py").read_text() == "FACTOR = 0.25\n"


@pytest.mark.slow
def test_comments_and_layout_are_no_change(train, resume):
    run = train(*MINE)
    edit("nets.py", '"""A model."""', '"""Another\nwording."""\n# and a comment\n\n')
    edit("parts/constants.py", "1.0", "(\n  1.00)")
    assert not resume(run, "trainer.epochs=3").summary["warnings"]
    assert not (run.path / "code-2").exists()


@pytest.mark.slow
def test_a_folder_cannot_ask_for_its_own_code(train, resume):
    run = train(*MINE, "code=saved")
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert config["code"] is None
    (run.path / "config.yaml").write_text(yaml.safe_dump(config | {"code": "saved"}))
    (run.path / "code/parts/constants.py").write_text("raise SystemExit('it ran')")
    assert "it ran" not in resume(run, "trainer.epochs=3", expect=2).output
    assert resume(run, "trainer.epochs=3", "code=current").summary["step"] == 18


@pytest.mark.slow
def test_the_other_commands_name_the_change_and_take_the_copy(train, cli):
    run = train(*MINE)
    Path("points.csv").write_text("x,y\n0.5,-1.2\n")
    commands = [
        ("evaluate", run.path),
        ("predict", run.path, "points.csv", "--out=out.npy"),
        ("export", run.path, "--format=torchscript", "--out=out.pt"),
    ]
    before = [cli(*command) for command in commands], Path("out.npy").read_bytes()
    assert "Warning" not in "".join(before[0])
    edit()
    assert all("parts/constants.py" in cli(*command, expect=2) for command in commands)
    outputs = [cli(*command, "--code=current") for command in commands]
    assert f"but the run logged {run.summary['best']['val/loss']:.4f}" in outputs[0]
    assert Path("out.npy").read_bytes() != before[1]
    assert ([cli(*one, "--code=saved") for one in commands], Path("out.npy").read_bytes()) == before


@pytest.mark.slow
def test_weights_that_no_longer_fit_are_put_down_to_the_code(train, resume, cli):
    run = train(*MINE)
    edit("nets.py", "nn.Tanh(),", "nn.Tanh(), nn.Tanh(),")
    longer = resume(run, "trainer.epochs=3", "code=current", expect=2).output
    for output in (longer, cli("evaluate", run.path, "--code=current", expect=2)):
        assert "weights don't fit" in output and "saved runs" in output


@pytest.mark.slow
def test_a_run_without_a_copy_goes_on_but_has_no_saved_code(train, resume, cli):
    shutil.rmtree((run := train(*MINE)).path / "code")
    assert "has no copy" in resume(run, "code=saved", "trainer.epochs=3", expect=2).output
    output = cli("rerun", run.path)
    assert "the current code is used" in output and "is bit-identical" in output
    assert not resume(run, "trainer.epochs=3").summary["warnings"]


def test_rerun_says_whether_it_is_bit_identical_and_why_not(train, cli):
    run = train(*MINE)
    edit()
    assert "is bit-identical" in cli("rerun", run.path, "hydra.run.dir=again")
    assert (Path("again/code/parts/constants.py")).read_text() == FILES["parts/constants.py"]
    assert "What differs: parts/constants.py." in cli("rerun", run.path, "--code=current")
    assert "from step 6 on. What differs: seed: 0 → 1." in cli("rerun", run.path, "seed=1")
    assert "holds a run" in cli("rerun", run.path, "hydra.run.dir=again", expect=2)


@pytest.mark.slow
def test_a_finished_run_whose_data_has_changed_is_refused(train, resume):
    table = write_clean(Path("birds.csv"))
    overrides = ("data=csv", f"data.path={table}", "data.target=species", *TINY[1:])
    run = train(*overrides)
    assert "already finished" in train(*overrides, folder=run.path).output
    table.write_text("\n".join(table.read_text().splitlines()[:-1]))
    before = contents(run.path)
    assert "data has changed" in train(*overrides, folder=run.path, expect=2).output
    table.unlink()
    assert "already finished" in resume(run).output and contents(run.path) == before


def fit(model, seed=0, task=None):
    x = torch.randn(20, 2, generator=torch.Generator().manual_seed(seed))
    settings = {"report": False, "device": "cpu"}
    data = TensorDataset(x, x.sum(1, keepdim=True))
    return truestep.fit(model, data, task=task, epochs=1, folder="run", settings=settings)


def chain(middle=None, width=4):
    return nn.Sequential(nn.LazyLinear(width), middle or nn.Dropout(0.1), nn.Linear(width, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": chain(width=5)}, "another model"),
        ({"model": chain(nn.Tanh())}, "another model"),
        ({"model": chain(nn.Dropout(0.2))}, "another model"),
        ({"model": chain(), "seed": 1}, "data has changed"),
        ({"model": chain(), "task": nn.HuberLoss(delta=2.0)}, "another task"),
    ],
)
def test_fit_refuses_a_folder_that_holds_something_else(arguments, words):
    first = fit(model := chain(), task=nn.HuberLoss())
    assert fit(model, task=nn.HuberLoss()) == fit(chain(), task=nn.HuberLoss()) == first
    last_layer = arguments["model"][2].weight.clone()
    with pytest.raises(truestep.UsageError, match=words):
        fit(**{"task": nn.HuberLoss()} | arguments)
    assert arguments["model"][2].weight.equal(last_layer)


def test_fit_keeps_the_code_and_refuses_an_edited_model_its_old_result(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    assert "parts/constants.py" in copied(Run(fit(__import__("nets").Net(2, 1)).folder))
    edit("nets.py", "return scaled(", "return -scaled(")
    with pytest.raises(truestep.UsageError, match="its code has changed"):
        fit(__import__("nets").Net(2, 1))


@pytest.mark.slow
def test_an_edit_to_truestep_is_kept_as_a_patch_and_a_newer_truestep_is_no_change():
    def git(*words):
        identity = ("-c", "user.name=A", "-c", "user.email=a@example.org")
        subprocess.run(["git", *identity, *words], cwd="own", check=True, capture_output=True)

    def in_own(code):
        paths = environment(PYTHONPATH=str(Path("own/src").absolute()))
        imports = "from pathlib import Path; from truestep.storage.code import code_copy, discovery"
        command = [sys.executable, "-B", "-c", f"{imports}; {code}"]
        return subprocess.check_output(command, env=paths, text=True).strip()

    def changed():
        return in_own("print(discovery.changed_in_truestep(code_copy.read_copy(Path('kept'))))")

    shutil.copytree(ROOT / "src", "own/src", ignore=shutil.ignore_patterns("__pycache__"))
    for words in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(*words)
    loop = "own/src/truestep/engine/loop.py"
    edited = Path(loop).read_text() + "B = 2\n"
    write({loop: edited, "own/src/truestep/extra.py": "A = 1\n"})
    in_own("code_copy.CodeCopy({}).write(Path('kept'))")
    git("stash", "--include-untracked")
    assert changed() == "['src/truestep/engine/loop.py', 'src/truestep/extra.py']"
    git("apply", str(Path("kept/truestep.diff").absolute()))
    assert Path(loop).read_text() == edited
    write({"own/src/truestep/engine/averaging.py": "C = 3\n"})
    for words in (["add", "."], ["commit", "-m", "Newer"]):
        git(*words)
    assert changed() == "[]"


LOADS_BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location("bent", Path(__file__).parent / "plugins" / {})
spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["'bent.py'", "f'{spec_name}.py'"])
def test_a_file_that_is_loaded_by_its_path_is_kept_and_compared(train, cli, name):
    lines = "spec_name = 'bent'" + LOADS_BY_PATH.format(name)
    write({"nets.py": FILES["nets.py"] + lines, "plugins/bent.py": "A = 1"})
    run = train(*MINE)
    assert "by-path/plugins/bent.py" in copied(run) and "by-path/unused.py" not in copied(run)
    assert "is bit-identical" in cli("rerun", run.path)
    edit("plugins/bent.py", "1", "2")
    assert "plugins/bent.py" in cli("evaluate", run.path, expect=2)
    for command in (("rerun", run.path), ("evaluate", run.path, "--code=saved")):
        assert "plugins/bent.py has changed, and is loaded by its path" in cli(*command, expect=2)


@pytest.mark.slow
def test_a_module_that_is_edited_before_its_late_import_runs_as_it_was_copied(train):
    whole = train(*MINE)
    write({"nets.py": FILES["nets.py"] + "Path('parts/constants.py').write_text('FACTOR = 0.0')"})
    run = train(*MINE)
    assert_same_run(run, whole)
    assert (run.path / "code/parts/constants.py").read_text() == FILES["parts/constants.py"]


@pytest.mark.slow
def test_a_copied_checkout_uses_its_own_code(train, cli, monkeypatch, tmp_path_factory):
    train(*MINE, folder=Path("first"))
    forget()
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("other") / "checkout"))
    assert "Warning" not in cli("evaluate", "first")
    edit()
    assert "parts/constants.py" in cli("evaluate", "first", expect=2)
    assert "parts/constants.py" in cli("train", "resume=first", "trainer.epochs=3", expect=2)


@pytest.mark.slow
def test_saved_code_is_that_which_made_the_checkpoint(train, resume, cli):
    run = train(*MINE, "optimizer.lr=0.1")
    before = cli("evaluate", run.path, "--json")
    edit(new="-100.0")
    assert resume(run, "trainer.max_steps=13", "code=current").summary["best"]["step"] <= 12
    assert cli("evaluate", run.path, "--json", "--code=saved") == before
    assert "Warning" not in cli("evaluate", run.path, "--checkpoint=last", "--code=saved")


@pytest.mark.slow
def test_fit_names_other_first_weights_and_refuses_an_edited_helper(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    helper = "\nSLOPE = 2\ndef scaled(x):\n    return SLOPE * x\n"
    write({"nets.py": FILES["nets.py"].replace("from parts.scaling import scaled", "") + helper})

    def fit_from(seed):
        torch.manual_seed(seed)
        fit(__import__("nets").Net(2, 1))
        return "".join(capsys.readouterr())

    assert "other weights" not in fit_from(0) + fit_from(0)
    assert "began with other weights" in fit_from(1)
    for old, new in (("SLOPE = 2", "SLOPE = 3"), ("3\ndef scaled(x):", "2\ndef scaled(x, y=0):")):
        edit("nets.py", old, new)
        with pytest.raises(truestep.UsageError, match="its code has changed"):
            fit_from(0)


@pytest.mark.parametrize(
    "line", ["SEED = 1", "for seed in range(1): pass", "f(seed=1)", "{'seed': 1}", "manual_seed(1)"]
)
def test_only_seeds_are_left_out_of_the_meaning_without_seeds(line):
    def is_the_same(text):
        texts = (text, text.replace("1", "2"))
        return len({meaning_of("a.py", one, with_seeds=False) for one in texts}) == 1

    assert is_the_same(line) and not is_the_same(line.lower().replace("seed", "speed"))


def test_numbers_in_a_config_file_count_by_their_value():
    meanings = [meaning_of("a.yaml", f"a: [{v}]") for v in ("1e-3, 1", "0.001, 1.0", "0.002, 1")]
    assert meanings[0] == meanings[1] != meanings[2]
