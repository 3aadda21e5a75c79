"""`truestep doctor`: all checks, in the order in which one would look for a fault."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from truestep.adapters.probe import Probe
from truestep.adapters.trace import tracing
from truestep.doctor import (
    data_checks,
    leak_checks,
    loss_checks,
    model_checks,
    state_checks,
    task_checks,
    training_checks,
)
from truestep.doctor.data_checks import inputs_reach_the_model
from truestep.doctor.findings import Finding, tolerantly
from truestep.doctor.gradient_checks import every_parameter_is_reached
from truestep.doctor.preflight import validation_metrics
from truestep.doctor.training_checks import NewTrainer
from truestep.errors import UsageError
from truestep.task import user_hooks
from truestep.utils.tensors import tensors_in


@dataclass
class Stage:
    """A claim about the run, with the checks that could refute it."""

    claim: str
    checks: list[Iterator[Finding]]  # generators, so a check runs only when it is read
    needs: Sequence["Stage"] = ()  # earlier stages, after whose failure this one means nothing
    passed: bool = False


def examine(
    load_data: Callable[[], object], new_probe: Callable[[], Probe], new_trainer: NewTrainer
) -> Iterator[tuple[str, list[Finding] | None]]:
    """Yield each stage's claim and findings; None where an earlier fault makes it meaningless."""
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
    loading = Stage("A batch loads", [a_batch_loads(probe)])
    values = Stage(
        "Shapes, dtypes, labels and inputs are sound",
        [
            data_checks.all_values(probe),
            model_accepts_a_batch(probe),
            loss_accepts_the_outputs(probe),
            data_checks.held_out_sets_fit(probe),
            tolerantly(model_checks.inputs_are_scaled(probe)),
            inputs_reach_the_model(probe),
        ],
    )
    device = Stage("All is on one device", [model_checks.one_device(probe)])
    first_loss = Stage(
        "The first loss is finite and plausible", [loss_checks.first_loss_is_plausible(probe)]
    )
    gradients = Stage(
        "Every parameter gets a healthy gradient",
        [
            every_parameter_is_reached(probe),
            training_checks.gradients_are_healthy(new_trainer),
        ],
        needs=[first_loss],
    )
    evaluation = Stage(
        "Evaluation is really evaluation", [model_checks.evaluation_is_evaluation(probe)]
    )
    logits = Stage("Outputs are logits", [loss_checks.outputs_are_logits(probe)])
    # After a fatal finding in one of these, the model can't even run.
    fundamental = [loading, values, device, first_loss, gradients]
    further = [
        Stage(
            "A step changes the weights sensibly",
            [training_checks.steps_are_sensible(new_trainer)],
            needs=[gradients],
        ),
        evaluation,
        logits,
        Stage(
            "The loss and the metrics suit any layout",
            [
                task_checks.micro_batches_stand_alone(probe),
                loss_checks.loss_adds_up(probe),
                loss_checks.metrics_are_means(probe),
                model_checks.batch_norm_has_a_batch(probe),
            ],
        ),
        Stage(
            "The task's hooks work",
            [
                validation_runs(probe),
                task_checks.samples_can_be_shown(probe),
            ],
        ),
        Stage("No layer hides in a plain list", [model_checks.no_hidden_layers(probe)]),
        Stage(
            "No example depends on another",
            [model_checks.examples_are_independent(probe)],
            needs=[evaluation],
        ),
        Stage(
            "No token depends on later ones",
            [model_checks.no_look_ahead(probe)],
            needs=[evaluation],
        ),
        Stage("Units are alive", [model_checks.units_are_alive(probe)]),
        Stage(
            "The model can overfit one batch",
            [training_checks.can_overfit(probe)],
            needs=[gradients, logits],
        ),
        Stage("No held-out row is in the training set", [data_checks.splits_are_apart(probe)]),
        Stage(
            "The reading and the split suit the data", [data_checks.cautions_of_the_reader(probe)]
        ),
        Stage("No column gives the target away", [data_checks.no_column_gives_it_away(probe)]),
        Stage(
            "The model can't read its targets",
            [
                leak_checks.targets_are_not_inputs(probe),
                training_checks.loss_stays_plausible(new_trainer, probe),
            ],
            needs=[gradients],
        ),
        Stage(
            "A checkpoint holds all state",
            [state_checks.data_is_repeatable(probe), state_checks.no_unsaved_state(probe)],
        ),
        Stage("Two identical short runs agree", [training_checks.runs_agree(new_trainer)]),
    ]
    can_run = True
    for stage in fundamental + further:
        if not can_run or not all(earlier.passed for earlier in stage.needs):
            yield stage.claim, None
            continue
        # Once the model has trained for a few updates, an exception is the check's own problem.
        findings = _run(stage.checks if stage in fundamental else map(tolerantly, stage.checks))
        severities = {finding.severity for finding in findings}
        stage.passed = severities <= {"untested", "warning"}
        if "fatal" in severities and stage in fundamental:
            can_run = False
        yield stage.claim, findings


def _run(checks: Iterable[Iterator[Finding]]) -> list[Finding]:
    """Run checks in turn, until one has a fatal finding."""
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check
        except Exception as error:
            findings.append(finding_from(error, "the run"))
        if any(finding.severity == "fatal" for finding in findings):
            break
    return findings


def finding_from(error: Exception, place: str, context: str = "") -> Finding:
    """Turn an exception into a finding. One from the user's code keeps its traceback."""
    notes = getattr(error, "__notes__", [])
    place = next((note for note in notes if note.endswith("of the dataset")), place)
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
        with probe.sandbox(training=training), tracing(probe.model, Tensor.detach) as trace:
            try:
                probe.outputs(probe.batch())
            except Exception as error:
                if not trace.running:
                    raise
                call = trace.running[-1]
                tensors = tensors_in(call.inputs)
                shapes = ", ".join(f"{list(t.shape)} {t.dtype} on {t.device}" for t in tensors)
                context = f"It fails on inputs of shape {shapes}. "
                finding = finding_from(error, call.place, context)
                yield replace(finding, fix=f"Make its sizes and dtype fit these.{finding.fix}")
                yield from model_checks.one_device(probe)
                return


def loss_accepts_the_outputs(probe: Probe) -> Iterator[Finding]:
    try:
        if out_of_range := list(loss_checks.labels_fit_outputs(probe)):
            yield from out_of_range
            return
        for training in (True, False):
            with probe.sandbox(training=training):
                for in_phase in probe.each_phase() if training else [probe]:
                    in_phase.mean_loss(probe.batch())
    except Exception as error:
        yield finding_from(error, "the model's output and the loss")


def validation_runs(probe: Probe) -> Iterator[Finding]:
    """Try a user's collect and score on the whole split, which a vote of neighbours may need."""
    if "score" in user_hooks(probe.task) and "val" in probe.data.splits:
        try:
            validation_metrics(probe, probe.batches(len(probe.data.splits["val"]), "val"))
        except Exception as error:
            yield finding_from(error, "the task's collect and score")
