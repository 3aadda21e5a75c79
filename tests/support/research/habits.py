"""The many ways in which people write a mean, hand over a batch and keep statistics."""

from collections import namedtuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset, default_collate

from support.parity import Case, case
from support.research.libraries import bert, gpt2, own_loss, pad, texts
from support.research.losses import SIZE, net
from support.research.models import Summed, entropy, points

OWN_LOSS = {"task": "model_loss"}
RECOMPUTED = {"trainer.activation_checkpointing": True}


def sequences():
    """Inputs, and where each is padding."""
    lengths = torch.arange(SIZE) % 5 + 1
    return torch.randn(SIZE, 6, 4), torch.arange(6) >= lengths[:, None]


def calling(forward):
    """A small network whose forward is `forward(net, ...)`."""
    kind = type("Model", (nn.Sequential,), {"forward": forward})
    return kind(*net(4))


run = nn.Sequential.forward


@case
def mean_where_a_padding_mask_is_false():
    def loss(outputs, targets):
        return functional.mse_loss(outputs[~targets["pad"]], targets["y"][~targets["pad"]])

    items = [(x, {"y": 2 * x, "pad": padding}) for x, padding in zip(*sequences(), strict=True)]
    return Case(net(4), items, loss)


@case
def mean_over_valid_depths():
    x, _ = sequences()
    depth = x[..., :1].clone()
    depth[2] = -1  # an example with nothing to learn from
    return Case(
        net(1), TensorDataset(x, depth), lambda o, t: functional.l1_loss(o[t > 0], t[t > 0])
    )


@case
def mean_over_labels_other_than_the_largest():
    x, padding = sequences()
    data = TensorDataset(x, x.argmax(2).masked_fill(padding, 9))
    return Case(net(4), data, lambda o, t: functional.cross_entropy(o[t != 9], t[t != 9]))


@case
def masked_mean_of_a_model_that_draws_noise():
    def forward(self, x, mask):
        noisy = x + 1e-7 * torch.randn_like(x)  # too little to tell one layout from another
        return ((run(self, noisy) - x).square().mean(2) * mask).sum() / mask.sum()

    items = [{"x": x, "mask": (~padding).float()} for x, padding in zip(*sequences(), strict=True)]
    return Case(calling(forward), items, None, lambda m, b: m(**b), settings=OWN_LOSS)


@case
def model_that_returns_a_summed_loss():
    def forward(self, x, labels):
        return functional.cross_entropy(run(self, x), labels, reduction="sum")

    return Case(calling(forward), points(), None, lambda m, b: m(*b), settings=OWN_LOSS, lr=0.01)


@case
def model_with_an_input_named_y():
    def forward(self, x, y, same):
        return functional.cosine_embedding_loss(run(self, x), run(self, y), same)

    items = [(x, x.flip(0), 2 * label - 1) for x, label in points()]
    return Case(calling(forward), items, None, lambda m, b: m(*b), settings=OWN_LOSS)


@case
def loss_function_that_shifts_the_labels():
    def loss(outputs, labels):
        return functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])

    return Case(gpt2(), texts(torch.clone), loss, lambda m, b: m(**b).loss, pad)


@case
def regression_with_a_penalty_on_the_outputs():
    def metrics(model, batch):
        return {"rmse": functional.mse_loss(model(batch[0]), batch[1]).sqrt()}

    def loss(outputs, targets):
        return functional.mse_loss(outputs, targets) + outputs.square().mean() / 2

    data = TensorDataset(torch.randn(SIZE, 4), torch.randn(SIZE, 1))
    return Case(net(1), data, loss, metrics=metrics)


@case
def loss_module_with_a_running_centre():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))

        def forward(self, outputs, targets):
            loss = functional.cross_entropy(outputs - self.centre, targets)
            if outputs.requires_grad:
                self.centre = (self.centre + outputs.detach().mean(0)) / 2
            return loss

    return Case(net(2), points(), Centred(), splits=False)


@case
def doubles_that_only_the_task_uses():
    class Weighted(Summed):
        def loss(self, outputs, batch):
            losses = functional.cross_entropy(outputs, batch.targets, reduction="none")
            return losses @ batch.inputs["weight"]

    def plain(model, batch):
        return functional.cross_entropy(model(batch["x"]), batch["y"])

    items = [{"x": x, "weight": np.float64(1), "y": y} for x, y in points()]
    return Case(calling(lambda self, x: run(self, x)), items, Weighted(), plain)


@case
def model_that_takes_a_dict_of_one_key():
    def plain(model, batch):
        return functional.cross_entropy(model(batch), batch["label"])

    items = [{"image": x, "label": y} for x, y in points()]
    return Case(calling(lambda self, batch: run(self, batch["image"])), items, plain=plain)


@case
def pair_of_inputs_of_which_one_is_optional():
    def plain(model, batch):
        return functional.cross_entropy(model(*batch[0]), batch[1])

    model = calling(lambda self, a, b=0: run(self, a + b))
    return Case(model, [((x, x.flip(0)), y) for x, y in points()], plain=plain)


@case
def forward_that_is_replaced_on_the_instance():
    def plain(model, batch):
        return functional.cross_entropy(model(batch["x"], batch["scale"]), batch["label"])

    model = net(2)
    model.forward = lambda x, scale: run(model, x * scale[:, None])
    return Case(model, [{"x": x, "scale": x[1], "label": y} for x, y in points()], plain=plain)


@case
def named_tuple_that_starts_with_its_target():
    def plain(model, batch):
        return functional.mse_loss(model(batch.x), batch.target)

    Item = namedtuple("Item", "target x")
    return Case(net(4), [Item(2 * x + 1, x) for x, _ in points()], functional.mse_loss, plain)


@case
def dataset_with_a_batched_transform():
    class Batched(Dataset):
        items = points()

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return self.items[index]

        def __getitems__(self, indices):
            return [(2 * x, y) for x, y in map(self.__getitem__, indices)]

    return Case(net(2), Batched(), plain=entropy)


@case
def collate_that_leaves_out_broken_items():
    def collate(items):
        return default_collate([item for item in items if item is not None])

    items = [None if index in (3, 12) else item for index, item in enumerate(points())]
    return Case(net(2), items, functional.cross_entropy, collate=collate, smallest_micro_batch=3)


@case
def tokenizer_output_beside_the_labels():
    from transformers import BatchEncoding

    def collate(items):
        batch = pad(items)
        labels = batch.pop("labels")
        return BatchEncoding(batch), labels

    def plain(model, batch):
        return model(**batch[0], labels=batch[1]).loss

    items = texts(lambda row: row[0] % 2)
    return Case(bert("SequenceClassification"), items, None, plain, collate, settings=OWN_LOSS)


@case
def stock_encoder_with_a_padding_mask():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(4, 2)

        def forward(self, x, padding):
            return self.head(self.encoder(x, src_key_padding_mask=padding)[:, 0])

    x, padding = sequences()
    return Case(Encoder(), TensorDataset(x, padding, (x[:, 0, 0] > 0).long()), plain=entropy)


@case
def embedding_with_a_largest_norm():
    model = nn.Sequential(nn.Embedding(SIZE, 4, max_norm=1.0), *net(2))
    ids = torch.arange(SIZE)
    return Case(model, TensorDataset(ids, ids % 2), plain=entropy, splits=False)


@case
def recomputed_blocks_with_running_statistics():
    class Centre(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            if self.training:
                self.centre.lerp_(x.detach().mean(0), 0.3)
            return x - self.centre

    def block():
        centre = Centre(8, 8)
        centre.register_buffer("centre", torch.zeros(8))
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        return nn.Sequential(centre, nn.Tanh(), spectral, nn.BatchNorm1d(8))

    model = nn.Sequential(nn.Linear(4, 8), block(), block(), nn.Linear(8, 2))
    return Case(model, points(), plain=entropy, settings=RECOMPUTED, splits=False)


@case
def recomputed_gpt2():
    case = own_loss(gpt2(), texts(torch.clone))
    case.settings |= RECOMPUTED
    return case
