"""Five short studies, each a grid over the rate and the clip limit with three seeds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Study:
    name: str
    overrides: str
    rates: str
    limits: str
    weight_decays: str  # the range that `search` gets
    is_held_out: bool = False  # from the choice of the defaults

    def grid(self, limits: str | None = None) -> list[str]:
        swept = [f"optimizer.lr={self.rates}", f"trainer.clip_norm={limits or self.limits}"]
        return [*self.overrides.split(), *swept, "seed=0,1,2"]

    def space(self) -> list[str]:
        lowest, *_, highest = self.rates.split(",")
        return [
            *self.overrides.split(),
            f"optimizer.lr=tag(log,interval({lowest},{highest}))",
            "trainer.clip_norm=tag(log,interval(0.1,10))",
            f"optimizer.weight_decay=tag(log,interval({self.weight_decays}))",
            "seed=0,1,2",
        ]


def write_digits(path: Path) -> Path:
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    header = ",".join([*(f"pixel{index}" for index in range(64)), "digit"])
    if not path.exists():
        np.savetxt(path, np.column_stack([pixels, digits]), "%d", ",", header=header, comments="")
    return path


def studies(scratch: Path, fashion: Path, text: Path) -> list[Study]:
    """Return the studies. Each evaluates twenty times, so that its log shows any other stop."""
    for_sgd, for_adamw = "1e-6,1e-2", "1e-3,1"
    images = f"data=idx data.path={fashion}"
    return [
        Study(
            "spiral",
            "experiment=lr_clip_sweep",
            "0.01,0.03,0.1,0.3,1.0,3.0",
            "0.25,1.0,null",
            for_sgd,
        ),
        Study(
            "fashion_mlp",
            f"{images} data.val_fraction=0.04 optimizer=sgd model.width=128 "
            "trainer.batch_size=128 trainer.max_steps=400 trainer.eval_every=20",
            "0.01,0.03,0.1,0.3,1.0",
            "0.25,1.0,null",
            for_sgd,
        ),
        Study(
            "gpt",
            f"data=text data.path={text} data.context=32 data.val_fraction=0.004 model=gpt "
            "model.depth=2 model.width=48 trainer.batch_size=12 trainer.max_steps=300 "
            "trainer.eval_every=15",
            "0.001,0.003,0.01,0.03,0.1",
            "0.25,1.0,null",
            for_adamw,
        ),
        Study(
            "table",
            f"data=csv data.path={write_digits(scratch / 'digits.csv')} data.target=digit "
            "task=classification trainer.epochs=20",
            "0.0003,0.001,0.003,0.01,0.03,0.1",
            "0.25,1.0,null",
            for_adamw,
            is_held_out=True,
        ),
        Study(
            "fashion_cnn",
            f"{images} data.val_fraction=0.01 model=cnn model.channels=[8,16] model.width=64 "
            "trainer.batch_size=32 trainer.max_steps=200 trainer.eval_every=10",
            "0.001,0.003,0.01,0.03,0.1",
            "0.25,1.0,null",
            for_adamw,
            is_held_out=True,
        ),
    ]
