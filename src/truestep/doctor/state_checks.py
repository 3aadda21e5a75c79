"""Checks for state that a resumed run would lack, because no checkpoint holds or can load it."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from truestep.adapters.additivity import collate_draws_numbers
from truestep.adapters.object_state import Kept, ObjectState
from truestep.adapters.probe import Probe
from truestep.data.dataset_examples import DatasetExamples, repeatable_digest, sample_of
from truestep.data.examples import unwrapped
from truestep.doctor.findings import Finding
from truestep.errors import listed
from truestep.storage.state_dicts import refuse_unloadable, versions_in, with_versions
from truestep.task import Batch, Stateful, overrides
from truestep.utils import randomness

LARGE_COUNT = 10**6  # a counter is set to this, to reveal a warm-up or a switch that reads it
USE_GLOBAL_GENERATORS = (
    "Draw from the global generators of torch, NumPy or Python, which truestep seeds and saves."
)


def data_is_repeatable(probe: Probe) -> Iterator[Finding]:
    """Find a dataset or a collate function whose randomness no checkpoint or layout can repeat."""
    for split, examples in probe.data.splits.items():
        source = unwrapped(examples)
        if isinstance(source, DatasetExamples) and repeatable_digest(source) is None:
            roots = {"dataset": source.dataset, "collate": source.collate}
            roots["__getitem__"] = getattr(type(source.dataset), "__getitem__", None)
            state = ObjectState(roots, generators_only=True)
            sample_of(source)
            names = [change.name for change in state.changes()]
            cause = "this generator" if names else "an unseeded generator or running state"
            yield _resume_differs(
                listed(names) or f"the {split} dataset",
                f"An example comes out differently each time, through {cause}.",
                USE_GLOBAL_GENERATORS,
            )
            break
    collates_micro_batches = probe.setup.splits_batches and not probe.plan.collates_whole
    if collates_micro_batches and collate_draws_numbers(probe):
        yield Finding(
            "warning",
            "data.collate",
            "It draws random numbers for each micro-batch, so they depend on the layout.",
            "Draw them in the dataset's __getitem__, where they follow the example.",
        )


def _resume_differs(place: str, evidence: str, fix: str) -> Finding:
    evidence += " No checkpoint holds that, so a resumed run will differ."
    return Finding("fault", place, evidence, fix, breaks_resume=True)


def _stateful(probe: Probe) -> dict[str, Any]:
    parts = {"model": probe.model, "task": probe.task}
    return {name: part for name, part in parts.items() if isinstance(part, Stateful)}


def refuse_unloadable_state(probe: Probe) -> None:
    """Raise if the model or the task has state that `weights_only=True` can't load."""
    for name, part in _stateful(probe).items():
        state = part.state_dict()
        refuse_unloadable(with_versions(state, versions_in(state)), name)


def no_unsaved_state(probe: Probe) -> Iterator[Finding]:
    """Find state that no checkpoint holds, by comparing losses with and without a mock resume."""
    ids = probe.spread_ids(2 * min(4, probe.setup.largest_micro_batch))
    earlier, later = probe.fetch(ids[::2]), probe.fetch(ids[1::2] if len(ids) > 1 else ids)
    with probe.sandbox(training=True), probe.state() as fresh:
        parameters = dict(probe.model.named_parameters())
        if overrides(probe.task, "after_update"):  # a teacher moves only once its student has
            probe.perturb_weights(only_trainable=True)
        _losses(probe, earlier, 1)
        with probe.state() as once:
            _losses(probe, earlier, 1)
            entries = [(c, c.holder.get(c.key)) for c in once.changes() if c.holder is not None]
            counters = [change for change, value in entries if type(value) in (int, float)]
        with torch.no_grad():
            for step in _notable_steps(probe.setup.total_steps):
                probe.task.after_update(probe.model, step)
        changed = [change.name for change in fresh.changes()]
        if late := [name for name, _ in probe.model.named_parameters() if name not in parameters]:
            evidence = "It is made in forward, too late for the optimizer, and would never train."
            yield Finding("fatal", listed(late), evidence, "Make it in __init__, or use nn.Lazy….")
            return
        refuse_unloadable_state(probe)
        saved = {name: fresh.copy_of(part.state_dict()) for name, part in _stateful(probe).items()}
        unbroken = _losses(probe, later, 3)

        def resumed(counter: Kept | None = None) -> list[float]:
            fresh.restore()
            if counter is not None and counter.holder is not None:
                counter.holder[counter.key] = LARGE_COUNT
            for name, part in _stateful(probe).items():
                part.load_state_dict(fresh.copy_of(saved[name]))
            return _losses(probe, later, 3)

        try:
            from_checkpoint = resumed()
        except RuntimeError as error:
            evidence = f"A new one can't load the state that it has after a few batches. {error}"
            fix = "\nGive each buffer its final shape in __init__."
            yield Finding("fault", "the model", evidence, fix)
            return
        culprits = [c.name for c in counters if not _agree(resumed(c), from_checkpoint)]
        if _agree(unbroken, from_checkpoint) and not culprits:
            return
        is_unseeded = not _agree(resumed(), from_checkpoint)
    yield _unsaved(culprits, changed, saved, is_unseeded)


def _notable_steps(total: int) -> list[int]:
    """Return the steps at which an `after_update` is likeliest to do something new."""
    round_ones = [digit * 10**power for power in range(7) for digit in (1, 2, 3, 5)]
    steps = {*range(1, 7), *round_ones, *(total // part for part in (1, 2, 3, 4, 10))}
    return sorted(step for step in steps if 0 < step <= total)


def _unsaved(
    counters: list[str], changed: list[str], saved: dict[str, Any], is_unseeded: bool
) -> Finding:
    """Describe the state that made the imitated resume differ."""
    if is_unseeded:
        evidence = "Equal forward passes differ, through an unseeded generator or outside state."
        return _resume_differs("the model or the task", evidence, USE_GLOBAL_GENERATORS)
    held = {f"{owner}.{key}" for owner, state in saved.items() for key in state}
    names = counters or [name for name in changed if name not in held]
    fix = (
        "Make it a buffer, or save it in the task's state_dict and load_state_dict. "
        "For random numbers, use the global generators."
    )
    evidence = "It changes in training, and the loss depends on it."
    return _resume_differs(listed(names, 4) or "the model or the task", evidence, fix)


def _losses(probe: Probe, batch: Batch, repeats: int) -> list[float]:
    """Run a batch several times, with `after_update` in between, and return its losses."""
    randomness.seed_all(0, probe.device)
    losses = []
    for step in range(1, repeats + 1):
        losses += [in_phase.mean_loss(batch.clone()).item() for in_phase in probe.each_phase()]
        with torch.no_grad():
            probe.task.after_update(probe.model, step)
    return losses


def _agree(first: list[float], second: list[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a, b, rel_tol=2e-6) or math.isnan(a + b) for a, b in pairs)
