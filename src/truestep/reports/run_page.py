"""A run's report.html."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from truestep.reports import curves, predictions
from truestep.reports.curves import Curves, Marks
from truestep.reports.page import COLOURS, Gallery, drawing
from truestep.reports.spikes import bursts_in
from truestep.storage.files import read_json
from truestep.storage.lineage import changes_in, fork_in
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import describe_guarantees, describe_sizes, metrics_rows

SHARES = ("val/accuracy", "val/f1", "val/auroc")
MOST_EARLIER_SAMPLES, MOST_TARGETS = 5, 6
TARGET_UNITS = ("val/rmse", "val/mae")
ABOUT_LAYERS = (
    "Per layer, from the input (blue) to the output (red). A unit is dead if it is zero for the "
    "whole batch. Gradients are before clipping. A ratio near 0.001 is usual."
)


def write_run_page(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    config, record, final = folder.config(), folder.record(), folder.final_details()
    data, changes = record.get("data", {}), changes_in(record)
    labels = data.get("labels") or []
    split = "validation" if final.get("split") == "val" else "test"
    profile = read_json(folder.details / "profile.json")
    logged = curves.read_curves(folder.metrics())
    fork, bursts = fork_in(record), bursts_in(folder, summary)
    best_step = (summary.get("best") or {}).get("step")
    marks = Marks(best_step, fork.step if fork else None, [burst.first["step"] for burst in bursts])
    with drawing(folder.path) as gallery:
        _add_regions(gallery, folder, final, labels)
        _add_metrics(gallery, logged, summary, marks)
        if "grad_norm" in logged:
            _add_rate_and_norm(gallery, logged, config, changes)
        _add_predictions(gallery, final, labels, data.get("target") or "target", split)
        if profile:
            gallery.add("profile", curves.profile_figure(profile["shares"]), "Under the profiler.")
        if layers := folder.step_details("layers"):
            gallery.add("layers", curves.layers_figure(layers), ABOUT_LAYERS)
    gallery.write_page(
        folder.report_file,
        "run.html",
        title=folder.path.name,
        summary=summary,
        record=record,
        guarantees=describe_guarantees(summary.get("guarantees", {})),
        scores=metrics_rows(summary),
        final=final,
        split=split,
        classes=predictions.class_rows(final.get("classes", ()), labels),
        class_remarks=predictions.class_remarks(final, labels, split),
        sizes=describe_sizes(data.get("sizes", {})),
        samples=_samples(folder, final),
        profile=profile,
        changes=changes,
        fork=fork,
        mup=record.get("mup"),
        parent_page=fork and RunFolder(Path(fork.parent)).report_file,
        bursts=bursts,
        config=yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    )


def _samples(folder: RunFolder, final: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each name's samples by caption: the best checkpoint's, then a few earlier ones."""
    earlier = list(folder.step_details("samples").items())
    shown = earlier[:: -max(1, math.ceil(len(earlier) / MOST_EARLIER_SAMPLES))]
    moments = {f"step {step:,}": samples for step, samples in shown}
    if "samples" in final:
        moments = {f"step {final['step']:,} (best checkpoint)": final["samples"]} | moments
    by_name: dict[str, dict[str, Any]] = {}
    for caption, samples in moments.items():
        for name, sample in samples.items():
            by_name.setdefault(name, {})[caption] = sample
    return by_name


def _add_regions(
    gallery: Gallery, folder: RunFolder, final: Mapping[str, Any], labels: list[str]
) -> None:
    plane, earlier = read_json(folder.details / "plane.json"), folder.step_details("regions")
    moments = {f"step {step:,}": regions for step, regions in list(earlier.items())[:5]}
    if "regions" in final:
        moments[f"step {final['step']:,} (best checkpoint)"] = final["regions"]
    if plane and moments:
        gallery.add(
            "decision_regions",
            predictions.regions_figure(plane, moments, labels),
            "Decision regions during training. The colour is the predicted class; "
            "the deeper it is, the higher the softmax confidence. The dots are training examples.",
        )


def _add_metrics(
    gallery: Gallery, logged: Curves, summary: Mapping[str, Any], marks: Marks
) -> None:
    """Add a figure for the loss, each of its terms, and each group of metrics with one unit."""
    monitor = summary.get("monitor") or ""
    if logged.keys() & {"train/loss", "val/loss"}:
        caption = "The training loss is the mean over the updates between two log lines."
        gallery.add("loss", curves.loss_figure(logged, marks), caption)
    terms = [key.removeprefix("train/") for key in logged if key.startswith("train/")]
    for index, name in enumerate([name for name in terms if name != "loss"], start=1):
        caption = "A term of the loss, or the loss of a phase."
        gallery.add(f"term_{index}", curves.loss_figure(logged, marks, name), caption)
    grouped = (*(f"val/{name}" for name in terms), "val/loss", *SHARES, *TARGET_UNITS)
    groups = [[key for key in keys if key in logged] for keys in (SHARES, TARGET_UNITS)]
    targets = [key.removeprefix("val/rmse_") for key in logged if key.startswith("val/rmse_")]
    targets = [name for name in targets if f"val/r2_{name}" in logged]
    groups += [[f"val/rmse_{name}", f"val/mae_{name}"] for name in targets[:MOST_TARGETS]]
    grouped += tuple(f"val/{kind}_{name}" for name in targets for kind in ("rmse", "mae", "r2"))
    groups += [[key] for key in logged if key.startswith("val/") and key not in grouped]
    is_drawn = monitor.endswith("/loss") or any(monitor in keys for keys in groups)
    if monitor in logged and not is_drawn:
        groups.append([monitor])
    for index, keys in enumerate(filter(None, groups)):
        has_units = keys[0].startswith(TARGET_UNITS)
        caption = "In the target's own units." if has_units else "Over the whole validation split."
        name = f"metrics_{index + 1}" if index else "metrics"
        gallery.add(name, curves.metrics_figure(logged, keys, marks), caption)


def _add_rate_and_norm(
    gallery: Gallery, logged: Curves, config: Mapping[str, Any], changes: list[dict[str, Any]]
) -> None:
    caption = "The rate that each logged update used."
    gallery.add("learning_rate", curves.rate_figure(logged), caption)
    changes = [change for change in changes if change["key"] == "trainer.clip_norm"]
    first = changes[0]["old"] if changes else config["trainer"]["clip_norm"]
    limits = [(0, first), *((change["step"], change["new"]) for change in changes)]
    caption = "Means between log lines. Clipping is off."
    if any(limit for _, limit in limits):
        clipped = logged["clip_fraction"].points[1].mean()
        caption = f"Means between log lines. About {clipped:.0%} of the updates were clipped."
    gallery.add("gradient_norm", curves.gradient_figure(logged, limits), caption)


def _add_predictions(
    gallery: Gallery, final: Mapping[str, Any], labels: list[str], target: str, split: str
) -> None:
    caption = f"The best checkpoint on the {split} split."
    if "confusion" in final:
        figure = predictions.confusion_figure(final["confusion"], labels, split)
        gallery.add("confusion_matrix", figure, f"{caption} The numbers count examples.")
    if curved := [entry for entry in final.get("classes", ()) if "recall" in entry]:
        figure = predictions.precision_recall_figure(curved, labels, split)
        most = len(COLOURS)
        which = "Each class" if len(curved) <= most else f"The {most} rarest classes"
        about = f"{which} against the rest, with the average precision in brackets."
        gallery.add("precision_recall", figure, f"{caption} {about}")
    for index, name in enumerate(list(final.get("targets", ()))[:MOST_TARGETS], start=1):
        figure = predictions.scatter_figure(final["targets"][name], name, split)
        gallery.add(f"predicted_against_actual_{index}", figure, caption)
    if "predicted" in final:
        figure = predictions.scatter_figure(final, target, split)
        gallery.add("predicted_against_actual", figure, caption)
