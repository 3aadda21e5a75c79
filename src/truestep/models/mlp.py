"""A multi-layer perceptron."""

from torch import Tensor, nn

from truestep.models.layers import ACTIVATIONS

NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class MLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int = 2,
        width: int = 128,
        activation: str = "relu",
        dropout: float = 0.0,
        norm: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden = nn.ModuleList()
        for _ in range(depth):
            # BatchNorm would cancel a bias.
            block = nn.Sequential(nn.Linear(in_features, width, bias=norm != "batch"))
            if norm:
                block.append(NORMS[norm](width))
            block.append(ACTIVATIONS[activation]())
            if dropout:
                block.append(nn.Dropout(dropout))
            self.hidden.append(block)
            in_features = width
        self.head = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1).float()
        for block in self.hidden:
            x = block(x)
        return self.head(x)
