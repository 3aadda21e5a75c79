"""muP against the textbook's form of it, what it refuses, and the commands around it."""

import copy
import itertools
import json
import math
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import truestep
from support import TINY, Run, assert_same_run, largest_difference, tiered
from support.scaling_up import Raw, mlp, named, some_text
from support.studies import write_run

UNCHECKED = ("trainer.checks=false", "trainer.max_steps=6")
BASE = "model.mup_base={width:8}"
QUIET = {"report": False, "trainer.checks": False, "trainer.monitor": None}


def regression(size=32):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(1))
    return x, torch.stack([x.sum(1).sin(), x[:, 0]], 1)


def loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*regression()), 8)


class Textbook(nn.Module):
    """`mlp` in muP's usual form: a multiplier on the logits, and rates for each kind of weight."""

    def __init__(self, plain, ratio):
        super().__init__()
        self.net, self.ratio = copy.deepcopy(plain), ratio
        with torch.no_grad():  # PyTorch has divided the readout's variance by the width
            self.net[4].weight *= ratio**0.5

    def forward(self, x):
        return self.net[4](self.net[:4](x) / self.ratio)

    def optimizers(self, kind, lr, decay):
        m, (first, _, hidden, _, last) = self.ratio, self.net
        vectors = [first.weight, first.bias, hidden.bias, last.weight]

        def groups(*rows):
            return [{"params": w, "lr": lr * f, "weight_decay": decay / f} for w, f in rows]

        if kind == "sgd":
            rows = (vectors, m), ([hidden.weight, last.bias], 1)
            return [torch.optim.SGD(groups(*rows), momentum=0.9)]
        others = groups(([*vectors, last.bias], 1))
        if kind == "muon":
            muon = torch.optim.Muon(groups(([hidden.weight], 1)))
            return [muon, torch.optim.AdamW(others, eps=1e-12)]
        return [torch.optim.AdamW(others + groups(([hidden.weight], 1 / m)), eps=1e-12)]


def plain_optimizers(kind, model, lr=0.02, decay=0.1):
    if kind == "sgd":
        return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=decay)
    muon = [model[2].weight] * (kind == "muon")
    others = [weight for weight in model.parameters() if all(weight is not one for one in muon)]
    adamw = torch.optim.AdamW(others, lr, weight_decay=decay, eps=1e-12)
    return [torch.optim.Muon(muon, lr, weight_decay=decay), adamw] if muon else adamw


@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
def test_it_trains_as_the_textbooks_form_does(kind):
    torch.manual_seed(0)
    model, base = mlp(3, 2, 128), mlp(3, 2, 32)
    textbook = Textbook(model, 4)
    optimizers = textbook.optimizers(kind, 0.02, 0.1)
    for x, y in [*loader(), *loader()]:
        textbook.zero_grad()
        functional.mse_loss(textbook(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    optimizer = plain_optimizers(kind, model)
    given = {"task": nn.MSELoss(), "optimizer": optimizer, "mup_base": base, "settings": QUIET}
    truestep.fit(model, loader(), epochs=2, **given)
    x = regression()[0]
    plain = mlp(3, 2, 128)
    plain.load_state_dict(model.state_dict())  # the weights need no hook
    torch.testing.assert_close(plain(x), textbook(x), atol=2e-3 if kind == "muon" else 1e-5, rtol=0)


def test_a_scheduler_with_absolute_rates_keeps_the_scaling():
    torch.manual_seed(0)
    model = Raw(3, 2, 64)
    steps = []

    class Steps(truestep.Observer):
        def on_start(self, step, total_steps):
            steps.append(copy.deepcopy(model.state_dict()))

        def on_update(self, step):
            self.on_start(step, 0)

    result = truestep.fit(
        model,
        loader(),
        task=nn.MSELoss(),
        optimizer=lambda model: torch.optim.Adam(model.parameters()),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.25, 100),
        mup_base=Raw(3, 2, 16),
        epochs=1,
        settings=QUIET | {"scheduler.interval": "step", "trainer.log_every": 1},
        observers=[Steps()],
    )
    assert result.history[0]["lr"] == pytest.approx(0.01)
    # Adam's first step moves each entry by its rate. The constructor drew all at 0.3.
    for name, rate, size in [("first", 1, 1), ("middle", 1 / 4, 1 / 2), ("last", 1 / 4, 1 / 4)]:
        moved = (steps[1][name] - steps[0][name]).abs().median()
        assert float(moved) == pytest.approx(0.01 * rate, rel=1e-3)
        assert float(steps[0][name].std()) == pytest.approx(0.3 * size, rel=0.15)


def test_a_second_fit_does_not_scale_the_weights_again():
    model, given = mlp(3, 2, 64), {"task": nn.MSELoss(), "mup_base": mlp(3, 2, 8), "epochs": 1}
    truestep.fit(model, loader(), settings=QUIET, **given)
    trained = copy.deepcopy(model.state_dict())
    truestep.fit(model, loader(), lr=0.0, settings=QUIET, **given)
    assert largest_difference(model.state_dict(), trained) == 0


def test_the_gradients_norm_does_not_follow_the_width(train):
    def norm(width):
        run = train(
            "optimizer=sgd", f"model.width={width}", "model.mup_base={width:64}", *UNCHECKED
        )
        return run.logged("grad_norm")[0]

    assert norm(1024) == pytest.approx(norm(64), rel=0.3)


def test_at_the_base_size_nothing_changes(train):
    gpt = (*some_text(), "model=gpt", "model.width=8", "model.depth=1", "model.dropout=0.1")
    assert_same_run(train(*gpt, *UNCHECKED, BASE), train(*gpt, *UNCHECKED))


WIDE_GPT = ("model=gpt", "model.width=32", "model.depth=1", BASE, *UNCHECKED)


@pytest.mark.parametrize("optimizer", tiered(["adamw", "sgd", "muon"], ["muon"]))
def test_a_tied_model_resumes_and_is_used_with_its_scaling(train, resume, at_step, cli, optimizer):
    overrides = (*some_text(), *WIDE_GPT, f"optimizer={optimizer}")
    at_step(3)
    run = resume(train(*overrides, expect=75))
    assert_same_run(run, train(*overrides))
    assert "tied readout, × 0.25" in run.output and "blocks.0.attention.scale" in run.output
    scores = json.loads(cli("evaluate", run.path, "--json"))
    assert scores["val/loss"] == pytest.approx(run.summary["best"]["val/loss"], rel=1e-6)
    assert (
        "muP scales head"
        in train(*overrides, "model.mup_base=null", f"init_from={run.path}", expect=2).output
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pt2", "torchscript"])
def test_an_exported_file_has_the_scaling(train, cli, kind):
    run = train(*some_text(), *WIDE_GPT)
    cli("export", run.path, "--format", kind, "--out", "model.pt2")
    exported = (
        torch.export.load("model.pt2").module() if kind == "pt2" else torch.jit.load("model.pt2")
    )
    tokens = torch.arange(10)[None]
    torch.testing.assert_close(exported(tokens), truestep.load(run.path).model(tokens))


@pytest.mark.slow
def test_a_hugging_face_folder_gets_an_untied_readout(train, cli):
    from transformers import GPT2LMHeadModel

    common = (*some_text(), "task=language_model", "model.mup_base={width:16}", *UNCHECKED)
    run = train(*common, *named("model", "gpt2", width=64))
    cli("export", run.path, "--format", "hf", "--out", "folder")
    tokens, exported = torch.arange(10)[None], GPT2LMHeadModel.from_pretrained("folder")
    torch.testing.assert_close(
        exported(tokens).logits, truestep.load(run.path).model(tokens).logits
    )
    run = train(*common, *named("model", "gpt2", width=64, heads=2))
    assert "attn.scaling" in cli("export", run.path, "--format", "hf", "--out", "other", expect=2)


def language(kind):
    model = named("model", "Language", width=32, kind=kind)
    return (*some_text(), "task=language_model", *model, BASE, *UNCHECKED)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("functional", "embed.weight serves both as an input layer and"),
        ("root", "multiplies by a constant that is 2 times"),
        ("attention", "4 times as long"),
        ("unused_scale", "4 times as long"),
        ("weight_norm", "mix.parametrizations.weight.original1 grows in two dimensions"),
    ],
)
def test_what_cannot_be_scaled_is_refused_by_name(refused, kind, cause):
    output = refused(*language(kind))
    assert cause in output and "allow=[unscaled_layer]" in output


@pytest.mark.parametrize("kind", ["lstm", "mup_attention", "rms"])
def test_what_is_right_already_is_left_alone(train, kind):
    scaling = train(*language(kind)).checkpoint()["mup"]
    assert scaling["multipliers"] == {"head": 0.25} and not scaling["attributes"]
    matrices = [one for name, one in scaling["weights"].items() if "mix.weight" in name]
    assert matrices and all(one["fan_in"] == one["fan_out"] == 4 for one in matrices)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (("model.mup_base={widht:8}",), "Did you mean width?"),
        (("model.mup_base=8",), "in braces"),
        (("model.mup_base={width:0}",), "is no model"),
        (("model.mup_base={width:4,depth:1}",), "the same depth"),
        (("model.mup_base={width:4}", "optimizer._target_=torch.optim.Adadelta"), "no rule for"),
    ],
)
def test_mistakes_are_named(refused, overrides, cause):
    assert cause in refused(*TINY, "trainer.checks=false", *overrides)


def slopes():
    layers = json.loads(Path("check/coord_check.json").read_text())["layers"]
    return {layer["name"]: layer["slope_of_change"] for layer in layers}


MODELS = {
    "mlp": lambda: ("model.width=32,128,512",),
    "sgd": lambda: ("model.width=32,128,512", "optimizer=sgd", "model.depth=3"),
    "gpt": lambda: ("model.width=32,96,256", *some_text(), "model=gpt", "model.depth=1"),
    "hugging face": lambda: (
        *("+model.width=32,96,256", *some_text(), "task=language_model"),
        *named("model", "gpt2"),
    ),
}


@pytest.mark.parametrize("model", tiered(list(MODELS), ["mlp"]))
def test_the_coordinate_check_passes_with_mup_and_fails_without(cli, model):
    command = ("coord-check", *MODELS[model](), "device=cpu", "hydra.run.dir=check")
    assert "The check passes" in cli(*command, "model.mup_base={width:32}")
    assert max(map(abs, slopes().values())) < 0.15 and Path("check/coord_check.png").exists()
    output = cli(*command, expect=1)
    first = next(name for name, slope in slopes().items() if abs(slope) > 0.33)
    assert f"{first} is wrongly scaled" in output and "model.mup_base={width:32}" in output


def test_the_coordinate_check_needs_sizes(cli):
    assert "several sizes" in cli("coord-check", "model.width=32", expect=2)
    assert "equally many" in cli("coord-check", "model.width=8,16", "model.depth=1,2,3", expect=2)


@pytest.mark.parametrize(
    ("best_rates", "seeds", "verdict"),
    [
        ((0.01, 0.01), 3, "best rate transfers. lr=0.01 is best at width=16, and at each larger"),
        ((0.01, 0.0031), 3, "best rate transfers. lr=0.01 is best at width=16. At width=128 it"),
        ((0.01, 0.001), 3, "does not transfer"),
        ((0.01, 0.001), 1, "may or may not transfer"),
        ((0.1, 0.1), 3, "on the edge of the grid"),
    ],
)
def test_a_study_says_whether_the_rate_transfers(cli, best_rates, seeds, verdict):
    for width, best in zip((16, 128), best_rates, strict=True):
        for rate, seed in itertools.product((0.0001, 0.001, 0.01, 0.1), range(seeds)):
            loss = 1 + 0.1 * math.log(rate / best) ** 2 + 0.01 * seed
            keys = {"model__width": width, "optimizer__lr": rate, "seed": seed}
            write_run(loss, record={"parameters": width}, **keys)
    assert verdict in cli("compare", "runs", "--by=model.width")


@pytest.mark.slow
def test_the_printed_command_trains_the_large_model(sweep, cli):
    grid = ("model.width=8,16", "model.heads=1,2", "optimizer.lr=0,0.01,1e3", "seed=0,1")
    axes = ("sweep.by=[model.width]", "sweep.zip=[model.width,model.heads]")
    gpt = (*some_text(), "model=gpt", "model.depth=1", "model.mup_base={width:8,heads:1}")
    output = sweep(*gpt, *UNCHECKED, *grid, *axes)
    command = shlex.split(output.partition("For the large run")[2].splitlines()[1])
    assert {"model.width=64", "model.heads=8", "optimizer.lr=0.01"} <= set(command)
    cli("train", *command[command.index("report=False") :], "hydra.run.dir=large")
    assert Run(Path("large")).checkpoint()["mup"]["multipliers"] == {"head": 1 / 8}
