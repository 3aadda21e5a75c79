"""A variational autoencoder, whose KL term is phased in. From this folder:

truestep train experiment=vae data.path=FOLDER_OF_FASHION_MNIST
"""

import torch
from torch import nn

import truestep

MEAN, STD = 0.286, 0.353  # by which data=idx standardises Fashion-MNIST


class VAE(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.latent = latent
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, width),
            nn.ReLU(),
            nn.Linear(width, 784),
            nn.Unflatten(1, (1, 28, 28)),
        )

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


class Elbo(truestep.Task):
    def __init__(self, annealing_share):
        self.annealing_share = annealing_share

    def validation_loss(self, outputs, batch):
        logits, mean, log_variance = outputs
        pixels = (batch.inputs * STD + MEAN).clamp(0, 1)
        error = nn.functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return {"reconstruction": error, "kl": kl}

    def loss(self, outputs, batch):
        terms = self.validation_loss(outputs, batch)
        return terms | {"kl": min(1.0, batch.progress / self.annealing_share) * terms["kl"]}

    def samples(self, model):
        codes = torch.randn(64, model.latent, device=next(model.parameters()).device)
        return {"from the prior": model.decoder(codes).sigmoid()}
