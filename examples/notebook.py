"""Training plain PyTorch objects, as in a notebook cell: python notebook.py"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import truestep

torch.manual_seed(0)
x = 6 * torch.rand(2000, 1) - 3
model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

result = truestep.fit(
    model,
    TensorDataset(x, torch.sin(2 * x)),
    epochs=40,
    lr=0.03,
    settings={"scheduler": "onecycle", "trainer.ema_decay": 0.9},
)
print(f"{result.status}, with a test RMSE of {result.test['test/rmse']:.3f}")
