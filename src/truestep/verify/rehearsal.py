"""The rehearsal: what is known of a run's guarantees, and which trials find out the rest."""

from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from truestep.adapters.additivity import has_own_collate
from truestep.adapters.probe import Probe
from truestep.errors import listed
from truestep.models.batch_norm import BatchNorm
from truestep.utils.tensors import are_equal, is_dense
from truestep.verify.data import limits_of_data
from truestep.verify.guarantees import Guarantee, Verdict, limited, unverified, verified
from truestep.verify.layout import Found, rehearse_layout
from truestep.verify.metrics import Metrics, rehearse_metrics
from truestep.verify.stage import Recipe, Stage, set_stage
from truestep.verify.updates import USE_SEEDS, CannotBeSaved, Updates, rehearse_updates

T = TypeVar("T")

# The budget counts no seconds, so that the same run always gets the same rehearsal.
MOST_WORK = 5 * 10**10  # multiply-adds of one example, on a CPU
MOST_TRAINED_BYTES = 160 * 2**20  # of weights, of which updates and a save hold eight times as much
BATCH_SIZE, COSTLY_BATCH_SIZE, LARGEST_BATCH = 8, 3, 256
BUILT_IN = verified("All parts are built in, and known to keep it.")
ON_A_GPU = unverified("Without trainer.deterministic, a GPU may round otherwise each time.")


@dataclass(frozen=True)
class Rehearsal:
    """The trials of one run's objects. None of them leaves a trace."""

    probe: Probe
    recipe: Recipe
    users: Collection[str]  # the config groups that are the user's own code
    recomputes: bool = False
    rebuild: Callable[[], nn.Module] | None = None  # gives the model again, as it is now
    on_ranks: bool = False
    may_hold_cut: bool = False  # by virtual ranks or SyncBatchNorm
    skipped: Guarantee | None = None  # what stands in for all trials
    has_budget: bool = True  # without one, even built-in parts are tried

    def verdict(self) -> Verdict:
        """Run the trials whose answers aren't known, as far as the budget allows."""
        probe, skipped = self.probe, self.skipped
        if self.has_budget and not skipped and (work := probe.work_on_a_cpu) > MOST_WORK:
            skipped = _past_the_budget(f"An example takes {work:.1e} multiply-adds")
        is_known = self.has_budget and probe.plan.is_built_in
        of_updates = BUILT_IN if is_known else skipped
        of_batches = BUILT_IN if is_known and not has_own_collate(probe) else skipped
        # A model that its user has compiled would be compiled again for each size.
        with nullcontext() if of_updates else torch.compiler.set_stance("force_eager"):
            metrics = Metrics(of_batches) if of_batches else self._metrics()
            verified_plan = probe.with_plan(undoes_each_batch=metrics.undoes_each_batch)
            rehearsal = replace(self, probe=verified_plan)
            evaluates = metrics.exact.status != "unverified"
            if of_updates:
                updates = Updates(of_updates, of_updates)
            else:
                updates = rehearsal._updates(evaluates)
            layout = rehearsal._layout(of_batches or updates.unknown, updates, evaluates)
        verdict = _combined(updates, layout, metrics)
        return verdict.with_guarantees(self._limits_outside_the_trainer(verdict))

    def _metrics(self) -> Metrics:
        if len(self.probe.data.splits) == 1:
            return Metrics(verified("The run evaluates nothing."))
        if self.probe.setup.batch_size == 1:
            return Metrics(verified("Each example is evaluated by itself, as it is trained on."))
        try:
            return self._on_a_batch_that_suits(rehearse_metrics, evaluates=True)
        except Exception as error:
            return Metrics(unverified(error))

    def _updates(self, evaluates: bool) -> Updates:
        size = _bytes_in(weight for weight in self.probe.model.parameters() if weight.requires_grad)
        if self.has_budget and size > MOST_TRAINED_BYTES:
            skipped = _past_the_budget(f"The trainable weights take {size / 2**20:,.0f} MiB")
            return Updates(skipped, skipped)
        try:
            return self._on_a_batch_that_suits(rehearse_updates, evaluates, is_cut=False)
        except CannotBeSaved:
            raise
        except Exception as error:
            return Updates(unverified(error), unverified(error))

    def _layout(self, known: Guarantee | None, updates: Updates, evaluates: bool) -> Found:
        probe = self.probe
        if probe.setup.batch_size == 1:
            return verified("A batch of one example is never divided."), ()
        with probe.sandbox(training=True):
            named = probe.model.named_modules()
            norms = [name for name, one in named if isinstance(one, BatchNorm) and one.training]
        by_norms = limited(f"BatchNorm normalises each micro-batch, in {listed(norms, 2)}.")
        if norms and (known or not self.may_hold_cut):
            return by_norms, ("batch_norm",)
        if known:
            return known, ()
        # With BatchNorm out of the way, the trial shows whether anything else depends on the cut.
        held = replace(self, probe=probe.with_plan(kept_in_eval=(*probe.plan.kept_in_eval, *norms)))
        trial = partial(rehearse_layout, spread=updates.spread, on_ranks=self.on_ranks)
        try:
            found, causes = held._on_a_batch_that_suits(trial, evaluates)
        except Exception as error:
            found, causes = unverified(error), ()
        if not norms:
            return found, causes
        return found if causes else by_norms, (*causes, "batch_norm")

    def _on_a_batch_that_suits(
        self, trial: Callable[[Stage], T], evaluates: bool, *, is_cut: bool = True
    ) -> T:
        """Run a trial on a small batch or, for code that fails on that, on the run's own size."""
        probe, own = self.probe, self.probe.setup.largest_micro_batch
        if not probe.is_costly:
            small = BATCH_SIZE
        elif is_cut or probe.compares_examples:
            small = min(COSTLY_BATCH_SIZE, own + 1)  # the least that can be cut
        else:
            small = min(probe.affordable_examples, own)
        small = min(small, probe.setup.batch_size)
        stage = partial(set_stage, probe, self.recipe, self.recomputes, evaluates=evaluates)
        try:
            return trial(stage(small))
        except CannotBeSaved:
            raise
        except Exception:
            is_affordable = own * probe.work_on_a_cpu <= MOST_WORK and own <= LARGEST_BATCH
            if own == small or not is_affordable:
                raise
        return trial(stage(own))

    def _limits_outside_the_trainer(self, verdict: Verdict) -> dict[str, Guarantee]:
        """Return the guarantees that the device, the constructor or the data limits."""
        limits: dict[str, Guarantee] = {}
        is_on_cuda = self.probe.device.type == "cuda"
        may_vary = is_on_cuda and not torch.are_deterministic_algorithms_enabled()
        if may_vary and verdict.repeatable.status == "verified":
            limits["repeatable"] = ON_A_GPU
        if self.skipped:
            if "data" in self.users and verdict.repeatable is BUILT_IN:
                return dict.fromkeys(["repeatable", "resumable"], self.skipped)
            return limits
        if differing := self._rebuilt_otherwise():
            reason = f"The model's constructor gives another {differing} each time."
            limits["repeatable"] = limited(f"{reason} {USE_SEEDS}")
        return limits | limits_of_data(self.probe.data)

    def _rebuilt_otherwise(self) -> str | None:
        """Name a tensor that differs in a second model from the same seed."""
        if self.rebuild is None:
            return None
        own = {k: v for k, v in self.probe.model.state_dict().items() if torch.is_tensor(v)}
        if self.has_budget and _bytes_in(own.values()) > MOST_TRAINED_BYTES:
            return None
        with self.probe.sandbox(training=False), torch.enable_grad():
            other = self.rebuild().state_dict()
        if any(map(nn.parameter.is_lazy, other.values())):  # the own model's have been drawn since
            return None
        shared = (name for name in own if name in other and is_dense(own[name]))
        return next((n for n in shared if not are_equal(own[n].cpu(), other[n].cpu())), None)


def _combined(updates: Updates, layout: Found, metrics: Metrics) -> Verdict:
    """Put the trials' outcomes together, where one of them bears on another's guarantee."""
    (any_layout, causes), exact, finding = layout, metrics.exact, None
    if exact.status == "limited":
        causes += ("evaluation",)
    if metrics.follows_layout and any_layout.status != "limited":
        any_layout = limited(exact.reason)
    if updates.trace:
        exact, finding = updates.trace, "evaluation_leak"
    elif metrics.has_batch_metrics:
        finding = "batch_metric"
    elif updates.unknown and exact.status == "verified":
        exact = updates.unknown
    return Verdict(
        updates.repeatable,
        updates.resumable,
        any_layout,
        exact,
        causes=causes,
        undoes_each_batch=metrics.undoes_each_batch,
        finding=finding,
        changing=updates.changing,
        needless=updates.needless,
    )


def _bytes_in(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _past_the_budget(size: str) -> Guarantee:
    return unverified(f"{size}, past the rehearsal's budget. `truestep doctor` has none.")
