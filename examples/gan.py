"""A GAN: each update trains the discriminator, and then the generator. From this folder:

truestep train experiment=gan data.path=FOLDER_OF_FASHION_MNIST
"""

import torch
from torch import nn
from torch.nn.functional import softplus

import truestep

MEAN, STD = 0.286, 0.353  # by which data=idx standardises Fashion-MNIST


class GAN(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            nn.Linear(latent, 2 * width * 7 * 7, bias=False),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 1),
        )

    def generate(self, count):
        device = next(self.parameters()).device
        return self.generator(torch.randn(count, self.latent, device=device))


class Adversarial(truestep.Task):
    def phases(self, step):
        return {"discriminator": ["discriminator"], "generator": ["generator"]}

    def forward(self, model, batch):
        fakes = (model.generate(len(batch)) - MEAN) / STD
        if batch.phase == "generator":
            return {"fake": model.discriminator(fakes)}
        real = model.discriminator(batch.inputs)
        return {"real": real, "fake": model.discriminator(fakes.detach())}

    def loss(self, logits, batch):
        if batch.phase == "generator":
            return softplus(-logits["fake"]).sum()
        return softplus(-logits["real"]).sum() + softplus(logits["fake"]).sum()

    def samples(self, model):
        return {"generated": model.generate(64)}
