"""hydra/sweeper=search."""

import signal
from pathlib import Path

import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from support import Killed, assert_same_run
from support.sweeps import SMALL, rows, table, trial
from truestep.sweep import search
from truestep.sweep.halving import Candidate
from truestep.sweep.search import dimension_of

SEARCH = (*SMALL, "hydra/sweeper=search")
RATE = "optimizer.lr=tag(log,interval(1e-4,1))"


@pytest.mark.slow
def test_it_repeats_itself_after_a_kill_and_its_trials_are_plain_runs(sweep, at_step, train):
    space = (*SEARCH, RATE, "optimizer=sgd,adamw", "model.depth=range(1,4)", "seed=0,1")
    space += ("hydra.sweeper.trials=12", "hydra.sweeper.batch=2", "hydra.sweeper.pauses=[0.2]")
    output = sweep(*space, "report=true", folder="unbroken")
    at_step(12, signal.SIGKILL)
    with pytest.raises(Killed):
        sweep(*space)
    sweep(*space, "hydra.sweeper.seed=1", "hydra.sweeper.trials=1", folder="other")
    assert rows("other")[0]["optimizer.lr"] != rows("unbroken")[0]["optimizer.lr"]
    sweep(*space)
    assert table() == table("unbroken")
    assert [row["seed"] for row in rows()][:15] == ["0"] * 12 + ["1"] * 3
    assert {row["status"] for row in rows()} == {"finished", "stopped"}
    assert all(float(f"{(rate := float(row['optimizer.lr'])):.3g}") == rate for row in rows())

    alone = train(*output.split("again:\n")[1].splitlines()[0].split()[2:])
    best = output.split("first trial:\n")[1].split()[2]
    assert_same_run(alone, trial({"run": Path(best).name}))
    page = Path("unbroken/report.html").read_text()
    assert page.count('alt="against') == 3 and 'alt="budget"' in page


@pytest.mark.slow
def test_a_setting_that_suits_only_the_first_seed_does_not_win(sweep):
    Path("lucky_nets.py").write_text(
        "import torch\n"
        "def net(kind, seed):\n"
        "    layer = torch.nn.Linear(2, 3).requires_grad_(False)\n"
        "    layer.weight.zero_()\n"
        "    error = {'lucky': 3.0 * seed, 'steady': 1.0}[kind]\n"
        "    layer.bias.copy_(torch.tensor([error, 0, 0])).requires_grad_()\n"
        "    return layer\n"
    )
    model = ("model._target_=lucky_nets.net", "+model.kind=lucky,steady", "+model.seed=${seed}")
    settings = ("hydra/sweeper=search", "hydra.sweeper.finalists=1", "hydra.sweeper.keep=1")
    settings += ("hydra.sweeper.trials=5", "trainer.checks=false")
    output = sweep(*model, *settings, "seed=0,1,2", "optimizer.lr=0", "trainer.max_steps=5")
    assert "1 challenger" in output and "model.kind=steady" in output.split("again:")[1]


def test_diverged_trials_steer_it_away():
    later = []
    for seed in range(4):
        study, places = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
        for _ in range(60):
            asked = study.ask()
            places.append(place := asked.suggest_float("x", 0, 1))
            search._tell(study, asked, Candidate([], {0.2: [1.0, 1.0]}, is_broken=place < 0.7))
        later += places[30:]
    assert sum(place < 0.7 for place in later) < 0.3 * len(later)


def test_ctrl_c_between_two_batches_prints_how_to_go_on(sweep, monkeypatch):
    monkeypatch.setattr(search, "_tell", lambda *_: signal.raise_signal(signal.SIGTERM))
    space = (*SEARCH, RATE, "hydra.sweeper.trials=2", "hydra.sweeper.batch=1")
    assert "To go on" in sweep(*space, expect=75)


def test_a_small_space_runs_each_setting_once(sweep):
    space = (*SEARCH, "model.activation=relu,tanh", "hydra.sweeper.trials=12")
    sweep(*space, "hydra.sweep.subdir=${hydra.job.num}")
    assert sorted(row["model.activation"] for row in rows()) == ["relu", "tanh"]


@pytest.mark.slow
def test_two_proposals_cannot_share_a_folder(sweep):
    space = (*SEARCH, RATE, "hydra.sweep.subdir=${oc.select:seed}")
    assert "to two configs" in sweep(*space, expect=2)


@pytest.mark.slow
def test_a_best_value_at_the_end_of_its_interval_is_named(sweep):
    output = sweep(
        *SEARCH, "trainer.max_steps=1", "model.depth=int(interval(1,2))", "model.width=4,8"
    )
    assert "model.depth, 1, is near the end" in output and "model.width," not in output


@pytest.mark.slow
def test_values_that_do_not_go_together_are_named_and_left_out(sweep):
    space = ("optimizer.lr=0.1,0.001", "scheduler.min_lr=0,0.01", "hydra.sweeper.trials=15")
    assert "scheduler.min_lr=0.01 is left out" in sweep(*SEARCH, *space) and len(rows()) == 3


@pytest.mark.parametrize(
    ("space", "fits", "distinct"),
    [
        ("interval(0.99,0.999)", lambda text: 0.99 <= float(text) < 0.999 and len(text) < 8, 150),
        ("interval(0,1)", lambda text: 0 < float(text) < 1, 150),
        ("int(interval(1,3))", lambda text: text in ("1", "2"), 2),
        ("tag(log,int(interval(8,512)))", lambda text: 8 <= int(text) < 512, 50),
        ("range(0,1,0.25)", lambda text: float(text) in (0, 0.25, 0.5, 0.75), 4),
        ("0.5,null,auto,[1,2]", lambda text: text in ("0.5", "null", "auto", "[1,2]"), 4),
    ],
)
def test_proposals_are_readable_values_of_hydras_space(space, fits, distinct):
    dimension = dimension_of(OverridesParser.create().parse_override(f"a.b={space}"))
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    values = {dimension.suggest(study.ask()) for _ in range(200)}
    assert all(map(fits, [*values, *dimension.samples()])) and len(values) >= distinct


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("seed=0,1", "nothing to search"),
        ("optimizer.lr=tag(log,interval(0,1))", "above 0"),
        ("optimizer.lr=interval(1,0.1)", "lower number"),
        ("optimizer.lr=tag(lgo,interval(0.1,1))", "but not lgo"),
        ("optimizer.rl=interval(0.1,1)", "Did you mean optimizer.lr"),
        ("model.width=interval(4,8)", "int(interval(4,8))"),
        ("model.dropout=interval(0,2)", "model.dropout"),
    ],
)
def test_a_space_with_a_mistake_is_refused_before_any_trial(sweep, override, words):
    assert words in sweep(*SEARCH, override, expect=2)
    assert not Path("sweep").exists()
