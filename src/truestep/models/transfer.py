"""Starting from the weights of another run, or of any state dict."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Mismatch:
    key: str
    problem: str  # missing, unexpected or mis-shaped
    in_model: str
    in_file: str


def match_weights(model: nn.Module, given: dict[str, Any]) -> tuple[dict[str, Any], list[Mismatch]]:
    """The given weights that fit the model, under the model's keys, and all that doesn't fit."""
    own = model.state_dict()
    given = {_own_key(str(key), own): value for key, value in given.items()}
    fitting = {k: v for k, v in given.items() if k in own and _shape(v) == _shape(own[k])}
    mismatches = []
    for key in own | given:
        if key not in fitting:
            problem = (
                "missing" if key not in given else "mis-shaped" if key in own else "unexpected"
            )
            mismatches.append(Mismatch(key, problem, _shape(own.get(key)), _shape(given.get(key))))
    return fitting, mismatches


def _own_key(key: str, own: dict[str, Any]) -> str:
    """Without the prefixes of DDP and torch.compile, unless the model itself has such a name."""
    key = key if key in own else re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)
    while key not in own and key.startswith("module."):
        key = key.removeprefix("module.")
    return key


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else ""
