"""Scores for each class, and precision against recall, for the report."""

from typing import Any

import numpy as np

MOST_LISTED, CURVE_POINTS = 200, 100


def area_under_roc(scores: np.ndarray, is_own: np.ndarray) -> float | None:
    """The chance that an example of the class outscores another, with ties as half."""
    own, others = scores[is_own], np.sort(scores[~is_own])
    if not (len(own) and len(others)):
        return None
    beaten = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
    return beaten.sum() / (2 * len(own) * len(others))


def class_details(actual: np.ndarray, guessed: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """From the counts per class. Of very many classes, those with the most mistakes are listed."""
    numbers = np.arange(len(actual))
    if len(numbers) > MOST_LISTED:
        numbers = np.sort(np.argsort(2 * right - actual - guessed, kind="stable")[:MOST_LISTED])
    counts = {"actual": actual, "guessed": guessed, "right": right}
    classes = [{"class": int(n)} | {key: int(c[n]) for key, c in counts.items()} for n in numbers]
    return {"classes": classes, "class_count": len(actual)}


def precision_and_recall(scores: np.ndarray, is_own: np.ndarray) -> dict[str, Any]:
    """A class's average precision, and its curve at even steps of recall, if it occurs."""
    if not is_own.any():
        return {}
    order = np.argsort(-scores, kind="stable")
    cuts = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)  # ties stay together
    found = np.cumsum(is_own[order])[cuts]
    precision, recall = found / (cuts + 1), found / found[-1]
    shown = np.unique(np.searchsorted(recall, np.linspace(0, 1, CURVE_POINTS + 1)[1:]))
    return {
        "average_precision": float(np.diff(recall, prepend=0) @ precision),
        "recall": recall[shown].round(4).tolist(),
        "precision": precision[shown].round(4).tolist(),
    }
