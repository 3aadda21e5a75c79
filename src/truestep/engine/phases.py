"""The hooks of a task that shape an update: `phases`, `before_step` and `after_update`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.distributed.replica import Replica
from truestep.engine.history import Outcome
from truestep.engine.optimizers import optimizer_of_phase, optimizers_in, parameters_of
from truestep.errors import Diverged, UsageError, listed
from truestep.task import Task, overrides
from truestep.utils import randomness
from truestep.utils.console import log
from truestep.utils.modules import select
from truestep.utils.tensors import precise_sum


@dataclass(frozen=True, eq=False)
class Phase:
    """One optimizer step of an update, with the weights that it trains and the others."""

    name: str | None = None  # None for the only one of a task without phases
    weights: Sequence[Tensor] = ()
    others: Sequence[Tensor] = ()

    def drop_other_gradients(self) -> None:
        """Keep the optimizer and the clipping away from the weights that this step leaves alone."""
        for weight in self.others:
            weight.grad = None


SOLE_PHASE = Phase()


class Phases:
    """Turns a task's parameter patterns into phases, and combines their outcomes."""

    def __init__(self, task: Task, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        self._optimizer = optimizer
        self._hook = task.phases if overrides(task, "phases") else None
        self._named = dict(model.named_parameters(remove_duplicate=False))
        self._trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._known: dict[tuple[str, ...], Phase] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.outcomes: dict[Tensor, Outcome] = {}  # per weight, of the last phase that stepped it
        if self._hook is None:
            self._sole = Phase(others=self._phase_of(None, set(self._trainable)).others)

    def at(self, step: int) -> list[Phase]:
        """Return the phases of the update that follows `step` updates."""
        if self._hook is None:
            return [self._sole if self._sole.others else SOLE_PHASE]
        given = self._hook(step)
        if not isinstance(given, Mapping) or not given:
            raise UsageError(
                f"The task's phases({step}) returned {given!r}. It must map at least one name to "
                'parameter patterns, as in {"critic": ["critic"], "generator": ["generator"]}.'
            )
        return [self._checked_phase(name, patterns) for name, patterns in given.items()]

    def _checked_phase(self, name: Any, patterns: Any) -> Phase:
        if not isinstance(name, str) or name in ("", "loss"):
            raise UsageError(f"A phase can't be named {name!r}: it is logged as train/NAME.")
        patterns = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise UsageError(
                f"The phase {name} must give its parameters by name, as model.freeze does: "
                '"generator", or ["encoder", "head.*"].'
            )
        if (key := (name, *patterns)) not in self._known:
            self._known[key] = self._select_weights(name, patterns)
        return self._known[key]

    def _select_weights(self, name: str, patterns: list[str]) -> Phase:
        names = [n for one in patterns for n in select(one, self._named, f"The phase {name}")]
        chosen = {self._named[name] for name in names}
        if chosen.isdisjoint(self._trainable):
            raise UsageError(f"The phase {name} has no parameter to train: {patterns} is frozen.")
        return self._phase_of(name, chosen)

    def _phase_of(self, name: str | None, chosen: set[nn.Parameter]) -> Phase:
        """Return the phase that trains those of these weights that its optimizer holds."""
        if self._optimizer is not None:
            chosen = chosen & set(parameters_of(optimizer_of_phase(self._optimizer, name)))
            if chosen.isdisjoint(self._trainable):
                whose = f"the phase {name}" if name else "the model"
                raise UsageError(f"The optimizer holds no trainable parameter of {whose}.")
        weights = [weight for weight in self._trainable if weight in chosen]
        return Phase(name, weights, [weight for weight in self._trainable if weight not in chosen])

    def remember(self, phase: Phase, outcome: Outcome) -> None:
        """Keep a phase's gradients and outcome for observers, since the next phase clears them."""
        for weight in phase.weights:
            self._gradients[weight], self.outcomes[weight] = weight.grad, outcome

    def conclude(self, phases: list[Phase], outcomes: list[Outcome]) -> Outcome:
        """Combine the phases' outcomes, and put the gradients of all phases back in the model."""
        if self._hook is None:
            return outcomes[0]
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        self._gradients.clear()
        terms: dict[str, float] = {}
        for outcome in outcomes:
            for name, value in outcome.terms.items():
                terms[name] = terms.get(name, 0.0) + value
        own = {str(phase.name): outcome for phase, outcome in zip(phases, outcomes, strict=True)}
        for name in terms.keys() & own.keys():
            if list(own[name].terms) != [name]:
                raise UsageError(f"A phase and a loss term are both named {name}. Rename one.")
        largest = max(outcomes, key=lambda outcome: outcome.norm)
        return Outcome(
            loss=sum(outcome.loss for outcome in outcomes),
            norm=largest.norm,
            terms={name: outcome.loss for name, outcome in own.items()} | terms,
            limit=largest.limit,
            clipped=any(outcome.clipped for outcome in outcomes),
            is_skipped=any(outcome.is_skipped for outcome in outcomes),
        )


class BeforeStep:
    """Calls a task's `before_step`, with the same random numbers on all ranks."""

    def __init__(self, task: Task, model: Replica, seed: int) -> None:
        self._task, self._model, self._seed = task, model, seed

    @torch.no_grad()
    def __call__(self, optimizer: Optimizer, step: int, phase: str | None) -> None:
        seed = randomness.derive_seed("before step", self._seed, step, str(phase))
        groups = _count_groups(optimizer)
        with randomness.forked(self._model.ranks.device, seed), self._model.whole_gradients():
            self._task.before_step(self._model.module, optimizer, step)
        if _count_groups(optimizer) != groups:
            raise UsageError(
                "The task's before_step has added or removed a parameter group. Build all groups "
                "at the start. Until a weight's turn comes, set its grad to None in before_step."
            )


def _count_groups(optimizer: Optimizer) -> int:
    return sum(len(one.param_groups) for one in optimizers_in(optimizer))


class AfterUpdate:
    """Calls a task's `after_update`, and keeps the weights equal on all ranks."""

    def __init__(self, task: Task, model: Replica, seed: int) -> None:
        self._task, self._model, self._seed = task, model, seed
        self._has_warned = False

    @torch.no_grad()
    def __call__(self, step: int) -> None:
        model, seed = self._model, randomness.derive_seed("after update", self._seed, step)
        model.share_buffers()
        with randomness.forked(model.ranks.device, seed):
            self._task.after_update(model.module, step)
        if model.ranks.world_size > 1 and not model.is_sharded:
            self._share_what_differs()

    def _share_what_differs(self) -> None:
        """Give all ranks rank 0's version of any weight or buffer that the hook left different.

        It may have used this rank's own examples, as in restarting a codebook's dead entries.
        """
        ranks, module = self._model.ranks, self._model.module
        named = [*module.named_parameters(), *module.named_buffers()]
        tensors = {name: tensor for name, tensor in named if not tensor.is_complex()}
        sums = torch.stack([precise_sum(tensor) for tensor in tensors.values()]).nan_to_num()
        by_tensor = zip(tensors, zip(*ranks.gather(sums.tolist()), strict=True), strict=True)
        differing = [name for name, by_rank in by_tensor if len(set(by_rank)) > 1]
        ranks.broadcast(tensors[name].data for name in differing)
        if differing and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The task's after_update leaves each rank another {listed(differing, 4)}. "
                "All take rank 0's, so this run depends on the number of ranks."
            )

    def state_dict(self) -> dict[str, Any]:
        trainable = self._model.trainable
        return {"frozen": [name for name, weight in trainable.items() if not weight.requires_grad]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state["frozen"]:
            self._model.trainable[name].requires_grad_(False)


class NotFinite(Diverged):
    """A loss or gradient is not finite. The weights are still those that gave it."""

    def __init__(self, step: int, phase: Phase, outcome: Outcome) -> None:
        when = f"At step {step}, in the phase {phase.name}," if phase.name else f"At step {step}"
        what = "gradient is not finite"
        if not math.isfinite(outcome.loss):
            what = f"loss is not finite ({outcome.loss})"
        if terms := [name for name, value in outcome.terms.items() if not math.isfinite(value)]:
            what += f", through its term {listed(terms)}"
        super().__init__(f"{when} the {what}.")
        self.phase, self.outcome = phase, outcome
