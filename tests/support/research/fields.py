"""Code from other fields: audio, graphs, time series, physics and recommendation."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import truestep
from support.parity import Case, case
from support.research.losses import SIZE


@case
def audio_keywords_from_a_spectrogram():
    class Spotter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("window", torch.hann_window(16), persistent=False)
            self.conv, self.head = nn.Conv1d(9, 6, 3), nn.Linear(6, 3)

        def forward(self, wave):
            power = torch.stft(wave, 16, window=self.window, return_complex=True).abs().square()
            return self.head(self.conv(torch.log(power + 1e-3)).relu().mean(2))

    def collate(items):
        waves, labels = zip(*items, strict=True)
        return pad_sequence(waves, batch_first=True), torch.tensor(labels)

    def plain(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    items = [(torch.randn(40 + 7 * (index % 5)), index % 3) for index in range(SIZE)]
    return Case(Spotter(), items, plain=plain, collate=collate, lr=0.01)


@case
def audio_enhancement_with_complex_weights():
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(9, 9, dtype=torch.complex64)

        def forward(self, spectrum):
            return self.mix(spectrum)

    noisy = torch.randn(SIZE, 5, 9, dtype=torch.complex64)
    return Case(Filter(), TensorDataset(noisy, noisy.roll(1, 2)), lambda o, t: (o - t).abs().mean())


@case
def speech_recognition_with_joined_ctc_labels():
    class Recogniser(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRU(3, 6), nn.Linear(6, 4)

        def forward(self, frames, frame_counts, labels, label_counts):
            log_probs = self.head(self.cell(frames)[0]).log_softmax(2)
            return functional.ctc_loss(log_probs, labels, frame_counts, label_counts)

    def collate(items):
        frames, labels = zip(*items, strict=True)
        return {
            "frames": pad_sequence(frames),  # time comes first
            "frame_counts": torch.tensor([len(one) for one in frames]),
            "labels": torch.cat(labels),
            "label_counts": torch.tensor([len(one) for one in labels]),
        }

    def plain(model, batch):
        return model(**batch)

    items = [(torch.randn(6 + i % 4, 3), torch.randint(1, 4, (1 + i % 3,))) for i in range(SIZE)]
    return Case(Recogniser(), items, None, plain, collate, settings={"task": "model_loss"})


class Graphs:
    """Several graphs as one, as PyTorch Geometric batches them."""

    def __init__(self, x, adjacency, y, batch):
        self.x, self.adjacency, self.y, self.batch = x, adjacency, y, batch

    def to(self, device):
        return Graphs(*(part.to(device) for part in (self.x, self.adjacency, self.y, self.batch)))


def join_graphs(items):
    xs, adjacencies, ys = zip(*items, strict=True)
    owner = torch.cat([torch.full((len(x),), index) for index, x in enumerate(xs)])
    return Graphs(torch.cat(xs), torch.block_diag(*adjacencies).to_sparse(), torch.cat(ys), owner)


def graphs(targets_of):
    sizes = [3 + index % 4 for index in range(SIZE)]
    return [(torch.randn(n, 4), (torch.rand(n, n) > 0.5) / n, targets_of(n)) for n in sizes]


class GraphConvolution(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, outputs)

    def forward(self, data):
        return self.second(torch.sparse.mm(data.adjacency, self.first(data.x)).tanh())


@case
def graph_node_classification():
    def plain(model, batch):
        return functional.cross_entropy(model(batch), batch.y)

    items = graphs(lambda nodes: torch.randint(3, (nodes,)))
    return Case(GraphConvolution(3), items, plain=plain, collate=join_graphs)


@case
def graph_energy_as_a_sum_over_atoms():
    class Energy(GraphConvolution):
        def forward(self, data):
            per_atom = super().forward(data)
            return per_atom.new_zeros(len(data.y), 1).index_add(0, data.batch, per_atom)

    def plain(model, batch):
        return functional.l1_loss(model(batch)[:, 0], batch.y)

    items = graphs(lambda _: torch.randn(1))
    return Case(Energy(1), items, nn.L1Loss(), plain, join_graphs, lr=0.01)


@case
def time_series_quantiles():
    class Windows(torch.utils.data.Dataset):
        series = torch.arange(SIZE + 12).mul(0.7).sin().numpy().astype("f8")

        def __len__(self):
            return SIZE

        def __getitem__(self, start):
            window = self.series[start : start + 12]
            return window[:9].astype("f4"), window[9:]

    def pinball(outputs, targets):
        levels, error = torch.tensor([0.1, 0.5, 0.9]), targets[..., None] - outputs
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return Case(nn.Sequential(nn.Linear(9, 9), nn.Unflatten(1, (3, 3))), Windows(), pinball)


@case
def time_series_with_a_distribution_as_output():
    class Forecaster(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTM(1, 6, batch_first=True), nn.Linear(6, 2)

        def forward(self, past):
            mean, scale = self.head(self.cell(past[..., None])[0][:, -1]).unbind(1)
            return torch.distributions.StudentT(4.0, mean, functional.softplus(scale))

    series = torch.randn(SIZE, 7).cumsum(1)
    data = TensorDataset(series[:, :-1], series[:, -1])
    return Case(Forecaster(), data, lambda forecast, actual: -forecast.log_prob(actual))


@case
def physics_informed_network_in_float64():
    def residual(model, t):
        with torch.enable_grad():
            t = t.detach().requires_grad_()
            u = model(t)
            (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
            return slope + u, model(torch.zeros_like(t)) - 1

    class Decay(truestep.Task):
        def forward(self, model, batch):
            return residual(model, batch.inputs)

        def loss(self, outputs, batch):
            return sum(term.square().sum() for term in outputs)

    def plain(model, batch):
        return sum(term.square().mean() for term in residual(model, batch))

    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    return Case(model, torch.rand(SIZE, 1, dtype=torch.float64), Decay(), plain, lr=0.01)


@case
def physics_forces_as_the_slope_of_an_energy():
    class Potential(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 1))

        @torch.enable_grad()
        def forward(self, positions):
            energy = self.net(positions.requires_grad_())[:, 0]
            (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)
            return {"energy": energy, "forces": -slope}

    def loss(outputs, targets):
        return sum(functional.mse_loss(outputs[key], targets[key]) for key in targets)

    items = [(x, {"energy": x.square().sum() / 6, "forces": -x / 3}) for x in torch.randn(SIZE, 6)]
    return Case(Potential(), items, loss)


@case
def recommendation_by_pairwise_ranking():
    class Ranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.history = nn.EmbeddingBag(12, 4, mode="mean")
            self.items = nn.Embedding(12, 4)

        def forward(self, seen, offsets, liked, other):
            return (self.history(seen, offsets) * (self.items(liked) - self.items(other))).sum(1)

    def collate(items):
        histories, liked, other = zip(*items, strict=True)
        offsets = torch.tensor([0, *map(len, histories[:-1])]).cumsum(0)
        pairs = {"liked": torch.tensor(liked), "other": torch.tensor(other)}
        return {"seen": torch.cat(histories), "offsets": offsets, **pairs}

    def ranking_loss(margins, _targets):
        return -functional.logsigmoid(margins).mean()

    def plain(model, batch):
        return ranking_loss(model(**batch), None)

    items = [(torch.randint(12, (1 + i % 4,)), i % 6, 6 + i % 5) for i in range(SIZE)]
    return Case(Ranker(), items, ranking_loss, plain, collate)
