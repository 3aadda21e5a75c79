"""A trial of a branching sweep. It is set up as if it ran alone, and then loads shared updates."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.adapters.plan import Plan
from truestep.analysis.differences import is_free
from truestep.distributed.ranks import broadcast_outline
from truestep.engine.loop import Trainer
from truestep.run.family_tree import Parting, family_tree
from truestep.run.guarantees import Guarantees
from truestep.run.job import Job
from truestep.run.parent import Parent
from truestep.run.start import describe_machine
from truestep.storage.checkpoint_files import DamagedCheckpoint, read_run_checkpoint
from truestep.storage.code.code_copy import copies_in, read_copy
from truestep.storage.code.discovery import changed_in_truestep
from truestep.storage.lineage import changes_in
from truestep.storage.run_folder import RunFolder

OTHER_SCHEDULE = "the schedules differ from the first update on"
AUTO_WARMUP = "scheduler.warmup_steps=auto follows the length. Give it a number"
OTHER_EVALUATION = "a run without epochs is evaluated by its length. Set trainer.eval_every"
READS_PROGRESS = "the task reads batch.progress, which follows the length. Use batch.step"


class Branch:
    """A trial's place in its family. Every rank must make one, before the start is restored."""

    def __init__(self, job: Job, trainer: Trainer, guarantees: Guarantees) -> None:
        self._job, self._trainer, self._guarantees = job, trainer, guarantees
        self._sweep = job.sweep or Path()
        self._name = job.name_in_sweep
        family = {str(path.relative_to(self._sweep)): own for path, own in job.family.items()}
        self._tree = family_tree(family, guarantees.objects, trainer.model)
        self._unshared: str | None = RunFolder(job.folder).branch_details().get("unshared")

    @property
    def points(self) -> set[int]:
        """The steps from which other trials go on."""
        return {one.step for one in self._tree.values() if one.trunk == self._name and one.step}

    def details(self) -> dict[str, Any]:
        """Return the trunk that each trial should wait for, and why this one shares less."""
        trunks = {name: one.trunk if one.step else None for name, one in self._tree.items()}
        return {"trunks": trunks, "unshared": self._unshared}

    def leave_trunk(self) -> None:
        """Give a start that has no checkpoint the latest one that it would have written itself."""
        start, ranks = self._guarantees.start, self._trainer.model.ranks
        if start.checkpoint is None:
            found = self._shared_checkpoint() if ranks.is_main else None
            start.parent, start.checkpoint = broadcast_outline(found, ranks) or (None, None)
            start.changes = []

    def _shared_checkpoint(self) -> tuple[Parent, dict[str, Any]] | None:
        parting, self._unshared = self._tree.get(self._name), None
        if parting is None:
            return None
        if not parting.step or not self._guarantees.resumes_exactly:
            self._unshared = self._why_nothing_is_shared(parting)
            return None
        for file in self._files_until(parting):
            try:
                checkpoint = read_run_checkpoint(file)
            except DamagedCheckpoint:
                continue
            parent = Parent.of(file, checkpoint, is_branch=True)
            if not (difference := self._difference_to(parent, checkpoint)):
                return parent, checkpoint
            self._unshared = self._unshared or difference
        self._unshared = self._unshared or "the trunk has no checkpoint from before they part"
        return None

    def _files_until(self, parting: Parting | None) -> Iterator[Path]:
        """Yield the checkpoints on the way from the root to this parting, the latest first."""
        while parting:
            kept = RunFolder(self._sweep / parting.trunk).kept_checkpoints()
            yield from (kept[step] for step in reversed(kept) if step <= parting.step)
            parting = self._tree.get(parting.trunk)

    def _why_nothing_is_shared(self, parting: Parting) -> str:
        config, trainer = self._job.config, self._trainer
        if parting.step:
            reason = self._guarantees.verdict.resumable.reason.removesuffix(".")
            return f"a resume wouldn't be exact. {reason}"
        is_longer = self._job.family[self._sweep / parting.trunk].trainer != config.trainer
        if is_longer and getattr(config.scheduler, "warmup_steps", None) == "auto":
            return AUTO_WARMUP
        has_no_epochs = not (config.trainer.eval_every or trainer.loader.sampler.batches_per_epoch)
        return OTHER_EVALUATION if is_longer and has_no_epochs else OTHER_SCHEDULE

    def _difference_to(self, parent: Parent, checkpoint: dict[str, Any]) -> str | None:
        """Say why this trial wouldn't have come to the same checkpoint, if it wouldn't."""
        job, objects = self._job, self._guarantees.objects
        has_other_length = checkpoint["total_steps"] != self._trainer.total_steps
        if checkpoint["progress_use_state_dict"]["was_read"] and has_other_length:
            return READS_PROGRESS
        unsaved = checkpoint["attributes_state_dict"]["unsaved"]
        if lacking := set(unsaved) - set(self._guarantees.verdict.needless or ()):
            return f"no checkpoint can hold {min(lacking)}"
        changed = {change["key"] for change in changes_in(parent.record)} - job.incidental.keys()
        if not all(map(is_free, changed)):
            return "the trunk had keys changed on resume"
        machine = describe_machine(job.config, self._trainer)
        if any(start["machine"] != machine for start in parent.record["starts"]):
            return "the trunk ran with other threads, ranks or libraries"
        for copy in map(read_copy, copies_in(parent.folder.path)):
            if changed_in_truestep(copy) or (job.code and copy.differing_files(job.code)):
                return "the trunk ran other code"
        plan = Plan.from_checkpoint(objects.plan.to_checkpoint(objects.data.spec))
        if (
            checkpoint["data"] != objects.data.fingerprint
            or Plan.from_checkpoint(checkpoint) != plan
        ):
            return "the trunk read its data otherwise"
        return "the trunk's best checkpoint is lost" if parent.lacks_best else None
