"""Predicting the next token: loss per token, perplexity, and sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.contracts import Batch, Metric, Task
from truestep.data.spec import DataSpec
from truestep.tasks.classification import CrossEntropy, CrossEntropyConfig


class LanguageModelConfig(CrossEntropyConfig):
    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return LanguageModel(**settings)


class LanguageModel(CrossEntropy):
    def _new_metric(self) -> Metric:
        return TokenScores(self)


class TokenScores:
    def __init__(self, task: CrossEntropy) -> None:
        self._task = task
        self._counts: list[Tensor] = []

    def update(self, outputs: Any, batch: Batch) -> None:
        logits, tokens = self._task.rows(outputs, batch)
        counted = tokens != self._task.ignore_index
        counts = torch.stack([(logits.argmax(1) == tokens) & counted, counted]).sum(1)
        self._counts = [sum(self._counts, counts)]

    def state(self) -> list[Tensor]:
        return self._counts

    def finalise(self, states: list[Any], loss: float) -> tuple[dict[str, float], dict[str, Any]]:
        per_rank = torch.stack([counts for state in states for counts in state])
        right, tokens = per_rank.sum(0).tolist()
        perplexity = math.exp(loss) if loss < 700 else math.inf
        accuracy = right / tokens if tokens else math.nan
        return {"perplexity": perplexity, "accuracy": accuracy}, {"examples": tokens}


def continue_tokens(
    logits_of: Callable[[Tensor], Tensor],
    prompt: Sequence[int],
    length: int,
    context: int,
    temperature: float,
    generator: torch.Generator,
) -> list[int]:
    """`length` more tokens. At temperature 0, always the likeliest."""
    tokens = list(prompt)
    for _ in range(length):
        logits = logits_of(torch.tensor([tokens[-context:]]))[0, -1].float().cpu()
        if temperature:
            chances = (logits / temperature).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
        else:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]
