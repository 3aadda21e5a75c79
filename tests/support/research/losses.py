"""Every loss module in torch.nn with each reduction, and losses as people write them."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from support.parity import CASES, TRAIN, VAL, Case, case

SIZE = TRAIN + VAL


def net(outputs, *last):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs), *last)


def data(targets):
    return TensorDataset(torch.randn(SIZE, 4), targets)


def padded_labels(padding=-100):
    """Five positions each, of which some, and for some examples all, count for nothing."""
    lengths = torch.arange(SIZE)[:, None] % 6
    return torch.randint(1, 3, (SIZE, 5)).masked_fill(torch.arange(5) >= lengths, padding)


def tagger(*last):
    return net(15, nn.Unflatten(1, (3, 5)), *last)


def signs(*shape):
    return torch.randn(SIZE, *shape).sign()


class Several(nn.Module):
    """Gives a tuple, for a loss of three arguments."""

    def __init__(self, arrange):
        super().__init__()
        self.net, self.arrange = net(12), arrange

    def forward(self, x):
        return self.arrange(*self.net(x).chunk(3, 1))


def of_two(model, targets, **arguments):
    return lambda kind: Case(model(), data(targets()), kind(**arguments), lr=0.01)


def of_several(arrange, targets, order):
    def make(kind):
        loss = kind()

        def plain(model, batch):
            return loss(*order(*model(batch[0]), batch[1])).mean()

        return Case(Several(arrange), data(targets()), loss, plain, lr=0.01)

    return make


def ctc(kind):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net(24, nn.Unflatten(1, (6, 4)))

        def forward(self, x):
            return self.net(x).log_softmax(2).transpose(0, 1), torch.full((len(x),), 6)

    def plain(model, batch):
        (log_probs, frames), (labels, lengths) = model(batch[0]), batch[1]
        return loss(log_probs, labels, frames, lengths).mean()

    loss = kind()
    items = [(torch.randn(4), (torch.randint(1, 4, (3,)), 1 + i % 3)) for i in range(SIZE)]
    return Case(Reader(), items, loss, plain, lr=0.01)


amounts = of_two(partial(net, 3), lambda: torch.randn(SIZE, 3))
yes_or_no = of_two(partial(net, 3), lambda: signs(3).relu())
by_sign = of_two(partial(net, 3), lambda: signs(3))
triplets = of_several(lambda a, b, c: (a, b, c), signs, lambda a, b, c, _: (a, b, c))
WEIGHTS = torch.tensor([0.5, 1.0, 3.0])
MODULES = {
    "L1Loss": amounts,
    "MSELoss": amounts,
    "SmoothL1Loss": amounts,
    "HuberLoss": amounts,
    "PoissonNLLLoss": of_two(partial(net, 3), lambda: torch.poisson(torch.ones(SIZE, 3))),
    "BCEWithLogitsLoss": of_two(partial(net, 3), lambda: signs(3).relu(), pos_weight=WEIGHTS),
    "BCELoss": of_two(lambda: net(3, nn.Sigmoid()), lambda: signs(3).relu()),
    "MultiLabelSoftMarginLoss": yes_or_no,
    "SoftMarginLoss": by_sign,
    "HingeEmbeddingLoss": by_sign,
    "KLDivLoss": of_two(lambda: net(3, nn.LogSoftmax(1)), lambda: torch.randn(SIZE, 3).softmax(1)),
    "CrossEntropyLoss": of_two(tagger, padded_labels, weight=WEIGHTS, label_smoothing=0.1),
    "NLLLoss": of_two(
        lambda: tagger(nn.LogSoftmax(1)), lambda: padded_labels(255), ignore_index=255
    ),
    "MultiMarginLoss": of_two(partial(net, 3), lambda: torch.arange(SIZE) % 3, weight=WEIGHTS),
    "MultiLabelMarginLoss": of_two(partial(net, 5), lambda: padded_labels(-1)),
    "CosineEmbeddingLoss": of_several(lambda a, b, _: (a, b), signs, lambda a, b, y: (a, b, y)),
    "MarginRankingLoss": of_several(
        lambda a, b, _: (a[:, 0], b[:, 0]), signs, lambda a, b, y: (a, b, y)
    ),
    "GaussianNLLLoss": of_several(
        lambda a, b, _: (a, b.exp()), lambda: torch.randn(SIZE, 4), lambda a, b, y: (a, y, b)
    ),
    "TripletMarginLoss": triplets,
    "TripletMarginWithDistanceLoss": triplets,
    "CTCLoss": ctc,
}
WITH_REDUCTIONS = {}
for name, make in MODULES.items():
    for reduction in ("mean", "sum", "none", *(["batchmean"] if name == "KLDivLoss" else [])):
        kind = partial(getattr(nn, name), reduction=reduction)
        WITH_REDUCTIONS[f"{name}-{reduction}"] = partial(make, kind)
CASES.update(WITH_REDUCTIONS)


@case
def adaptive_softmax_inside_the_model():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = net(16), nn.AdaptiveLogSoftmaxWithLoss(16, 6, [2, 4], 2.0)

        def forward(self, x, target):
            return self.head(self.body(x), target)

    def plain(model, batch):
        return model(*batch).loss

    labels = torch.arange(SIZE) % 6
    return Case(Model(), data(labels), None, plain, settings={"task": "model_loss"})


@case
def subclass_of_cross_entropy():
    class Doubled(nn.CrossEntropyLoss):
        def forward(self, outputs, targets):
            return 2 * super().forward(outputs, targets)

    def metrics(model, batch):
        counted = batch[1] != -100
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1])[counted].float().mean()}

    return Case(tagger(), data(padded_labels()), Doubled(), metrics=metrics)


@case
def classes_second_where_last_would_fit_too():
    labels = torch.randint(3, (SIZE, 3))

    def metrics(model, batch):
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}

    return Case(
        net(9, nn.Unflatten(1, (3, 3))), data(labels), nn.CrossEntropyLoss(), metrics=metrics
    )


@case
def cross_entropy_module_with_classes_last():
    def plain(model, batch):
        return functional.cross_entropy(model(batch[0]).transpose(1, 2), batch[1])

    model = net(15, nn.Unflatten(1, (5, 3)))
    return Case(model, data(padded_labels()), nn.CrossEntropyLoss(), plain)


@case
def soft_labels_with_class_weights():
    targets = torch.randn(SIZE, 3).softmax(1)

    def metrics(model, batch):
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1].argmax(1)).float().mean()}

    return Case(net(3), data(targets), nn.CrossEntropyLoss(WEIGHTS), metrics=metrics)


@case
def soft_labels_in_the_built_in_task():
    def plain(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], WEIGHTS)

    settings = {"task": "classification", "task.class_weights": WEIGHTS.tolist()}
    return Case(net(3), data(torch.randn(SIZE, 3).softmax(1)), None, plain, settings=settings)


@case
def function_that_ignores_label_zero_and_weighs_classes():
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets, WEIGHTS, ignore_index=0)

    return Case(tagger(), data(padded_labels(0)), loss)


@case
def function_with_its_own_masked_mean():
    def loss(outputs, targets):
        mask = targets != -1
        surprise = -outputs.log_softmax(1).gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return (surprise * mask).sum() / mask.sum()

    return Case(tagger(), data(padded_labels(-1)), loss)


@case
def function_that_returns_a_sum():
    return Case(net(3), data(torch.randn(SIZE, 3)), lambda o, t: (o - t).abs().sum(), lr=0.005)


@case
def function_that_squeezes_its_outputs():
    def metrics(model, batch):
        return {"mae": (model(batch[0])[:, 0] - batch[1]).abs().mean()}

    def loss(outputs, targets):
        return (outputs.squeeze(1) - targets).square()

    return Case(net(1), data(torch.randn(SIZE)), loss, metrics=metrics)


@case
def column_of_outputs_against_a_row_of_targets():
    def plain(model, batch):
        return functional.huber_loss(model(batch[0])[:, 0], batch[1])

    return Case(net(1), data(torch.randn(SIZE)), nn.HuberLoss(), plain)


@case
def function_that_skips_missing_targets():
    def loss(outputs, targets):
        known = ~targets.isnan()
        return functional.mse_loss(outputs[known], targets[known])

    targets = torch.randn(SIZE, 5).masked_fill(padded_labels() < 0, torch.nan)
    return Case(net(5), data(targets), loss)


@case
def targets_with_a_mask():
    def loss(outputs, targets):
        values, mask = targets
        return ((outputs - values).square() * mask).sum() / mask.sum()

    items = [(torch.randn(4), (torch.randn(5), torch.arange(5) <= i % 5)) for i in range(SIZE)]
    return Case(net(5), items, loss)


@case
def loss_module_that_takes_all_outputs():
    class Gaussian(nn.Module):
        def forward(self, outputs, targets):
            mean, log_variance = outputs
            return ((targets - mean).square() / log_variance.exp() + log_variance).mean()

    return Case(Several(lambda a, b, _: (a, b)), data(torch.randn(SIZE, 4)), Gaussian())


@case
def function_that_closes_over_the_model():
    model = net(3)
    model.register_parameter("temperature", nn.Parameter(torch.ones(1)))

    def loss(outputs, targets):
        penalty = model[0].weight.abs().sum()
        return functional.cross_entropy(outputs / model.temperature, targets) + 0.01 * penalty

    return Case(model, data(torch.arange(SIZE) % 3), loss)
