import itertools

import pytest
import torch
from torch.optim import lr_scheduler as pytorch

from support import TINY, parts
from support.engine import flat, trainer_for

PEAK, STEPS, EPOCH = 0.02, 40, 6  # TINY has 84 training examples in batches of 16


def warm_up_then(optimizer, *later, at):
    rise = pytorch.LinearLR(optimizer, start_factor=1 / 5, total_iters=4)
    return pytorch.SequentialLR(optimizer, [rise, *later], at)


REFERENCES = {
    "cosine scheduler.warmup_steps=0 scheduler.min_lr=1e-3": lambda o: pytorch.CosineAnnealingLR(
        o, STEPS, 1e-3
    ),
    "cosine scheduler.warmup_steps=5": lambda o: warm_up_then(
        o, pytorch.CosineAnnealingLR(o, STEPS - 5), at=[5]
    ),
    "onecycle": lambda o: pytorch.OneCycleLR(o, PEAK, STEPS, cycle_momentum=False),
    "onecycle scheduler.pct_start=0.1 trainer.micro_batch_size=5": lambda o: pytorch.OneCycleLR(
        o, PEAK, STEPS, pct_start=0.1
    ),
    "cyclic": lambda o: pytorch.CyclicLR(o, PEAK / 10, PEAK, 5, cycle_momentum=False),
    "constant": lambda o: pytorch.ConstantLR(o, 1.0),
    "constant scheduler.warmup_steps=5": lambda o: pytorch.LinearLR(o, 1 / 5, total_iters=4),
    "wsd scheduler.warmup_steps=5": lambda o: warm_up_then(
        o, pytorch.LinearLR(o, 1.0, 0.0, 8), at=[32]
    ),
}


@pytest.fixture
def rates(train):
    def run(*overrides):
        return train(
            *TINY,
            f"optimizer.lr={PEAK}",
            f"trainer.max_steps={STEPS}",
            "trainer.log_every=1",
            *overrides,
        )

    return run


def reference_rates(make, after_update=lambda scheduler, step: scheduler.step()):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for step in range(1, STEPS + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        after_update(scheduler, step)
    return pytest.approx(rates, rel=1e-9)


@pytest.mark.parametrize("choice", REFERENCES)
def test_the_logged_rate_is_pytorchs(rates, choice):
    assert rates(*f"scheduler={choice}".split()).logged("lr") == reference_rates(REFERENCES[choice])


def test_cosine_per_epoch(rates):
    run = rates("scheduler.interval=epoch", "scheduler.warmup_steps=0")
    expected = reference_rates(
        lambda o: pytorch.CosineAnnealingLR(o, 7), lambda s, step: step % EPOCH or s.step()
    )
    assert run.logged("lr") == expected


@pytest.mark.parametrize(
    ("every", "monitor", "mode"), [(2 * EPOCH, "val/loss", "min"), (2, "val/accuracy", "max")]
)
def test_plateau_steps_once_per_evaluation(rates, every, monitor, mode):
    rule = ("scheduler.patience=0", "scheduler.factor=0.5", "scheduler.threshold=0.3")
    run = rates(
        "scheduler=plateau", *rule, f"trainer.eval_every={every}", f"trainer.monitor={monitor}"
    )
    scores = {line["step"]: line[monitor] for line in run.lines if monitor in line}
    expected = reference_rates(
        lambda o: pytorch.ReduceLROnPlateau(o, mode, factor=0.5, patience=0, threshold=0.3),
        lambda scheduler, step: step in scores and scheduler.step(scores[step]),
    )
    assert run.logged("lr") == expected and run.logged("lr")[-1] < PEAK


@pytest.mark.parametrize("batch_size", [4, 21])
def test_onecycle_fits_the_run_and_leaves_momentum_alone(train, batch_size):
    sizes = (f"trainer.batch_size={batch_size}", "trainer.epochs=10", "trainer.log_every=1")
    run = train(*TINY, *sizes, "scheduler=onecycle", "optimizer=sgd", "optimizer.momentum=0.5")
    assert max(run.logged("lr")) == pytest.approx(0.1)
    assert run.logged("lr")[-1] == pytest.approx(0.1 / 25 / 1e4)
    assert run.checkpoint()["optimizer_state_dict"]["param_groups"][0]["momentum"] == 0.5


SCHEDULERS = ("cosine", "onecycle", "plateau", "cyclic", "wsd", "constant")


def small_trainer(settings):
    torch.manual_seed(0)
    x = torch.randn(24, 3)
    model = torch.nn.Sequential(parts.plain(3, 8), parts.plain(8, 2))
    return trainer_for(model, (x, (x[:, 0] > 0).long()), {"optimizer.lr": 0.01} | settings)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_any_length_works(scheduler):
    rises = (
        [{"scheduler.pct_start": p} for p in (0.25, 0.5, 0.1)] if scheduler == "onecycle" else []
    )
    for steps, extra in itertools.product(range(1, 12), [{}, *rises]):
        trainer = small_trainer({"scheduler": scheduler, "trainer.max_steps": steps} | extra)
        for _ in range(steps):
            trainer.update()
            assert 0 < trainer.history.lr <= 0.01 * (1 + 1e-9)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "muon", "adamw8bit"])
@pytest.mark.parametrize("precision", ["fp32", "amp", "bf16", "fp16"])
def test_every_combination_learns(optimizer, precision):
    for scheduler in SCHEDULERS:
        trainer = small_trainer(
            {
                "optimizer": optimizer,
                "scheduler": scheduler,
                "precision": precision,
                "trainer.max_steps": 12,
            }
        )
        before = trainer.validation.score(trainer.progress).metrics["val/loss"]
        for _ in range(12):
            trainer.update()
        assert trainer.validation.score(trainer.progress).metrics["val/loss"] < before, scheduler
        assert flat(trainer.model.module.parameters()).dtype == torch.float32
