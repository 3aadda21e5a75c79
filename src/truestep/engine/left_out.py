"""`checkpoint.trainable_only`: frozen weights stand in a checkpoint by their digests alone."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engine.exchange import announced
from truestep.engine.ranks import Ranks
from truestep.errors import UsageError, listed
from truestep.storage.module_versions import versions_in, with_versions
from truestep.tensors import is_dense

STATES = ("model_state_dict", "ema_state_dict")


def digest_of(tensor: Tensor) -> str:
    values = tensor.detach().cpu().contiguous()
    digest = hashlib.sha256(f"{values.dtype} {list(values.shape)}".encode())
    digest.update(values.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def parameter_digests(model: nn.Module) -> dict[str, str]:
    return {
        name: digest_of(weight)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight) is nn.Parameter and is_dense(weight) and not weight.is_meta
    }


def matching(state: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors of a state dict that have these digests."""
    tensors = {key: state[key] for key in digests if isinstance(state.get(key), Tensor)}
    return {key: tensor for key, tensor in tensors.items() if digest_of(tensor) == digests[key]}


def leave_out(checkpoint: dict[str, Any], rebuildable: Mapping[str, str]) -> None:
    """A frozen weight stays in if it has changed, as a teacher's does, or came from init_from."""
    if unchanged := matching(checkpoint["model_state_dict"], rebuildable):
        checkpoint["left_out"] = {key: rebuildable[key] for key in unchanged}
        for name in checkpoint.keys() & STATES:
            kept = {k: v for k, v in checkpoint[name].items() if k not in unchanged}
            checkpoint[name] = with_versions(kept, versions_in(checkpoint[name]))


def fill_in(
    checkpoint: dict[str, Any], ranks: Ranks, *sources: Callable[[], Mapping[str, Any]]
) -> None:
    """Collective: complete it from the first of these state dicts that has each weight."""
    missing = checkpoint.pop("left_out", {})
    for source in sources:
        if not missing:
            return
        state = source()
        found = announced(matching(state, missing) if ranks.is_main else {}, ranks)
        missing = {key: digest for key, digest in missing.items() if key not in found}
        for name in checkpoint.keys() & STATES:
            checkpoint[name].update(found)
    if missing:
        raise UsageError(
            "The checkpoint leaves out frozen weights (checkpoint.trainable_only), and the "
            f"model's constructor no longer gives the same: {listed(list(missing), 4)}. "
            "Put back the code and the pretrained files with which the run began."
        )
