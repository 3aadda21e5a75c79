"""Inputs that the model never gets."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches

from truestep.calling import forward_signature
from truestep.data.dataset_examples import TARGET_KEYS
from truestep.diagnose.probe import Finding, Probe
from truestep.engine.accumulator import Accumulator


class Unusable:
    """Stands in for an input, and fails wherever it is used."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def unused_inputs(probe: Probe) -> list[str]:
    """The keys of a dict without which training and validation run all the same."""
    inputs = probe.batch(2).inputs
    unused = list(inputs) if isinstance(inputs, dict) and len(inputs) > 1 else []
    for training in (True, False):
        if unused:
            with probe.sandbox(training=training):
                unused = [key for key in unused if _runs_without(probe, key)]
    return unused


def _runs_without(probe: Probe, key: str) -> bool:
    batch = probe.batch(2)
    batch = replace(batch, inputs=batch.inputs | {key: Unusable()})
    try:
        if probe.model.training:
            for _ in probe.each_phase():
                probe.mean_loss(batch)
        else:
            Accumulator(probe.task, probe.model).add(probe.outputs(batch), batch)
    except Exception:
        return False
    return True


def meant_argument(probe: Probe, key: str) -> str | None:
    """An argument of the model's that stays empty, and whose name is nearly this key."""
    inputs, parameters = probe.batch(1).inputs, forward_signature(probe.model).parameters
    empty = [name for name, p in parameters.items() if p.default is not p.empty]
    empty = [name for name in empty if name not in (*inputs, *TARGET_KEYS)]
    words = set(key.split("_")) - {"id", "ids", "input", "inputs"}
    alike = [name for name in empty if name in words or name.rpartition("_")[2] == key]
    return next(iter(alike or get_close_matches(key, empty, cutoff=0.85)), None)


def inputs_reach_the_model(probe: Probe) -> Iterator[Finding]:
    """An unused key is harmless, unless the model has an argument that it was meant for."""
    for key in unused_inputs(probe):
        if argument := meant_argument(probe, key):
            evidence = f"The model never gets it, although its forward has an argument {argument}."
            yield Finding("fault", f"the input {key}", evidence, "Give the two one name.")
