"""Predicting the next token: loss per token, perplexity, and sampling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.spec import DataSpec
from truestep.task import Batch, Task
from truestep.tasks.classification import CrossEntropy, CrossEntropyConfig


class LanguageModelConfig(CrossEntropyConfig):
    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return LanguageModel(**settings)


class LanguageModel(CrossEntropy):
    def collect(self, model: nn.Module, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, tokens = self.rows(outputs, batch)
        counted = tokens != self.ignore_index
        right = (logits.argmax(1) == tokens) & counted
        return {"right": right.sum()[None], "tokens": counted.sum()[None]}

    def score(self, items: dict[str, Tensor]) -> dict[str, float]:
        right, tokens = int(items["right"].sum()), int(items["tokens"].sum())
        return {"accuracy": right / tokens if tokens else math.nan}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(means["loss"]) if means["loss"] < 700 else math.inf}

    def report_details(self, items: dict[str, Tensor]) -> dict[str, Any]:
        return {"examples": int(items["tokens"].sum())}


def continue_tokens(
    logits_of: Callable[[Tensor], Tensor],
    prompt: Sequence[int],
    length: int,
    context: int,
    temperature: float,
    generator: torch.Generator,
) -> list[int]:
    """Sample `length` more tokens. At temperature 0, always take the likeliest."""
    tokens = list(prompt)
    for _ in range(length):
        logits = logits_of(torch.tensor([tokens[-context:]]))[0, -1].float().cpu()
        if temperature:
            chances = (logits / temperature).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
        else:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]
