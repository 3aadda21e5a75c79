"""`truestep doctor`: all checks, in the order in which one would look for a fault."""

import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from truestep.adapters.probe import Probe
from truestep.adapters.trace import tracing
from truestep.doctor import data_checks, loss_checks, model_checks, task_checks, training_checks
from truestep.doctor.findings import Finding, Severity, tolerantly
from truestep.doctor.gradient_checks import every_parameter_is_reached
from truestep.doctor.leak_checks import no_look_ahead, targets_are_not_inputs
from truestep.doctor.model_checks import examples_are_independent
from truestep.doctor.preflight import validation_metrics
from truestep.doctor.training_checks import NewTrainer, can_overfit, gradients_are_healthy
from truestep.errors import UsageError
from truestep.task import user_hooks
from truestep.verify.guarantees import Verdict

FIRST_LOSS = "The first loss is finite and plausible"
GRADIENTS = "Every parameter gets a healthy gradient"
EVALUATION = "Evaluation is really evaluation"
LOGITS = "Outputs are logits"


@dataclass(frozen=True)
class Stage:
    """A claim about the run, with the checks that could refute it."""

    claim: str
    checks: Sequence[Iterator[Finding]]  # generators, so a check runs only when it is read
    needs: Sequence[str] = ()  # earlier claims that must hold for this one to mean anything


def examine(
    load_data: Callable[[], object],
    new_probe: Callable[[], Probe],
    new_trainer: NewTrainer,
    rehearse: Callable[[], Verdict],
    allow: Collection[str] = (),
) -> Iterator[tuple[str, list[Finding] | None]]:
    """Yield each stage's claim and findings; None where an earlier fault makes it meaningless."""
    place, claim = "the data", "A batch loads"
    try:
        load_data()
        place, claim = "the model and the task", "The model can be built"
        probe = new_probe()
    except Exception as error:
        yield claim, [_finding_from(error, place)]
        return
    fundamental = _fundamental_stages(probe, new_trainer)
    can_run, passed = True, set[str]()
    guarantees = _guarantee_stages(new_trainer, cache(rehearse), allow)
    for stage in fundamental + _further_stages(probe, new_trainer) + guarantees:
        if not (can_run and passed.issuperset(stage.needs)):
            yield stage.claim, None
            continue
        # Once the model has trained for a few updates, an exception is the check's own problem.
        findings = _run(stage.checks if stage in fundamental else map(tolerantly, stage.checks))
        severities = {finding.severity for finding in findings}
        if severities <= {"untested", "limited", "warning"}:
            passed.add(stage.claim)
        can_run = not ("fatal" in severities and stage in fundamental)
        yield stage.claim, findings


def _fundamental_stages(probe: Probe, new_trainer: NewTrainer) -> list[Stage]:
    """List the first stages. A fatal finding in one of them skips all later stages."""
    values = [
        data_checks.all_values(probe),
        _model_accepts_a_batch(probe),
        _loss_accepts_the_outputs(probe),
        data_checks.held_out_sets_fit(probe),
        tolerantly(data_checks.inputs_are_scaled(probe)),
        data_checks.inputs_reach_the_model(probe),
    ]
    gradients = [every_parameter_is_reached(probe), gradients_are_healthy(new_trainer)]
    return [
        Stage("A batch loads", [_a_batch_loads(probe)]),
        Stage("Shapes, dtypes, labels and inputs are sound", values),
        Stage("All is on one device", [model_checks.one_device(probe)]),
        Stage(FIRST_LOSS, [loss_checks.first_loss_is_plausible(probe)]),
        Stage(GRADIENTS, gradients, needs=[FIRST_LOSS]),
    ]


def _further_stages(probe: Probe, new_trainer: NewTrainer) -> list[Stage]:
    batches = [
        task_checks.compared_loss_is_sound(probe),
        loss_checks.loss_is_a_sum(probe),
        data_checks.collate_keeps_its_items(probe),
        model_checks.batch_norm_has_a_batch(probe),
    ]
    hooks = [_validation_runs(probe), task_checks.samples_can_be_shown(probe)]
    leaks = [
        targets_are_not_inputs(probe),
        training_checks.loss_stays_plausible(new_trainer, probe),
    ]
    steps = [training_checks.steps_are_sensible(new_trainer)]
    return [
        Stage("A step changes the weights sensibly", steps, [GRADIENTS]),
        Stage(EVALUATION, [model_checks.evaluation_is_evaluation(probe)]),
        Stage(LOGITS, [loss_checks.outputs_are_logits(probe)]),
        Stage("The loss is a sum, and a batch is whole", batches),
        Stage("The task's hooks work", hooks),
        Stage("No layer hides in a plain list", [model_checks.no_hidden_layers(probe)]),
        Stage("No example depends on another", [examples_are_independent(probe)], [EVALUATION]),
        Stage("No token depends on later ones", [no_look_ahead(probe)], [EVALUATION]),
        Stage("Units are alive", [model_checks.units_are_alive(probe)]),
        Stage("The model can overfit one batch", [can_overfit(probe)], [GRADIENTS, LOGITS]),
        Stage("No held-out row is in the training set", [data_checks.splits_are_apart(probe)]),
        Stage("The reading and the split suit the data", [data_checks.source_cautions(probe.data)]),
        Stage("No column gives the target away", [data_checks.no_column_gives_it_away(probe)]),
        Stage("The model can't read its targets", leaks, needs=[GRADIENTS]),
    ]


def _guarantee_stages(
    new_trainer: NewTrainer, verdict: Callable[[], Verdict], allow: Collection[str]
) -> list[Stage]:
    """List a stage for each guarantee. One rehearsal answers them all."""

    def stands(name: str) -> Iterator[Finding]:
        found = verdict().guarantees()[name]
        is_refused = name == "exact_metrics" and verdict().finding not in (None, *allow)
        is_lost = name in ("repeatable", "resumable") and not found.is_rounding
        severity: Severity = "fault" if is_refused or is_lost else "limited"
        if found.status != "verified":
            severity = "untested" if found.status == "unverified" else severity
            yield Finding(severity, "the rehearsal", found.reason, "")

    repeats = [training_checks.data_is_built_alike(new_trainer), stands("repeatable")]
    return [
        Stage("The run repeats", repeats),
        Stage("A resumed run ends as an unbroken one", [stands("resumable")]),
        Stage("Ranks and micro-batches don't change the result", [stands("any_layout")]),
        Stage("The metrics are exact", [stands("exact_metrics")]),
    ]


def _run(checks: Iterable[Iterator[Finding]]) -> list[Finding]:
    """Run checks in turn, until one has a fatal finding."""
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check
        except Exception as error:
            findings.append(_finding_from(error, "the run"))
        if any(finding.severity == "fatal" for finding in findings):
            break
    return findings


def _finding_from(error: Exception, place: str, context: str = "") -> Finding:
    """Turn an exception into a finding. One from the user's code keeps its traceback."""
    notes = getattr(error, "__notes__", [])
    place = next((note for note in notes if note.endswith("of the dataset")), place)
    if isinstance(error, UsageError):
        return Finding("fatal", place, f"{context}{error}", "")
    lines = "".join(traceback.format_exception(error)).rstrip()
    return Finding("fatal", place, f"{context}{type(error).__name__}: {error}", f"\n{lines}")


def _a_batch_loads(probe: Probe) -> Iterator[Finding]:
    for split, examples in probe.data.splits.items():
        try:
            for ids in probe.spread_ids(data_checks.MOST_FETCHED, split).split(256):
                examples.fetch(ids, 0)
        except Exception as error:
            yield _finding_from(error, f"a batch of the {split} split")
            return


def _model_accepts_a_batch(probe: Probe) -> Iterator[Finding]:
    for training in (True, False):
        with probe.sandbox(training=training), tracing(probe.model, Tensor.detach) as trace:
            try:
                probe.outputs(probe.batch())
            except Exception as error:
                if not trace.running:
                    raise
                call = trace.running[-1]
                shapes = ", ".join(f"{list(t.shape)} {t.dtype} on {t.device}" for t in call.inputs)
                context = f"It fails on inputs of shape {shapes}. "
                finding = _finding_from(error, call.place, context)
                yield replace(finding, fix=f"Make its sizes and dtype fit these.{finding.fix}")
                yield from model_checks.one_device(probe)
                return


def _loss_accepts_the_outputs(probe: Probe) -> Iterator[Finding]:
    try:
        if out_of_range := list(loss_checks.labels_fit_outputs(probe)):
            yield from out_of_range
            return
        for training in (True, False):
            with probe.sandbox(training=training):
                for in_phase in probe.each_phase() if training else [probe]:
                    in_phase.mean_loss(probe.batch())
    except Exception as error:
        yield _finding_from(error, "the model's output and the loss")


def _validation_runs(probe: Probe) -> Iterator[Finding]:
    """Try a user's collect and score on the whole split. A k-NN score, say, needs many items."""
    if "score" in user_hooks(probe.task) and "val" in probe.data.splits:
        try:
            validation_metrics(probe, "val")
        except Exception as error:
            yield _finding_from(error, "the task's collect and score")
