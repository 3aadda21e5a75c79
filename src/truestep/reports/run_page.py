"""A run's report.html."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.reports import curves, predictions
from truestep.reports.page import COLOURS, Gallery, drawing, write_page
from truestep.storage.files import read_json
from truestep.storage.run_folder import RunFolder
from truestep.utils.console import describe_sizes, metrics_rows
from truestep.utils.keys import show

SHARES = ("val/accuracy", "val/f1", "val/auroc")
MOST_EARLIER_SAMPLES, MOST_TARGETS = 5, 6
TARGET_UNITS = ("val/rmse", "val/mae")


def write_run_page(folder: RunFolder, summary: Mapping[str, Any] | None = None) -> None:
    summary = summary or folder.current_summary()
    config, record = folder.config(), folder.record()
    starts, data = record.get("starts", []), record.get("data", {})
    changes = [change | {"step": start["step"]} for start in starts for change in start["changes"]]
    final = folder.final_details()
    profile = read_json(folder.details / "profile.json")
    logged = curves.read_curves(folder.metrics())
    best_step = (summary.get("best") or {}).get("step")
    with drawing(folder.path) as gallery:
        _add_regions(gallery, folder, final, data)
        if logged.keys() & {"train/loss", "val/loss"}:
            caption = "The training loss is the mean over the updates between two log lines."
            gallery.add("loss", curves.loss_figure(logged, best_step), caption)
        _add_metrics(gallery, logged, best_step, summary.get("monitor"))
        _add_curves(gallery, logged, _clip_limits(config, changes))
        _add_predictions(gallery, final, data)
        _add_instruments(gallery, folder.step_details("layers"), profile)
    write_page(
        folder.report_file,
        "run.html",
        title=folder.path.name,
        summary=summary,
        record=record,
        scores=metrics_rows(summary),
        pictures=gallery.pictures,
        final=final,
        classes=_classes(final, data),
        sizes=describe_sizes(data.get("sizes", {})),
        samples=_samples(folder, final),
        profile=profile,
        starts=starts,
        changes=[
            f"From step {change['step']:,}, {change['key']} "
            f"is {show(change['new'])} instead of {show(change['old'])}."
            for change in changes
        ],
        config=folder.config_file.read_text(encoding="utf-8"),
    )


def _samples(folder: RunFolder, final: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Per name, the best checkpoint's and then a few earlier ones, each under its caption."""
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
    gallery: Gallery, folder: RunFolder, final: Mapping[str, Any], data: Mapping[str, Any]
) -> None:
    plane, earlier = read_json(folder.details / "plane.json"), folder.step_details("regions")
    moments = {f"step {step:,}": regions for step, regions in list(earlier.items())[:5]}
    if "regions" in final:
        moments[f"step {final['step']:,} (best checkpoint)"] = final["regions"]
    if plane and moments:
        gallery.add(
            "decision_regions",
            predictions.regions_figure(plane, moments, data.get("labels") or []),
            "Decision regions during training. The colour is the predicted class; "
            "the deeper it is, the higher the softmax confidence. The dots are training examples.",
        )


def _add_metrics(
    gallery: Gallery, logged: dict[str, curves.Curve], best_step: int | None, monitor: str | None
) -> None:
    terms = [key.removeprefix("train/") for key in logged if key.startswith("train/")]
    for index, name in enumerate([name for name in terms if name != "loss"], start=1):
        caption = "A term of the loss, or the loss of a phase."
        gallery.add(f"term_{index}", curves.loss_figure(logged, best_step, name), caption)
    grouped = (*(f"val/{name}" for name in terms), "val/loss", *SHARES, *TARGET_UNITS)
    groups = [[key for key in keys if key in logged] for keys in (SHARES, TARGET_UNITS)]
    targets = [key.removeprefix("val/rmse_") for key in logged if key.startswith("val/rmse_")]
    targets = [name for name in targets if f"val/r2_{name}" in logged]
    groups += [[f"val/rmse_{name}", f"val/mae_{name}"] for name in targets[:MOST_TARGETS]]
    grouped += tuple(f"val/{kind}_{name}" for name in targets for kind in ("rmse", "mae", "r2"))
    groups += [[key] for key in logged if key.startswith("val/") and key not in grouped]
    if (
        monitor in logged
        and not monitor.endswith("/loss")
        and not any(monitor in keys for keys in groups)
    ):
        groups.append([monitor])
    for index, keys in enumerate(filter(None, groups)):
        has_units = keys[0].startswith(TARGET_UNITS)
        caption = "In the target's own units." if has_units else "Over the whole validation split."
        name = f"metrics_{index + 1}" if index else "metrics"
        gallery.add(name, curves.metrics_figure(logged, keys, best_step), caption)


def _add_curves(
    gallery: Gallery, logged: dict[str, curves.Curve], limits: list[tuple[int, Any]]
) -> None:
    if "lr" in logged:
        caption = "The rate that each logged update used."
        gallery.add("learning_rate", curves.rate_figure(logged), caption)
        if any(limit for _, limit in limits):
            clipped = logged["clip_fraction"].points[1].mean()
            caption = f"Means between log lines. About {clipped:.0%} of the updates were clipped."
        else:
            caption = "Means between log lines. Clipping is off."
        gallery.add("gradient_norm", curves.gradient_figure(logged, limits), caption)


def _clip_limits(config: Mapping[str, Any], changes: list[dict[str, Any]]) -> list[tuple[int, Any]]:
    changes = [change for change in changes if change["key"] == "trainer.clip_norm"]
    first = changes[0]["old"] if changes else config["trainer"]["clip_norm"]
    return [(0, first), *((change["step"], change["new"]) for change in changes)]


def _split_of(final: Mapping[str, Any]) -> str:
    return "validation" if final.get("split") == "val" else "test"


def _classes(final: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any] | None:
    if "classes" not in final:
        return None
    labels, split = data.get("labels") or [], _split_of(final)
    rows = predictions.class_rows(final["classes"], labels)
    return {"split": split, "rows": rows, "remarks": predictions.remarks(final, labels, split)}


def _add_predictions(gallery: Gallery, final: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    split = _split_of(final)
    caption = f"The best checkpoint on the {split} split."
    if "confusion" in final:
        figure = predictions.confusion_figure(final["confusion"], data.get("labels") or [], split)
        gallery.add("confusion_matrix", figure, f"{caption} The numbers count examples.")
    if curved := [entry for entry in final.get("classes", ()) if "recall" in entry]:
        figure = predictions.precision_recall_figure(curved, data.get("labels") or [], split)
        which = (
            "Each class" if len(curved) <= len(COLOURS) else f"The {len(COLOURS)} rarest classes"
        )
        about = f"{which} against the rest, with the average precision in brackets."
        gallery.add("precision_recall", figure, f"{caption} {about}")
    for index, name in enumerate(list(final.get("targets", ()))[:MOST_TARGETS], start=1):
        figure = predictions.scatter_figure(final["targets"][name], name, split)
        gallery.add(f"predicted_against_actual_{index}", figure, caption)
    if "predicted" in final:
        figure = predictions.scatter_figure(final, data.get("target") or "target", split)
        gallery.add("predicted_against_actual", figure, caption)


def _add_instruments(
    gallery: Gallery, layers: Mapping[int, Any], profile: Mapping[str, Any]
) -> None:
    if profile:
        gallery.add("profile", curves.profile_figure(profile["shares"]), "Under the profiler.")
    if layers:
        gallery.add(
            "layers",
            curves.layers_figure(layers),
            "Per layer, from the input (blue) to the output (red). "
            "A unit is dead if it is zero for the whole batch. "
            "Gradients are before clipping. A ratio near 0.001 is usual.",
        )
