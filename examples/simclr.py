"""SimCLR, scored by whether an image's nearest neighbour has its class. From this folder:

truestep train experiment=simclr data.path=FOLDER_OF_FASHION_MNIST
"""

import torch
from torch import nn
from torch.nn import functional

import truestep


def layer(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = layer(1, width), layer(width, 2 * width), layer(2 * width, 4 * width)
        self.backbone = nn.Sequential(*layers, nn.Flatten())
        self.projection = nn.Sequential(nn.Linear(64 * width, 256), nn.ReLU(), nn.Linear(256, 64))

    def forward(self, images):
        return functional.normalize(self.projection(self.backbone(images)))


def augmented(images):
    """Each image is cropped, perhaps mirrored, and changed in contrast."""
    zoom, mirror, x, y, contrast = torch.rand(5, len(images), device=images.device)
    zoom, zeros = 0.6 + 0.4 * zoom, torch.zeros_like(zoom)
    across = zoom * (mirror - 0.5).sign()
    matrices = torch.stack([across, zeros, 0.4 * x - 0.2, zeros, zoom, 0.4 * y - 0.2], dim=1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), images.shape, align_corners=False)
    crops = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    black = images.amin((1, 2, 3), keepdim=True)
    return black + (crops - black) * (0.4 + contrast.view(-1, 1, 1, 1))


class Contrastive(truestep.Task):
    compares_examples = True  # so that ranks and micro-batches take no negatives away

    def __init__(self, temperature):
        self.temperature = temperature

    def forward(self, model, batch):
        return model(augmented(batch.inputs)), model(augmented(batch.inputs))

    def loss(self, outputs, batch):
        views = torch.cat(outputs)
        logits = (views @ views.T / self.temperature).fill_diagonal_(-torch.inf)
        partners = torch.arange(len(views), device=views.device).roll(len(batch))
        return functional.cross_entropy(logits, partners, reduction="sum") / 2

    def collect(self, model, outputs, batch):
        features = functional.normalize(model.backbone(batch.inputs))
        return list(zip(features, batch.targets, strict=True))

    def score(self, items):
        features, labels = map(torch.stack, zip(*items, strict=True))
        nearest = (features @ features.T).fill_diagonal_(-torch.inf).argmax(1)
        return {"neighbour_accuracy": (labels[nearest] == labels).float().mean()}
