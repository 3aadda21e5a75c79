"""A model's first weights: drawn by an initialisation scheme, or loaded with `init_from`."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from truestep.errors import UsageError, listed, refuse_unless_allowed
from truestep.models.mup import Scaling
from truestep.storage.checkpoint_files import find_checkpoint, read_checkpoint, scored_weights
from truestep.storage.state_dicts import (
    Versions,
    load_weights,
    tensors_with_digests,
    versions_in,
    with_versions,
)
from truestep.utils.console import log, table_text

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Mish, nn.PReLU)


def initialise(model: nn.Module, scheme: str) -> None:
    """Draw linear and convolution weights by `kaiming`, `xavier` or `orthogonal`; zero biases."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the rounding of orthogonal weights depends on the threads
    for layer, gain in _gains(model).items():
        if scheme == "kaiming":
            nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.weight[0].numel()))
        elif scheme == "xavier":
            nn.init.xavier_uniform_(layer.weight, gain)
        else:
            # Into a copy, since it needs a contiguous tensor and channels-last weights aren't.
            weight = nn.init.orthogonal_(layer.weight.new_empty(layer.weight.shape), gain)
            layer.weight.data.copy_(weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    torch.set_num_threads(threads)


def _gains(model: nn.Module) -> dict[nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d, float]:
    """Return each layer's gain, from the first activation between it and the next layer."""
    gains, waiting = {}, None
    for _, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, WEIGHTED):
            gains[module], waiting = 1.0, module
        elif waiting is not None and (gain := _gain_of(module)) is not None:
            gains[waiting], waiting = gain, None
    return gains


def _gain_of(module: nn.Module) -> float | None:
    if isinstance(module, nn.LeakyReLU):
        return nn.init.calculate_gain("leaky_relu", module.negative_slope)
    if isinstance(module, RECTIFIERS):
        return nn.init.calculate_gain("relu")
    return nn.init.calculate_gain("tanh") if isinstance(module, nn.Tanh) else None


def load_initial_weights(
    model: nn.Module,
    source: Path,
    labels: list[str] | None,
    scaling: Scaling,
    allow: Collection[str],
    *,
    partial: bool,
) -> None:
    """Load weights from a run, a checkpoint or a file. With `partial`, skip those that misfit."""
    exported = list(source.glob("*.safetensors"))
    file = exported[0] if len(exported) == 1 else find_checkpoint(source)
    try:
        content: Any = load_file(file) if file.suffix == ".safetensors" else read_checkpoint(file)
    except SafetensorError as error:
        problem = f"is damaged, or no safetensors file ({error})"
        raise UsageError(f"init_from: {file} {problem}.") from None
    own = model.state_dict()
    given = {_own_key(str(key), own): value for key, value in _weights_in(content).items()}
    given |= tensors_with_digests(own, content.get("left_out", {}))
    # A safetensors file holds a tied weight under only one of its names.
    named = dict(model.named_parameters(remove_duplicate=False))
    values = {weight: given[name] for name, weight in named.items() if name in given}
    given |= {name: values[w] for name, w in named.items() if w in values and name not in given}
    fitting = {k: v for k, v in given.items() if k in own and _shape(v) == _shape(own[k])}
    if misfits := [key for key in own | given if key not in fitting]:
        table = _misfit_table(misfits, own, given)
        refusal = f"init_from: the weights in {file} don't fit.\n{table}\n"
        if not fitting:
            raise UsageError(f"{refusal}None fits.")
        if not partial:
            raise UsageError(f"{refusal}Add init_partial=true to load the {len(fitting)} that fit.")
        log.info(f"init_from: these keys are not loaded.\n{table}")
    theirs = content.get("label_map")
    if theirs and labels and len(theirs) == len(labels) and theirs != labels:
        problem = (
            f"init_from: its outputs stand for the classes {listed(theirs)}, and would be taken "
            f"for this data's, {listed(labels)}. Give both the same classes."
        )
        refuse_unless_allowed("other_classes", allow, problem)
    if "format_version" in content and not misfits:
        _refuse_other_forward(Scaling.from_checkpoint(content), scaling)
    load_weights(model, with_versions(fitting, _versions(content, own)), strict=False)
    log.info(f"Starting from {len(fitting)} tensors in {file}.")


def _refuse_other_forward(theirs: Scaling, ours: Scaling) -> None:
    then, now = (one.multipliers | one.attributes for one in (theirs, ours))
    if differing := [name for name in then | now if then.get(name) != now.get(name)]:
        raise UsageError(
            f"init_from: muP scales {listed(differing, 3)} otherwise than where these weights were "
            "trained, so they would compute something else. Use that run's model.mup_base."
        )


def _weights_in(content: dict[str, Any]) -> dict[str, Any]:
    if "model_state_dict" in content:
        return scored_weights(content)
    for key in ("state_dict", "model"):  # as other trainers save them
        if isinstance(content.get(key), dict):
            return content[key]
    return content


def _versions(content: dict[str, Any], own: dict[str, Any]) -> Versions | None:
    """Return the file's module versions, under the model's own names."""
    if (theirs := versions_in(_weights_in(content))) is None:
        return None if "format_version" in content else {}  # another program's may be old
    prefixes = {f"{name}.".lstrip("."): None for name in versions_in(own) or ()}
    return {
        _own_key(f"{name}.".lstrip("."), prefixes).removesuffix("."): entry
        for name, entry in theirs.items()
    }


def _misfit_table(misfits: list[str], own: dict[str, Any], given: dict[str, Any]) -> str:
    rows = []
    for key in misfits:
        problem = "mis-shaped" if key in own else "unexpected"
        if key not in given:
            problem = "missing"
        rows.append([key, problem, _shape(own.get(key)), _shape(given.get(key))])
    return table_text(["key", "problem", "in the model", "in the file"], rows, most=40)


def _own_key(key: str, own: dict[str, Any]) -> str:
    """Return the model's name for a file's key, without the prefixes of DDP and torch.compile."""
    key = key if key in own else re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)
    while key not in own and key.startswith("module."):
        key = key.removeprefix("module.")
    with_adapter = re.sub(r"\.(\w+)$", r".default.\1", key)  # peft's files leave its name out
    return with_adapter if key not in own and with_adapter in own else key


def _shape(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else ""
