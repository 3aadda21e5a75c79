"""Recording a spike with its examples, and which of them had the highest loss."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from truestep.engine.loop import Trainer
from truestep.engine.loss_terms import summed
from truestep.engine.spikes import Spike
from truestep.observers.debug import WriteDetails
from truestep.task import Batch
from truestep.utils.console import log, number

MOST_NAMED, MOST_SUSPECTS = 512, 3


@dataclass
class SpikeNotes:
    """Called on every rank, while the loader holds the spike's batch."""

    trainer: Trainer
    locate: Callable[[str, int], str]
    write_details: WriteDetails
    finds_suspects: bool  # which costs a forward pass for each example

    def __call__(self, spike: Spike) -> None:
        loader, ranks = self.trainer.loader, self.trainer.model.ranks
        local = loader.take()
        pairs = zip(local.slices, local.micro_batches, strict=True)
        own = [(one.rows.start, batch) for one, batch in pairs if not batch.is_dummy]
        by_start = [(start, batch.ids.tolist()) for start, batch in own]
        losses = self._losses([batch for _, batch in own]) if self._may_look(spike) else []
        gathered = ranks.gather((by_start, losses))
        ids = [one for _, ids in sorted(p for parts, _ in gathered for p in parts) for one in ids]
        worst = sorted((pair for _, losses in gathered for pair in losses), reverse=True)
        suspects = [[self._place(one), loss] for loss, one in worst[:MOST_SUSPECTS]]
        examples = {"ids": ids, "examples": [self._place(one) for one in ids[:MOST_NAMED]]}
        self.write_details(f"spikes/{spike.step}", spike._asdict() | examples | {"worst": suspects})
        if spike.is_skipped:
            where = f" The loss is highest for {suspects[0][0]}." if suspects else ""
            log.info(
                f"Skipped step {spike.step:,}: its loss is {spike.loss:.4g} (usually "
                f"{number(spike.usual_loss)}), and its gradient's norm {spike.norm:.4g} (usually "
                f"{number(spike.usual_norm)}).{where}"
            )

    def _place(self, example: int) -> str:
        sampler = self.trainer.loader.sampler
        # A sampler adds the size to the id of an example that comes again.
        return self.locate("train", example if sampler.is_sequential else example % sampler.size)

    def _may_look(self, spike: Spike) -> bool:
        """Look where the weights are sound, and one example can run by itself."""
        trainer = self.trainer
        is_aftermath = spike.step - 1 in trainer.spikes.steps[-2:] and not spike.is_skipped
        needs_others = trainer.model.is_sharded or trainer.loader.keeps_whole
        return self.finds_suspects and not (is_aftermath or needs_others)

    def _losses(self, batches: list[Batch]) -> list[tuple[float, int]]:
        """Return each example's loss with its id, or nothing if the task can't tell them."""
        model, task = self.trainer.model, self.trainer.task
        with model.evaluating(), suppress(Exception):
            found = []
            for batch in filter(Batch.has_rows, batches):
                for row in range(len(batch)):
                    one = batch.rows([row])
                    loss = float(summed(task.loss(task.forward(model.module, one), one))[0])
                    loss /= float(task.weight(one)) or 1
                    found.append((math.inf if math.isnan(loss) else loss, int(one.ids[0])))
            return found
        return []
