"""Exporting a Hugging Face model, or a peft adapter, as the folder that those libraries load."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from truestep.errors import UsageError, listed
from truestep.inference.trained_model import TrainedModel
from truestep.storage import files
from truestep.storage.migrate import FORMAT_VERSION
from truestep.utils.tensors import are_equal

SIDECAR = "truestep.json"


def export_pretrained(
    trained: TrainedModel, folder: Path, construct: Callable[[], nn.Module]
) -> str:
    """Returns the call that loads it. A folder that doesn't give the same weights is not kept."""
    is_ours = (folder / SIDECAR).is_file()
    if folder.exists() and not (folder.is_dir() and (is_ours or not any(folder.iterdir()))):
        raise UsageError(f"--format hf writes a folder, but {folder} exists. Name a new one.")
    path = _path_of_pretrained(trained.model)
    model: Any = trained.model.get_submodule(path)
    is_adapter = hasattr(model, "peft_config")
    draft = files.temporary_for(folder.absolute())
    try:
        model.save_pretrained(draft)
        if is_adapter:
            loaded = _with_adapters(construct().get_submodule(path), draft)
        else:
            loaded = type(model).from_pretrained(draft, dtype=model.dtype)
        _refuse_differences(model, loaded, is_adapter)
        for holder in (trained.model, trained.task):
            tokenizer: Any = getattr(holder, "tokenizer", None)
            if hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(draft)
        sidecar = {"format_version": FORMAT_VERSION, **trained.spec.to_checkpoint()}
        files.write_json(draft / SIDECAR, sidecar)
        _move_into(draft, folder)
    except OSError as error:
        raise files.WriteFailed(folder, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if is_adapter:
        return f"peft.PeftModel.from_pretrained(base_model, {str(folder)!r})"
    return f"{type(model).__name__}.from_pretrained({str(folder)!r})"


def _path_of_pretrained(model: nn.Module) -> str:
    """The model itself, or the part of a thin wrapper that holds all its weights."""
    count = len(list(model.parameters()))
    parts = {n: part for n, part in model.named_modules() if hasattr(part, "save_pretrained")}
    if not parts:
        raise UsageError(
            f"--format hf is for models of transformers or peft, and {type(model).__name__} "
            "has no save_pretrained. Use --format pt2."
        )
    name, part = next(iter(parts.items()))
    if len(inside := set(part.parameters())) < count:
        outside = [key for key, weight in model.named_parameters() if weight not in inside]
        raise UsageError(
            f"--format hf would save {name} alone, and lose {listed(outside, 4)}. Use --format pt2."
        )
    return name


def _with_adapters(fresh: Any, folder: Path) -> nn.Module:
    from peft import load_peft_weights, set_peft_model_state_dict

    for name in fresh.peft_config:
        own_folder = folder / name if (folder / name).is_dir() else folder
        set_peft_model_state_dict(fresh, load_peft_weights(str(own_folder), "cpu"), name)
    return fresh


def _refuse_differences(model: nn.Module, loaded: nn.Module, is_adapter: bool) -> None:
    theirs = loaded.state_dict()
    differing = [
        key
        for key, ours in model.state_dict().items()
        if isinstance(ours, Tensor) and not (key in theirs and are_equal(ours, theirs[key]))
    ]
    if differing:
        cause = "The model has parts that its class doesn't build from its config."
        if is_adapter:
            cause = "That is outside the adapter: name what trains there in modules_to_save."
        raise UsageError(
            f"Loaded again, the export differs from the trained model in {listed(differing, 4)}, "
            f"so it was not written. {cause}"
        )


def _move_into(draft: Path, folder: Path) -> None:
    """An earlier export's weights and configs go, or the libraries might prefer them."""
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("model*.safetensors*", "adapter_*", "config.json"):
        for outdated in folder.glob(pattern):
            outdated.unlink()
    shutil.copytree(draft, folder, copy_function=shutil.move, dirs_exist_ok=True)
