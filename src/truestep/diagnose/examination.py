"""The routine by which experienced people find out why training is broken, in its order."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from truestep.diagnose import (
    behaviour_checks,
    data_checks,
    loss_checks,
    model_checks,
    training_checks,
)
from truestep.diagnose.gradient_checks import every_parameter_is_reached
from truestep.diagnose.probe import Finding, Probe
from truestep.diagnose.trace import tracing
from truestep.diagnose.training_checks import NewTrainer
from truestep.errors import UsageError
from truestep.tensors import tensors_in


@dataclass
class Stage:
    claim: str
    checks: list[Callable[[], Iterable[Finding]]]
    needed_by: tuple[str, ...] = ()  # beginnings of later claims that mean nothing if this fails


EVERYTHING = ("",)
NEEDS_GRADIENTS = ("A step", "The model can overfit")


def examine(
    load_data: Callable[[], object], new_probe: Callable[[], Probe], new_trainer: NewTrainer
) -> Iterator[tuple[str, list[Finding] | None]]:
    """Each stage's claim with its findings; None where an earlier fault makes it meaningless."""
    place, claim = "the data", "A batch loads"
    try:
        load_data()
        place, claim = "the model and the task", "The model can be built"
        probe = new_probe()
    except Exception as error:
        yield claim, [finding_from(error, place)]
    else:
        yield from _examine(probe, new_trainer)


def _examine(probe: Probe, new_trainer: NewTrainer) -> Iterator[tuple[str, list[Finding] | None]]:
    def on_probe(
        *checks: Callable[[Probe], Iterable[Finding]],
    ) -> list[Callable[[], Iterable[Finding]]]:
        return [partial(check, probe) for check in checks]

    values = on_probe(data_checks.all_values, model_accepts_a_batch, loss_accepts_the_outputs)
    gradients = [
        partial(every_parameter_is_reached, probe, 256),
        partial(training_checks.gradients_are_healthy, new_trainer),
    ]
    stages = [
        Stage("A batch loads", on_probe(a_batch_loads), EVERYTHING),
        Stage(
            "Shapes, dtypes, labels and inputs are sound",
            values + on_probe(model_checks.inputs_are_scaled),
        ),
        Stage("All is on one device", on_probe(model_checks.one_device)),
        Stage(
            "The first loss is finite and plausible",
            on_probe(loss_checks.first_loss_is_plausible),
            ("Every", *NEEDS_GRADIENTS),
        ),
        Stage("Every parameter gets a healthy gradient", list(gradients), NEEDS_GRADIENTS),
        Stage(
            "A step changes the weights sensibly",
            [partial(training_checks.steps_are_sensible, new_trainer)],
        ),
        Stage(
            "Evaluation is really evaluation",
            on_probe(behaviour_checks.evaluation_is_evaluation),
            ("No example", "No token"),
        ),
        Stage(
            "Outputs are logits",
            on_probe(loss_checks.outputs_are_logits),
            ("The model can overfit",),
        ),
        Stage(
            "The loss suits any layout",
            on_probe(loss_checks.loss_adds_up, model_checks.batch_norm_has_a_batch),
        ),
        Stage("No layer hides in a plain list", on_probe(model_checks.no_hidden_layers)),
        Stage("No example depends on another", on_probe(behaviour_checks.examples_are_independent)),
        Stage("No token depends on later ones", on_probe(behaviour_checks.no_look_ahead)),
        Stage("Units are alive", on_probe(model_checks.units_are_alive)),
        Stage("The model can overfit one batch", on_probe(training_checks.can_overfit)),
        Stage("No held-out row is in the training set", on_probe(data_checks.splits_are_apart)),
        Stage("No column gives the target away", on_probe(data_checks.no_column_gives_it_away)),
        Stage("Two identical short runs agree", [partial(training_checks.runs_agree, new_trainer)]),
    ]
    meaningless: tuple[str, ...] = ()
    for index, stage in enumerate(stages):
        if stage.claim.startswith(meaningless):
            yield stage.claim, None
            continue
        findings = _run(stage)
        severities = {finding.severity for finding in findings}
        if "fatal" in severities and index < FUNDAMENTAL_STAGES:
            meaningless = EVERYTHING
        elif severities - {"warning"}:
            meaningless += stage.needed_by
        yield stage.claim, findings


FUNDAMENTAL_STAGES = 5  # after a fatal finding in one of these, the model can't even run


def _run(stage: Stage) -> list[Finding]:
    findings: list[Finding] = []
    for check in stage.checks:
        try:
            findings += check()
        except Exception as error:
            findings.append(finding_from(error, "the run"))
        if any(finding.severity == "fatal" for finding in findings):
            break
    return findings


def finding_from(error: Exception, place: str, context: str = "") -> Finding:
    """A mistake's message holds its mend. An exception in the user's code keeps its traceback."""
    place = getattr(error, "__notes__", [place])[-1]  # a dataset's error notes its item
    if isinstance(error, UsageError):
        return Finding("fatal", place, f"{context}{error}", "")
    lines = "".join(traceback.format_exception(error)).rstrip()
    return Finding("fatal", place, f"{context}{type(error).__name__}: {error}", f"\n{lines}")


def a_batch_loads(probe: Probe) -> Iterator[Finding]:
    for split, examples in probe.data.splits.items():
        try:
            for ids in probe.spread_ids(data_checks.MOST_FETCHED, split).split(256):
                examples.fetch(ids, 0)
        except Exception as error:
            yield finding_from(error, f"a batch of the {split} split")
            return


def model_accepts_a_batch(probe: Probe) -> Iterator[Finding]:
    for training in (True, False):
        with probe.copied(training=training) as trial, tracing(trial.model) as trace:
            try:
                trial.outputs(trial.batch())
            except Exception as error:
                if not trace.running:
                    raise
                call = trace.running[-1]
                given = [
                    f"{list(t.shape)} {t.dtype} on {t.device}" for t in tensors_in(call.inputs)
                ]
                context = f"It fails on inputs of shape {', '.join(given)}. "
                finding = finding_from(error, call.place, context)
                yield replace(finding, mend=f"Make its sizes and dtype fit these.{finding.mend}")
                yield from model_checks.one_device(probe)
                return


def loss_accepts_the_outputs(probe: Probe) -> Iterator[Finding]:
    try:
        if out_of_range := list(loss_checks.labels_fit_outputs(probe)):
            yield from out_of_range
            return
        with probe.copied(training=True) as trial, torch.no_grad():
            trial.mean_loss(trial.batch())
    except Exception as error:
        yield finding_from(error, "the model's output and the loss")
