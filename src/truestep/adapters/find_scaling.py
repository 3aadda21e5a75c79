"""Finding a model's muP, by comparing its weights and its operations with the base model's."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from truestep.adapters.operations import Operations, recording_operations
from truestep.adapters.probe import Probe
from truestep.errors import UsageError, listed, refuse_unless_allowed
from truestep.models.mup import Scaling, WeightScale, set_attributes
from truestep.tasks.reduced_loss import ReducedLoss

DEVIATIONS = 4  # within which two draws of initial weights count as equally large
TOLERANCE = 1e-3  # of a ratio that should be exact
LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
)  # whose weight's first dimension is the output


def find_scaling(probe: Probe, base: nn.Module, allow: Collection[str]) -> Scaling:
    """Return the scaling of the probe's model. Raise for a layer that can't be scaled rightly."""
    pairs = _paired_weights(probe.model, base)
    if all(own.shape == theirs.shape for own, theirs in pairs.values()):
        return Scaling()
    ours, theirs = _record(probe, {}), _record(replace(probe, model=base), {})
    comparison = _Comparison(probe.model, base, ours, theirs, allow)
    weights, multipliers = {}, dict[str, float]()
    for name, (own, of_base) in pairs.items():
        if own.shape != of_base.shape:
            fan_in, tied = comparison.fan_in(name, own, of_base)
            fan_out = round(own.numel() / of_base.numel() / fan_in, 12)
            scale = WeightScale(fan_in, fan_out, list(of_base.shape))
            weights[name] = replace(scale, initial=_initial_factor(own, of_base, scale))
            multipliers |= tied
    attributes = comparison.better_attributes()
    if attributes:  # a module may not even use the attribute
        comparison = replace(comparison, ours=_record(probe, attributes))
    comparison.refuse_growing_modules()
    return Scaling(weights, multipliers, attributes)


def _paired_weights(model: nn.Module, base: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    ours, theirs = dict(model.named_parameters()), dict(base.named_parameters())
    shared = [name for name in ours if name in theirs and ours[name].ndim == theirs[name].ndim]
    if unpaired := [name for name in ours | theirs if name not in shared]:
        raise UsageError(
            f"mup_base: only one of the two models has {listed(unpaired, 4)}. muP carries a rate "
            "over from another width, so both need the same layers, and the same depth."
        )
    return {name: (ours[name], theirs[name]) for name in shared}


def _record(probe: Probe, attributes: dict[str, float]) -> Operations:
    """Run each phase once on a few examples, with these attributes set."""
    batch = probe.batch(2)
    with probe.sandbox(training=True):
        set_attributes(probe.model, attributes)
        with recording_operations(probe.model) as operations:
            for in_phase in probe.each_phase():
                outputs = in_phase.outputs(copy := batch.clone())
                if not isinstance(probe.task, ReducedLoss):  # whose arguments aren't known yet
                    probe.task.loss(outputs, copy)
    return operations


def _initial_factor(own: Tensor, of_base: Tensor, scale: WeightScale) -> float:
    """Return what brings initial values to their size, whichever scheme has drawn them."""
    ours, theirs = (float(one.detach().abs().double().square().mean()) for one in (own, of_base))
    if not (ours and theirs) or (own.ndim < 2 and scale.role == "input"):
        return 1.0
    factor = scale.size * math.sqrt(theirs / ours)
    # The usual schemes need a power of a fan's root, which is free of the two draws' noise.
    powers = [fan ** (k / 2) for fan in (scale.fan_in, scale.fan_out) for k in (0, -1, 1, -2)]
    nearest = min(powers, key=lambda power: abs(math.log(factor / power)))
    noise = math.sqrt(1 / (2 * own.numel()) + 1 / (2 * of_base.numel()))
    return (
        nearest if abs(math.log(factor / nearest)) < DEVIATIONS * noise else float(f"{factor:.3g}")
    )


def _growth(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return math.prod(own / other for own, other in zip(ours, theirs, strict=False) if own and other)


def _is_one(ratio: float) -> bool:
    return math.isclose(ratio, 1, rel_tol=TOLERANCE)


@dataclass
class _Comparison:
    """What a model and its base did with the same examples."""

    model: nn.Module
    base: nn.Module
    ours: Operations
    theirs: Operations
    allow: Collection[str]

    def fan_in(self, name: str, own: Tensor, of_base: Tensor) -> tuple[float, dict[str, float]]:
        """Return a weight's ratio of fan-ins, and multipliers for the layers it is tied to."""
        uses = {
            (place, length / other)
            for place, lengths in self.ours.fan_ins[name].items()
            for length, other in zip(lengths, self.theirs.fan_ins[name][place], strict=False)
        }
        if not uses:
            return self._fan_in_without_a_use(name, own, of_base), {}
        ratios = {ratio for _, ratio in uses}
        fan_in = min(ratios, key=lambda ratio: abs(math.log(ratio)))
        multipliers = {}
        for place, ratio in sorted(uses, key=repr):
            layer = None if place is None else self.model.get_submodule(place)
            if ratio != fan_in and isinstance(layer, nn.Linear) and place is not None:
                multipliers[place] = fan_in / ratio
            elif ratio != fan_in:
                self._refuse(
                    f"{name} serves both as an input layer and, in {self._describe(place)}, as a "
                    "readout, which needs a multiplier. Use an nn.Linear with a tied weight there."
                )
        return fan_in, multipliers

    def _fan_in_without_a_use(self, name: str, own: Tensor, of_base: Tensor) -> float:
        """Go by a layer's type if it didn't run. A bias or a gain is in no sum at all."""
        owner, _, attribute = name.rpartition(".")
        is_layer = isinstance(self.model.get_submodule(owner), LAYERS) and attribute == "weight"
        if not is_layer and sum(a != b for a, b in zip(own.shape, of_base.shape, strict=True)) < 2:
            return 1.0
        if not is_layer:
            self._refuse(
                f"{name} grows in two dimensions, but enters no product as it is, as under weight "
                "normalisation. So it can't be told which dimension is its input."
            )
        return own[0].numel() / of_base[0].numel()

    def _growing_modules(self) -> Iterator[tuple[str, float, float]]:
        """Yield each module whose constant factors don't make up for its longer sums."""
        ours, theirs = self.ours, self.theirs
        for place in dict.fromkeys([*ours.sums, *ours.factors]):
            # Outside the model a sum is the loss's. A norm over the width rescales what it gets.
            if place is not None and ours.norms[place] == theirs.norms[place]:
                sums = _growth(ours.sums[place], theirs.sums[place])
                factors = _growth(ours.factors[place], theirs.factors[place])
                if not _is_one(sums * factors):
                    yield place, sums, factors

    def better_attributes(self) -> dict[str, float]:
        """Propose values for the floats that follow the width, such as 1 / sqrt(head size)."""
        proposed = {}
        for place, sums, _ in self._growing_modules():
            theirs = vars(self.base.get_submodule(place))
            for name, value in vars(self.model.get_submodule(place)).items():
                if isinstance(value, float) and (of_base := theirs.get(name)) and of_base != value:
                    better = of_base if _is_one(sums) else of_base * (value / of_base) ** 2
                    proposed[f"{place}.{name}".lstrip(".")] = better
        return proposed

    def refuse_growing_modules(self) -> None:
        for place, sums, factors in self._growing_modules():
            if _is_one(sums):
                self._refuse(
                    f"{self._describe(place)} multiplies by a constant that is {factors:.3g} times "
                    "the base model's, such as the root of the width. Keep that factor fixed."
                )
            else:
                self._refuse(
                    f"{self._describe(place)} has a sum over activations that is {sums:.3g} times "
                    "as long as the base model's, and isn't divided by its length. For attention, "
                    "give the base fewer heads of the same size, or scale by 1 / head size."
                )

    def _describe(self, place: str | None) -> str:
        if place is None:
            return "the task"
        return f"{place or 'the model itself'} ({type(self.model.get_submodule(place)).__name__})"

    def _refuse(self, problem: str) -> None:
        refuse_unless_allowed(
            "unscaled_layer", self.allow, f"muP can't scale this model: {problem}"
        )
