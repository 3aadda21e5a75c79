"""What a metric's name says: its split, and which way is better."""

from typing import Literal

LOWER_IS_BETTER = {"loss", "rmse", "mae", "mse", "error", "perplexity"}
HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auroc", "r2", "precision", "recall", "iou"}


def usual_mode(metric: str) -> Literal["min", "max"] | None:
    first, *others = metric.partition("/")[2].lower().split("_")
    # What follows in r2_error is the name of a target.
    words = {first} if first == "r2" else {first, *others}
    if words & LOWER_IS_BETTER:
        return "min"
    return "max" if words & HIGHER_IS_BETTER else None


def is_validation(name: str) -> bool:
    """Of a split, such as val or val_shifted, or of one of its metrics."""
    split = name.partition("/")[0]
    return split == "val" or split.startswith("val_")
