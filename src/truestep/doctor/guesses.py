"""What truestep took a user's code to mean, for the start of a run."""

from collections.abc import Iterator
from contextlib import suppress

from truestep.adapters.probe import Probe
from truestep.doctor.data_checks import meant_argument, unused_inputs
from truestep.doctor.model_checks import modules_of
from truestep.errors import listed
from truestep.hooks import hooks_of
from truestep.tasks.classification import Classification
from truestep.tasks.model_loss import ModelLoss
from truestep.tasks.reduced_loss import ReducedLoss
from truestep.utils.modules import parts_in_eval
from truestep.utils.tensors import are_equal, main_output


def describe_guesses(probe: Probe, with_checks: bool) -> list[str]:
    """Those that take a pass of their own to find count among the checks."""
    casts = probe.data.spec.casts
    lines = [
        f"the {role}' floats are cast to {kind}, for the model" for role, kind in casts.items()
    ]
    if probe.kept_in_eval:
        lines.append(f"frozen, and kept in eval(): {listed(probe.kept_in_eval)}")
    switched = [name for name in parts_in_eval(probe.model) if name not in probe.kept_in_eval]
    if switched and probe.model.training:
        lines.append(f"not frozen, so taken out of eval() to train: {listed(switched)}")
    if isinstance(probe.task, ReducedLoss):
        lines += _about_the_loss(probe.task)
    lines += _about_the_task(probe)
    if probe.splits_batches and probe.data.spec.collates_whole:
        lines.append(
            "each rank collates whole batches and then cuts them: padding or chance matters"
        )
    if way := probe.data.spec.encoding.get("inputs_as"):
        arguments = "one argument" if way == "one" else "several arguments"
        lines.append(f"the model gets its inputs as {arguments}, since it fails otherwise")
    if not with_checks:
        return lines
    if keys := [key for key in unused_inputs(probe) if not meant_argument(probe, key)]:
        lines.append(f"in the data, but used by neither the model nor the loss: {listed(keys)}")
    with suppress(Exception):
        lines += _about_the_classes(probe)
    with suppress(Exception):
        lines += _about_running_statistics(probe)
    return lines


def _about_the_task(probe: Probe) -> Iterator[str]:
    if hooks := [name for name, hook in vars(hooks_of(probe.task)).items() if hook]:
        yield f"the task's hooks: {listed(hooks)}"
    sizes = {m.phase.name: sum(weight.numel() for weight in m.phase.weights) for m in probe.moments}
    if None not in sizes:
        yield f"phases: {listed([f'{name} ({size:,} parameters)' for name, size in sizes.items()])}"
    if probe.task.compares_examples:
        yield "the loss gets whole batches of trainer.batch_size, in evaluation too"


def _about_the_loss(task: ReducedLoss) -> Iterator[str]:
    usage = task.usage
    way_out = "task.mean_over sets this" if isinstance(task, ModelLoss) else "a Task can say else"
    yield f"the loss is {usage.divisor} ({way_out})"
    if usage.takes_main_output:
        yield "the loss gets the model's logits or first output, since it doesn't take all of them"
    if usage.aligns_targets:
        yield "the targets get the shape of the outputs"
    if usage.takes_rows:
        yield "the loss gets a row of logits for each label"


def _about_the_classes(probe: Probe) -> Iterator[str]:
    batch = probe.batch(1)
    if isinstance(probe.task, Classification) and batch.targets.ndim > 1:
        with probe.sandbox(training=False):
            logits = main_output(probe.outputs(batch))
        if logits.shape[:-1] == logits.movedim(1, -1).shape[:-1] == batch.targets.shape:
            yield (
                "the outputs' last dimension is taken for the classes "
                "(task._target_=torch.nn.CrossEntropyLoss takes the second)"
            )


def _about_running_statistics(probe: Probe) -> Iterator[str]:
    has_buffers = next(probe.model.buffers(), None) is not None
    if not (probe.splits_batches and (has_buffers or probe.moving_weights)):
        return
    with probe.sandbox(training=True):
        before = {name: buffer.clone() for name, buffer in probe.model.named_buffers()}
        probe.outputs(probe.batch())
        after = dict(probe.model.named_buffers())
        moved = [name for name, value in before.items() if not are_equal(value, after[name])]
    moved += probe.moving_weights
    if moved and probe.has_virtual_ranks:
        yield f"buffers that follow the first virtual rank: {modules_of(moved)}"
    elif moved:
        yield (
            f"buffers that move in each pass, and so depend on the layout: {modules_of(moved)} "
            "(trainer.virtual_ranks fixes the parts)"
        )
