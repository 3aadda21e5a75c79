"""A GAN that draws a given class. Each update trains both of its halves. From this folder:

truestep train experiment=gan data.path=FOLDER_OF_FASHION_MNIST
"""

import torch
from torch import nn
from torch.nn.functional import one_hot, softplus

import truestep

MEAN, STD = 0.286, 0.353  # by which data=idx standardises Fashion-MNIST
CLASSES = 10


class GAN(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            nn.Linear(latent + CLASSES, 2 * width * 7 * 7, bias=False),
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
            nn.Linear(2 * width * 7 * 7, CLASSES),
        )

    def generate(self, labels):
        noise = torch.randn(len(labels), self.latent, device=labels.device)
        return self.generator(torch.cat([noise, 4.0 * one_hot(labels, CLASSES)], dim=1))

    def judge(self, images, labels):
        return self.discriminator(images).gather(1, labels[:, None])


class Adversarial(truestep.Task):
    def phases(self, step):
        return {"discriminator": ["discriminator"], "generator": ["generator"]}

    def forward(self, model, batch):
        fakes = (model.generate(batch.targets) - MEAN) / STD
        if batch.phase == "generator":
            return {"fake": model.judge(fakes, batch.targets)}
        real = model.judge(batch.inputs, batch.targets)
        return {"real": real, "fake": model.judge(fakes.detach(), batch.targets)}

    def loss(self, logits, batch):
        if batch.phase == "generator":
            return softplus(-logits["fake"]).sum()
        return softplus(-logits["real"]).sum() + softplus(logits["fake"]).sum()

    def samples(self, model):
        labels = torch.arange(40, device=next(model.parameters()).device) // 4
        return {"four of each class": model.generate(labels)}
