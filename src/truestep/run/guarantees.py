"""Rehearsing a run, and the rules under which it trains where a guarantee is limited."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truestep.adapters.optimizer_usage import couples_weights
from truestep.doctor.loss_checks import refuse_mean_loss
from truestep.doctor.precision_checks import refuse_steps_that_round_away
from truestep.engine.loop import Trainer
from truestep.errors import ALLOWABLE, UsageError, listed, refuse_unless_allowed
from truestep.run import components
from truestep.run.components import Objects
from truestep.run.cut import Cut, synchronises_batch_norm
from truestep.run.start import Start
from truestep.utils.console import log
from truestep.verify.guarantees import Cause, Verdict, limited, unverified, verified
from truestep.verify.rehearsal import Rehearsal
from truestep.verify.stage import Recipe

NOT_CHECKED = unverified("trainer.checks=false skips the rehearsal.")

verdict_cache: dict[str, Verdict] = {}  # by config; a sweep clears it at its end


def rehearse(objects: Objects, *, cached: bool = False, has_budget: bool = True) -> Verdict:
    """Rehearse, once for trials that share their objects. All ranks call this, and get rank 0's."""
    config, ranks = objects.config, objects.ranks
    key = components.identity(config, seed=True, data={"split_seed", "fold"})
    known = verdict_cache if cached else {}
    if key not in known:
        own: Any = None
        if components.holds_whole_model(config, ranks):
            with components.trying(objects):
                own = _rehearsal(objects, has_budget).verdict()
        known[key] = _with_what_holds_the_cut(ranks.from_main(own), objects)
    return known[key]


def _rehearsal(objects: Objects, has_budget: bool) -> Rehearsal:
    config, ranks, users = objects.config, objects.ranks, objects.config.custom_options()
    can_rebuild = "model" in users and not (users["model"].is_given or config.init_from)
    rebuild = partial(components.new_model, config, objects.data.spec, ranks, objects.scaling)
    return Rehearsal(
        objects.probe().with_moments(),
        Recipe(
            config.optimizer, config.scheduler, components.schedule_inputs(config, objects.data)
        ),
        users,
        recomputes=config.trainer.activation_checkpointing,
        rebuild=rebuild if can_rebuild else None,
        on_ranks=ranks.world_size > 1 and not config.trainer.virtual_ranks,
        may_hold_cut=bool(config.trainer.virtual_ranks) or synchronises_batch_norm(config, ranks),
        skipped=NOT_CHECKED if has_budget and not config.trainer.checks else None,
        has_budget=has_budget,
    )


def _with_what_holds_the_cut(verdict: Verdict, objects: Objects) -> Verdict:
    """Lift the limit on the layout where virtual ranks or SyncBatchNorm make all ranks alike."""
    cut = Cut(objects.config, objects.ranks, verdict.causes)
    if verdict.any_layout.status != "limited" or cut.micro_batch_size or not cut.holder:
        return verdict
    reason = f"{verdict.any_layout.reason} {cut.holder} makes that the same on any ranks."
    return replace(verdict, any_layout=verified(reason))


@dataclass
class Guarantees:
    """A run's verdict, with the limits that its earlier starts found. It enforces them."""

    objects: Objects
    verdict: Verdict
    start: Start

    def __post_init__(self) -> None:
        self._trainer: Trainer | None = None
        self._causes: list[Cause] = sorted(self.verdict.causes)
        self._cuts: str | None = None  # all that it has had, if it has had several
        self._allowed = set(self.objects.config.allow)
        self._is_older = False  # it began without a rehearsal, and resumes as it did then
        if self.start.checkpoint is not None:
            earlier = self.start.parent or self.start
            self._inherit(earlier.record.get("limits"), earlier.summary)

    def _inherit(self, limits: dict[str, Any] | None, summary: dict[str, Any]) -> None:
        """Keep what earlier starts found, whatever the code does now and whether it is checked."""
        self._allowed.update(summary.get("allowed", ()))
        if limits is None:
            self._is_older, self._causes = True, []
            return
        self._causes, self._cuts = sorted({*limits["causes"], *self._causes}), limits["cuts"]
        found = {name: limited(reason) for name, reason in limits["reasons"].items()}
        now = self.verdict.guarantees()
        kept = (n for n in found if n == "resumable" or now[n].status == "unverified")
        self.verdict = self.verdict.with_guarantees({name: found[name] for name in kept})

    @property
    def allowed(self) -> Collection[str]:
        """Return the findings that don't stop it. Nothing new stops a run of an older release."""
        return ALLOWABLE if self._is_older else self._allowed

    @property
    def resumes_exactly(self) -> bool:
        return self.verdict.resumable.status != "limited"

    def refuse_before_training(self) -> None:
        """Raise if the run would train or log wrongly. A resumed one has been through this."""
        objects, verdict, config = self.objects, self.verdict, self.objects.config
        if names := objects.plan.unshardable_state:
            problem = (
                f"The optimizer keeps state in {listed(names, 4)}, which no checkpoint gathers "
                f"from the shards of distributed={config.distributed.name}. "
                "Use distributed=ddp, or keep it in self.state."
            )
            self._limit_resuming(problem, problem)
        if self.start.checkpoint is not None or not config.trainer.checks:
            return
        is_shared_out = config.distributed.mode(objects.ranks.world_size) == "zero"
        is_users = "optimizer" in config.custom_options()
        if is_shared_out and is_users and couples_weights(objects.probe(), config.optimizer):
            raise UsageError(
                "The optimizer's update of one weight depends on other weights' gradients, but "
                "under distributed=zero it sees only a share of them. Use distributed=ddp, or move "
                "that part to the task's before_step."
            )
        length = components.schedule_inputs(config, objects.data)
        config.scheduler.check_is_stateless(length.total_steps)
        if components.holds_whole_model(config, objects.ranks):
            with components.trying(objects):
                probe = objects.probe().with_moments()
                adds_up = verdict.any_layout.status == "verified" and not verdict.causes
                if probe.plan.compares_examples or not adds_up:
                    refuse_mean_loss(probe)
                refuse_steps_that_round_away(probe, config.optimizer, config.allow)
        if verdict.finding:
            refuse_unless_allowed(verdict.finding, config.allow, verdict.exact_metrics.reason)

    def _limit_resuming(self, reason: str, refusal: str) -> None:
        if not self._is_older:
            refuse_unless_allowed("inexact_resume", self.objects.config.allow, refusal)
        self.verdict = replace(self.verdict, resumable=limited(reason))

    def apply_to(self, trainer: Trainer) -> None:
        """Fix the trainer's cut where it matters, and raise if its resume isn't exact."""
        self._trainer, checkpoint = trainer, self.start.checkpoint
        trainer.loader.keeps_its_cut = bool(self._causes)
        if trainer.validation and "evaluation" in self._causes:
            trainer.validation.may_shrink = False
        if checkpoint is None:
            return
        saved = checkpoint["attributes_state_dict"]
        if saved.get("is_partial"):
            self._warn_of_what_starts_fresh(checkpoint)
        if not self._is_older:
            self._keep_the_cut(checkpoint)
            if reason := self._why_inexact(trainer, saved):
                self._limit_resuming(reason, f"This run can't resume exactly. {reason}")

    def _keep_the_cut(self, checkpoint: dict[str, Any]) -> None:
        before = Cut.of_checkpoint(checkpoint, self._causes).describe(self.objects.plan)
        if before == (now := self._describe_cut()):
            return
        verdict = self.verdict
        cause = verdict.exact_metrics if self._causes == ["evaluation"] else verdict.any_layout
        problem = (
            f"This run's result depends on how its batches are cut. {cause.reason} "
            f"It has trained with {before}, and would go on with {now}. Resume it as it was."
        )
        refuse_unless_allowed("other_cut", self.objects.config.allow, problem)
        self._cuts = f"{self._cuts or before}, then from step {checkpoint['step']} {now}"

    def _why_inexact(self, trainer: Trainer, saved: dict[str, Any]) -> str | None:
        """Say what the loaded state lacks. Every rank must call this."""
        reason = None
        if not self.resumes_exactly:
            reason = self.verdict.resumable.reason
        elif attributes := trainer.attributes:
            needless = saved["unsaved"] if self.verdict.needless is None else self.verdict.needless
            lacking = [name for name in saved["unsaved"] if name not in needless]
            if lacking := lacking + attributes.unrestored:
                reason = f"Training has changed {listed(lacking, 4)}, which can't be restored."
            elif other := attributes.own.other_constants(saved):
                reason = f"{listed(other, 4)} was built with other values than when the run began."
        return trainer.model.ranks.from_main(reason)

    def _warn_of_what_starts_fresh(self, checkpoint: dict[str, Any]) -> None:
        saved = {".".join(place) for place in checkpoint["attributes_state_dict"]["values"]}
        fresh = [name for name in self.verdict.changing if name not in saved]
        if "task_state_dict" in checkpoint:  # which may hold them under any name
            fresh = [name for name in fresh if not name.startswith("task.")]
        if fresh := [name for name in fresh if not name.endswith(".requires_grad")]:
            log.warning(f"The checkpoint lacks {listed(fresh, 4)}, so that starts fresh.")

    def _describe_cut(self) -> str | None:
        objects, loader = self.objects, self._trainer and self._trainer.loader
        shrunk_to = loader.state_dict()["shrunk_to"] if loader else None
        return Cut(objects.config, objects.ranks, self._causes, shrunk_to).describe(objects.plan)

    def warn(self) -> None:
        """Say what the user should know now, and not only at the next start."""
        repeatable, resumable = self.verdict.repeatable, self.verdict.resumable
        limits = [resumable] if repeatable.is_rounding else [repeatable, resumable]
        reasons = [one.reason for one in limits if one.status == "limited"]
        if not (self.resumes_exactly or self._is_older or "inexact_resume" in self._allowed):
            reasons.append("A resume of this run is refused without allow=[inexact_resume].")
        if reasons:
            log.warning(" ".join(dict.fromkeys(reasons)))

    def for_record(self) -> dict[str, Any] | None:
        """Return the entry `limits` of run.json, which later starts keep to."""
        found = self.verdict.guarantees().items()
        reasons = {name: one.reason for name, one in found if one.status == "limited"}
        limits = {"causes": self._causes, "cuts": self._cuts, "reasons": reasons}
        return None if self._is_older else limits

    def for_summary(self) -> dict[str, Any]:
        return {
            "guarantees": self.verdict.for_summary(),
            "cut": self._cuts or self._describe_cut(),
            "allowed": sorted(self._allowed),
        }
