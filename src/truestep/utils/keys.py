"""Config keys, values and metric names, as a user types them on the command line."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

# Under data=custom these may also be arguments of the user's function. The ones that are
# truestep's, since they were typed without a +, are listed under OWN_KEYS.
SAMPLING_KEYS = ("data.folds", "data.fold", "data.sampler")
OWN_KEYS = "_own_keys_"
LENGTH_KEYS = ("max_steps", "max_examples", "max_tokens")  # of the trainer; each overrules epochs
MUP_BASE = "model.mup_base"  # a mapping that counts as one value
LOWER_IS_BETTER = {"loss", "rmse", "mae", "mse", "error", "perplexity"}
HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auroc", "r2", "precision", "recall", "iou"}


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value and f"{prefix}{key}" != MUP_BASE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each value inside nested dicts and lists."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    return function(value)


def show(value: Any) -> str:
    """Format a value as it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{show(item)}" for key, item in value.items()) + "}"
    return str(value)


def with_exponent_read(value: Any) -> Any:
    """Turn text such as 1e-3 into a float, as Hydra does and PyYAML doesn't."""
    is_number = isinstance(value, str) and re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+", value)
    # A digest such as 12e4567 would be infinite, and stays text.
    return float(value) if is_number and math.isfinite(float(value)) else value


def quoted(text: str) -> str:
    """Return text as the value of an override, in quotes if Hydra's grammar needs them."""
    if re.fullmatch(r"[A-Za-z0-9_./-]+", text):
        return text
    # Backslashes are special only before a quote, the closing one included.
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", text)
    return "'" + doubled.replace("'", "\\'") + "'"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def usual_mode(metric: str) -> Literal["min", "max"] | None:
    """Tell from a metric's name whether lower or higher is better, or return None."""
    first, *others = metric.partition("/")[2].lower().split("_")
    # What follows in r2_error is the name of a target.
    words = {first} if first == "r2" else {first, *others}
    if words & LOWER_IS_BETTER:
        return "min"
    return "max" if words & HIGHER_IS_BETTER else None


def is_validation(name: str) -> bool:
    """Tell whether a split (val, val_shifted) or a metric (val/loss) is for validation."""
    split = name.partition("/")[0]
    return split == "val" or split.startswith("val_")
