"""Models that start from weights of their own."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import truestep


def on_a_backbone(out_features, unseeded_bias=False):
    model = nn.Sequential()
    model.backbone, model.head = nn.Linear(2, 8), nn.Linear(8, out_features)
    model.backbone.load_state_dict(torch.load("backbone.pt"))
    if unseeded_bias:
        nn.init.constant_(model.backbone.bias, np.random.default_rng().uniform())
    return model


class SpoilsTheBackbone(truestep.Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch.targets, reduction="sum")

    def after_update(self, model, step):
        if step == 17:
            model.backbone.weight.mul_(-5)


def tokens():
    rows = torch.randint(11, (20, 6))
    return [{"input_ids": row, "labels": row} for row in rows]


def gpt2(vocab_size=11):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocab_size, **sizes, bos_token_id=0, eos_token_id=0)
    )


def lora_and_a_norm():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(gpt2(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    model.transformer.ln_f.weight.requires_grad_()
    return model
