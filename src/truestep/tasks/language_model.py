"""Predicting the next token: loss per token, perplexity, and sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.data.spec import DataSpec
from truestep.task import Batch, Scores, Task
from truestep.tasks.classification import CrossEntropy, CrossEntropyConfig


class LanguageModelConfig(CrossEntropyConfig):
    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return LanguageModel(**settings)


class LanguageModel(CrossEntropy):
    def _collect(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        logits, tokens = self.rows(outputs, batch)
        counted = tokens != self.ignore_index
        right = (logits.argmax(1) == tokens) & counted
        return {"right": right.sum()[None], "tokens": counted.sum()[None]}

    def _score(self, rows: dict[str, Tensor], loss: float) -> Scores:
        right, tokens = int(rows["right"].sum()), int(rows["tokens"].sum())
        perplexity = math.exp(loss) if loss < 700 else math.inf
        accuracy = right / tokens if tokens else math.nan
        return Scores({"perplexity": perplexity, "accuracy": accuracy}, {"examples": tokens})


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
