"""Which way is better, as far as a metric's name says."""

from typing import Literal

LOWER_IS_BETTER = {"loss", "rmse", "mae", "mse", "error", "perplexity"}
HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auroc", "r2", "precision", "recall", "iou"}


def usual_mode(metric: str) -> Literal["min", "max"] | None:
    words = set(metric.partition("/")[2].lower().split("_"))
    if words & LOWER_IS_BETTER:
        return "min"
    return "max" if words & HIGHER_IS_BETTER else None
