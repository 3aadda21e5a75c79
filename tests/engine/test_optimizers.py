import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import TINY, assert_same_bits, largest_difference, parts
from support.engine import trainer_for
from truestep.optim import optimizers


def groups_by_name(run):
    groups = run.checkpoint()["optimizer_state_dict"]["param_groups"]
    return {name: group for group in groups for name in group["params"]}


@pytest.mark.parametrize("asked", [False, True])
def test_biases_and_norms_decay_only_if_asked(train, asked):
    run = train(*TINY, "model.norm=layer", f"optimizer.decay_bias_and_norm={asked}")
    groups = groups_by_name(run)
    decayed = {name for name, group in groups.items() if group["weight_decay"]}
    assert decayed == (
        set(groups) if asked else {"hidden.0.0.weight", "hidden.1.0.weight", "head.weight"}
    )
    assert all(group["fused"] for group in groups.values())
    assert run.checkpoint()["optimizer_state_dict"]["state"].keys() == run.weights.keys()


def test_groups_by_pattern(train, refused):
    rules = (
        "optimizer.groups=[{pattern:hidden.0,lr_scale:0.1},{pattern:'*.weight',weight_decay:0.5}]"
    )
    run = train(*TINY, rules, "scheduler=constant", "optimizer.lr=0.01")
    settings = {name: (g["lr"], g["weight_decay"]) for name, g in groups_by_name(run).items()}
    assert settings["hidden.0.0.weight"] == (0.001, 0.01) and settings["hidden.0.0.bias"] == (
        0.001,
        0,
    )
    assert settings["head.weight"] == (0.01, 0.5) and settings["head.bias"] == (0.01, 0)
    assert set(run.logged("lr")) == {0.01}
    assert "matches no parameter" in refused("optimizer.groups=[{pattern:haed}]")


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad", "NAdam", "Adafactor", "Rprop", "ASGD"])
def test_any_pytorch_optimizer_matches_its_plain_use(name):
    model, x, y = parts.plain(3, 1), torch.randn(8, 3), torch.randn(8, 1)
    reference = copy.deepcopy(model)
    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.01)
    settings = {
        "optimizer": "custom",
        "optimizer._target_": f"torch.optim.{name}",
        "optimizer.lr": 0.01,
    }
    trainer = trainer_for(model, (x, y), settings | {"trainer.clip_norm": None})
    for _ in range(5):
        trainer.update()
        optimizer.zero_grad()
        nn.functional.mse_loss(reference(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_an_optimizer_is_named_by_its_target_alone(train, refused):
    run = train(*TINY, "optimizer._target_=torch.optim.RMSprop", "+optimizer.alpha=0.9")
    assert groups_by_name(run)["head.bias"]["alpha"] == 0.9
    assert "Did you mean alpha" in refused(
        "optimizer._target_=torch.optim.RMSprop", "+optimizer.alpah=0.9"
    )
    assert "sparse gradients" in refused("optimizer._target_=torch.optim.SparseAdam")


@pytest.mark.parametrize("width", [5, 12])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_muon_is_pytorchs_on_hidden_matrices_and_adamw_on_the_rest(monkeypatch, has_bf16, width):
    monkeypatch.setattr(optimizers, "has_bf16", lambda _: has_bf16)
    if not has_bf16:  # PyTorch's own, without its cast
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    layers = nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1)
    model = nn.Sequential(*layers)
    reference, x, y = copy.deepcopy(model), torch.randn(8, 3), torch.randn(8, 1)
    rest = [p for p in reference.parameters() if p is not reference[2].weight]
    references = [
        torch.optim.Muon([reference[2].weight], lr=0.02, weight_decay=0),
        torch.optim.AdamW(rest, lr=0.005, weight_decay=0, fused=True),
    ]
    settings = {"optimizer": "muon", "optimizer.lr": 0.02, "optimizer.weight_decay": 0.0}
    trainer = trainer_for(model, (x, y), settings | {"trainer.clip_norm": None})
    for _ in range(4):
        trainer.update()
        reference.zero_grad()
        nn.functional.mse_loss(reference(x), y).backward()
        for optimizer in references:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_the_lean_adams_are_bit_identical_to_pytorchs_even_when_a_gradient_is_missing(name):
    start = [torch.randn(5, 3), torch.randn(3), torch.randn(7)]
    results = []
    for kind in (getattr(optimizers, f"Fast{name}"), getattr(torch.optim, name)):
        torch.manual_seed(0)
        weights = [nn.Parameter(tensor.clone()) for tensor in start]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0.0}]
        optimizer = kind(groups, weight_decay=0.1, fused=True)
        for step in range(12):
            for index, weight in enumerate(weights):
                weight.grad = None if index == 1 and step in (0, 5) else torch.randn_like(weight)
            optimizer.param_groups[0]["lr"] = 0.01 * step
            optimizer.step()
            if step == 8:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append([weights, optimizer.state_dict()["state"]])
    assert_same_bits(*results)


def test_fused_sgd_takes_a_gradient_that_comes_late():
    class Late(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + (self.bias + self.extra if x.sum() > 0 else self.bias)

    model = Late(1, 1)
    model.extra = nn.Parameter(torch.zeros(1))
    trainer = trainer_for(
        model, (torch.tensor([[-1.0], [1.0]]), torch.ones(2, 1)), {"trainer.batch_size": 1}
    )
    trainer.update()
    assert model.extra == 0
    trainer.update()
    assert model.extra != 0


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_a_global_step_hook_is_called_once_per_update(train, name):
    calls = []
    torch.optim.AdamW([torch.zeros(1)])  # from now on, PyTorch's own step calls the hooks too
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        train(*TINY, f"optimizer={name}", "trainer.max_steps=5")
    assert len(calls) == 5


def test_adam_gives_way_where_its_private_kernel_is_missing(train, monkeypatch):
    fast = train(*TINY)
    monkeypatch.delattr(torch, "_fused_adamw_")
    plain = train(*TINY)
    assert not groups_by_name(plain)["head.bias"]["fused"]
    assert largest_difference(plain.weights, fast.weights) < 1e-6
