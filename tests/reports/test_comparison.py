"""`ls` and `compare`, on folders that are written by hand, and the verdict's error rates."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

from support import environment
from truestep.analysis.differences import is_free
from truestep.analysis.significance import Verdict, lead_of
from truestep.config.registry import GROUPS, option_class
from truestep.config.schema import parse_config
from truestep.storage.code.code_copy import CodeCopy, SourceFile
from truestep.storage.provenance import OwnEdits
from truestep.utils.keys import flatten
from truestep.utils.options import OnResume


def made(folder, loss, status="finished", test=0.5, data="abc", code=None, **keys):
    config = {"seed": 0, "trainer": {"threads": "auto"}, "data": {"name": "csv", "split_seed": 0}}
    config |= {"optimizer": {"name": "adamw", "lr": 0.001}, "model": {"name": "mlp"}}
    for key, value in keys.items():
        group, _, name = key.rpartition("__")
        (config[group] if group else config)[name] = value
    summary = {"status": status, "step": 2, "monitor": "val/loss", "monitor_mode": "min"}
    summary |= {"best": {"step": 2, "val/loss": loss}, "test": {"test/loss": test}}
    lines = [{"step": 1, "val/loss": loss + 1}, {"step": 2, "val/loss": loss}]
    (folder := Path(folder)).mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "run.json").write_text(json.dumps({"data": {"fingerprint": {"data.path": data}}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if code:
        CodeCopy({"nets.py": SourceFile("/nets.py", code.encode())}).write(folder / "code")


def setting(name, losses, **more):
    for seed, loss in enumerate(losses):
        made(f"runs/{name}/{seed}", loss, seed=seed, **more)


@pytest.fixture
def compared(cli):
    return lambda *more: json.loads(cli("compare", "runs", "--format=json", *more))


LOW, HIGH = [1.0, 1.2, 0.9], [2.0, 2.25, 1.88]


def test_settings_are_named_by_what_sets_them_apart_and_chosen_on_validation(compared):
    setting("a", HIGH, test=0.1, trainer__threads=2)
    setting("b", LOW, test=0.9, optimizer__name="sgd", optimizer__momentum=0.9)
    result = compared()
    first, second = result["settings"]
    assert (first["name"], second["name"]) == ("optimizer=sgd", "optimizer=adamw")
    expected = stats.ttest_1samp(LOW, 0).confidence_interval()
    assert (first["count"], first["mean"]) == (3, pytest.approx(np.mean(LOW)))
    assert (first["low"], first["high"]) == pytest.approx(tuple(expected))
    on_test = compared("--metric=test/loss")
    assert result["winner"] == on_test["winner"] == "optimizer=sgd"
    assert [one["mean"] for one in on_test["settings"]] == pytest.approx([0.9, 0.1])


def test_only_finished_runs_count_and_each_seed_once(compared, cli):
    setting("a", LOW)
    setting("again", LOW)
    made("runs/stopped", 0.0, "interrupted", seed=3)
    made("runs/split", 1.0, data__split_seed=1)
    setting("b", [0.1, 0.1], optimizer__lr=1)
    made("runs/exploded", 0.1, "diverged", optimizer__lr=1, seed=2)
    result = compared("runs/a")
    assert [(one["count"], one["diverged"]) for one in result["settings"]] == [(4, 0), (2, 1)]
    notes = " ".join(result["notes"])
    assert result["winner"] is None and "1 interrupted" in notes and "split: 3 runs" in notes
    assert "Did you mean test/loss" in cli("compare", "runs", "--metric=test/los", expect=2)
    assert "None of these runs has finished" in cli("compare", "runs/stopped", expect=2)


def test_other_data_or_code_makes_another_setting_and_is_said(compared, cli):
    setting("a", LOW, code="A = 1")
    setting("b", HIGH, code="A = 2  # <script>")
    made("runs/commented", 1.1, seed=3, code="A = 1  # the same")
    result = compared()
    assert [(one["name"], one["count"]) for one in result["settings"]] == [
        ("code=A", 4),
        ("code=B", 3),
    ]
    cli("compare", "runs", "--out=page.html")
    page = Path("page.html").read_text()
    assert "-A = 1\n+A = 2  # &lt;script&gt;" in page and page.count("<img") == 1
    assert not list(Path().glob("*.png"))
    setting("c", [0.1, 0.11, 0.12], data="corrected", code="A = 1")
    result = compared()
    assert result["winner"] is None and "validation data differ" in " ".join(result["notes"])
    assert len(result["settings"]) == 3


def test_numbers_count_by_value_and_other_generated_data_has_no_winner(compared):
    setting("a", LOW, model__scale=1, data__name="spiral", data__noise=0.1)
    made("runs/more", 1.1, seed=3, model__scale=1.0, data__name="spiral", data__noise=0.1)
    setting("b", HIGH, model__scale=2, data__name="spiral", data__noise=0.1)
    assert [one["count"] for one in compared()["settings"]] == [4, 3] and compared()["winner"]
    setting("c", [3, 4, 5], model__scale=2, data__name="spiral", data__noise=0.5)
    assert "validation data differ" in compared()["notes"][0] and not compared()["winner"]


def test_an_edit_to_truestep_is_the_same_code_once_it_is_committed(compared):
    edited = {"src/truestep/engine/loop.py": "1"}
    own = [
        OwnEdits("a", digest="old"),
        OwnEdits("a", "", edited, "new"),
        OwnEdits("b", digest="new"),
    ]
    own.append(OwnEdits("b", "", {"conf/experiment/unused.yaml": "1"}, "new"))
    for seed, edits in enumerate(own):
        made(f"runs/{seed}", seed, seed=seed)
        CodeCopy({}, edits).write(Path(f"runs/{seed}/code"))
    assert [one["count"] for one in compared()["settings"]] == [1, 3]


def test_digests_that_look_like_huge_numbers_stay_apart(compared):
    setting("a", LOW, model__revision="12e4567")
    setting("b", HIGH, model__revision="13e4567")
    assert [one["count"] for one in compared()["settings"]] == [3, 3]


def test_a_damaged_summary_is_named(cli):
    made("runs/a", 1.0)
    Path("runs/a/summary.json").write_text('{"status": "finished",}')
    assert "summary.json is damaged" in json.loads(cli("ls", "runs", "--json"))[0]["reason"]


def test_a_config_needs_no_particular_key(compared):
    setting("a", LOW)
    for file in Path("runs").rglob("config.yaml"):
        file.write_text(f"seed: {file.parent.name}\nrate: 1e-3\n")
    assert compared()["settings"][0]["count"] == 3


AWKWARD = ["a_b & 50% #1 {x} $y$", "\\input{/etc/hostname} ~^ <b>|*", "[=1+1]--é"]


def awkward():
    for number, name in enumerate(AWKWARD):
        setting(
            number,
            [loss + number for loss in (LOW if number else [-1, -1.1, -1.02])],
            model__tag=name,
        )


def test_users_names_stay_text(cli):
    awkward()
    rows = list(csv.DictReader(io.StringIO(cli("compare", "runs", "--format=csv"))))
    assert [row["name"] for row in rows[:3]] == [f"model.tag={name}" for name in AWKWARD]
    markdown = cli("compare", "runs", "--format=markdown").splitlines()
    assert all(line.replace("\\|", "").count("|") == 6 for line in markdown[:5])
    assert "<b>" not in markdown[3] and r"\input{" not in cli("compare", "runs", "--format=latex")


def many_keys():
    for number in range(70):
        keys = {f"model__a_rather_long_name_{key}": f"W{number % (key + 2)}" for key in range(5)}
        made(f"runs/{number}", 1 + number, optimizer__lr=1 / (1 + number), **keys)


def many_columns():
    for number in range(24):
        keys = {
            "model__width": 2 ** (number // 2),
            "model__tag": "MW/very_long" * 9 + "ab"[number % 2],
        }
        setting(number, [loss + number for loss in LOW], **keys)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(
    ("make", "more"), [(awkward, []), (many_keys, []), (many_columns, ["--pivot=width"])]
)
def test_the_latex_table_compiles_and_fits_its_pages(cli, make, more):
    make()
    cli("compare", "runs", "--out=table.tex", *more)
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\end{document}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"")
    assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout


def has_winner(scores):
    ordered = sorted(scores, key=np.mean)
    return Verdict({str(i): dict(enumerate(row)) for i, row in enumerate(ordered)}).has_winner


@pytest.mark.parametrize(("seeds", "settings"), [(2, 2), (3, 2), (5, 2), (10, 2), (3, 4)])
@pytest.mark.slow
def test_equal_settings_seldom_have_a_winner(seeds, settings):
    draws = np.random.default_rng(0).normal(size=(1000, settings, seeds))
    assert np.mean([has_winner(scores) for scores in draws]) <= 0.064  # 5%, and two errors of that


@pytest.mark.slow
def test_scores_that_move_in_steps_make_no_more_winners():
    accuracies = np.random.default_rng(0).binomial(50, 0.96, size=(1000, 2, 2)) / 50
    assert np.mean([has_winner(scores) for scores in accuracies]) <= 0.05


def test_a_lead_of_three_standard_deviations_is_found():
    draws = np.random.default_rng(0).normal(size=(1000, 2, 5)) + np.array([[0], [3]])
    assert np.mean([has_winner(scores) for scores in draws]) >= 0.9


def test_runs_are_paired_only_if_they_share_their_seeds():
    low, high = [1.0, 5.0, 9.0], [1.1, 5.11, 9.12]
    paired = lead_of(dict(enumerate(low)), dict(enumerate(high)))
    apart = lead_of(dict(enumerate(low)), dict(enumerate(high, start=3)))
    assert paired.p == stats.ttest_rel(low, high).pvalue / 2
    assert apart.p == stats.ttest_ind(low, high, equal_var=False).pvalue / 2


def test_the_suggested_seeds_would_mostly_settle_it():
    verdict = Verdict({"a": {0: 0.0, 1: 0.0, 2: 0.0}, "b": {0: 0.0, 1: 1.0, 2: 2.0}})
    seeds = 3 + verdict.more_seeds(verdict.leads["b"])
    assert f"about {seeds - 3} more seeds" in str(verdict)
    differences = np.random.default_rng(0).normal(1, 1, size=(2000, seeds))
    assert 0.75 < np.mean(stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05) < 0.87


@pytest.mark.parametrize("seeds", [2, 3])
def test_seeds_that_agree_exactly_are_not_called_noise(seeds):
    verdict = Verdict(
        {"a": dict.fromkeys(range(seeds), 0.7), "b": dict.fromkeys(range(seeds), 1.3)}
    )
    assert verdict.has_winner == (seeds == 3)
    assert "agree exactly" in str(verdict) and "noise between seeds" not in str(verdict)


def test_ls_filters_by_value_and_imports_no_torch(cli):
    setting("a", LOW)
    setting("b", HIGH, optimizer__name="sgd", optimizer__lr=1)
    made("runs/.hidden", 1.0)
    made("runs/damaged", 1.0)
    Path("runs/damaged/config.yaml").write_text("{")

    def folders(*filters):
        listing, warning = cli("ls", "runs", "--json", *filters).splitlines()
        assert "damaged/config.yaml can't be read" in warning
        return sorted(one["folder"] for one in json.loads(listing))

    assert len(folders()) == 7 and folders("status=failed") == ["runs/damaged"]
    assert folders("optimizer.lr=1e-3", "seed=0,2") == ["runs/a/0", "runs/a/2"]
    assert (
        folders("optimizer=sgd", "seed=1") == folders("optimizer.lr=1.0", "seed=1") == ["runs/b/1"]
    )
    assert "Did you mean optimizer.lr" in cli("ls", "runs", "optimizer.rl=1", expect=2)
    header, first, *_ = cli("ls", "runs/a").splitlines()
    assert header.split() == ["run", "status", "val/loss", "age", "seed"]
    assert first.split()[:3] == ["runs/a/0", "finished", "1.0000"]
    code = (
        "import sys; from truestep.commands.cli import main; main(['ls']); main(['compare', '.'])"
    )
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


def test_the_keys_that_make_no_other_setting_are_those_that_the_schema_calls_free():
    config = parse_config({})
    rules = {key: config.on_resume(key) for key in flatten(config.plain())}
    for group, options in GROUPS.items():
        for option in (option_class(group, name)(name=name) for name in options):
            own = option.model_dump(exclude={"name"})
            rules |= {f"{group}.{key}": option.on_resume(key) for key in own}
    free = {key for key, rule in rules.items() if rule == OnResume.FREE}
    assert set(filter(is_free, rules)) == free - {"code"} | {"resume"}
