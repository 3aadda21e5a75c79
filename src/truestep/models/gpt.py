"""A small causal transformer."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from truestep.errors import UsageError
from truestep.models.model_config import ModelConfig
from truestep.utils.options import Count, Fraction


class GPTConfig(ModelConfig):
    reads_tokens: ClassVar[bool] = True

    depth: Count = 4
    heads: Count = 4
    width: Count = 128
    dropout: Fraction = 0.0
    tie_weights: bool = True

    def check(self, group: str) -> None:
        if self.width % self.heads:
            raise UsageError(
                f"model.width={self.width} must be a multiple of model.heads={self.heads}."
            )

    def create(self, input_shape: list[int], outputs: int) -> nn.Module:
        return GPT(self, context=input_shape[0], vocab_size=outputs)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.scale = 1 / math.sqrt(width // heads)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, [3, self.heads, -1]).permute(2, 0, 3, 1, 4).unbind(0)
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, scale=self.scale
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.activation = nn.GELU()
        self.contract = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.contract(self.activation(self.expand(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, context: int, vocab_size: int) -> None:
        super().__init__()
        width, depth, dropout = config.width, config.depth, config.dropout
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, config.heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if config.tie_weights:
            self.head.weight = self.tokens.weight
        # GPT-2's start: small, and smaller where each block adds to the residual stream.
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                adds = name.endswith(("out.weight", "contract.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * depth) if adds else 0.02)

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = self.dropout(self.tokens(ids) + self.positions(positions))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
