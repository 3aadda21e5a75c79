"""Your own model on your own table takes this one file. From this folder:

truestep train data=csv data.path=FILE data.target=COLUMN \\
    model=custom model._target_=own_model.ResidualNet +model.width=32
"""

from torch import nn


class ResidualNet(nn.Module):
    # in_features and out_features are filled in from the data.
    def __init__(self, in_features, out_features, width=64, blocks=2):
        super().__init__()
        self.entry = nn.Linear(in_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
            for _ in range(blocks)
        )
        self.head = nn.Linear(width, out_features)

    def forward(self, x):
        x = self.entry(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)  # logits: the task applies the softmax
