"""A run's cut: how ranks and micro-batches divide a batch, where the result depends on that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truestep.adapters.plan import Plan
from truestep.config.schema import Config, parse_config
from truestep.data.spec import DataSpec
from truestep.distributed.ranks import Ranks
from truestep.run.loaders import evaluation_batch_size, largest_micro_batch, share_of_a_rank
from truestep.utils.console import describe_cut
from truestep.verify.guarantees import Cause


def synchronises_batch_norm(config: Config, ranks: Ranks) -> bool:
    # SyncBatchNorm has no CPU kernel, and a virtual rank normalises its own part.
    is_possible = ranks.device.type != "cpu" and not config.trainer.virtual_ranks
    is_distributed = config.distributed.mode(ranks.world_size) != "single"
    return is_possible and is_distributed and config.distributed.sync_batch_norm


@dataclass(frozen=True)
class Cut:
    """How one start of a run divides its batches."""

    config: Config
    ranks: Ranks
    causes: Collection[Cause]  # for which that matters
    shrunk_to: int | None = None  # by trainer.micro_batch_size=auto

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any], causes: Collection[Cause]) -> "Cut":
        machine = checkpoint["machine"]
        # All that counts of the device is whether it was a CPU, and its kind may be unknown here.
        device = torch.device("cpu" if machine["device"] == "cpu" else "meta")
        ranks = Ranks(device, world_size=machine["ranks"])
        shrunk_to = checkpoint["loader_state_dict"]["shrunk_to"]
        batch_size = DataSpec.from_checkpoint(dict(checkpoint)).batch_size
        config = parse_config(checkpoint["config"]).with_batch_size(batch_size)
        return cls(config, ranks, causes, shrunk_to)

    @property
    def micro_batch_size(self) -> int | None:
        """Return the limit on a micro-batch, or None if it doesn't divide a rank's share."""
        sizes = self.config, self.config.trainer.batch_size, self.ranks
        limit = self.shrunk_to or largest_micro_batch(*sizes)
        return limit if limit < share_of_a_rank(*sizes) else None

    @property
    def holder(self) -> str | None:
        """Name what gives the same result on any number of ranks, if anything does."""
        if self.config.trainer.virtual_ranks:  # but each real rank has attributes of its own
            return None if "attributes" in self.causes else "trainer.virtual_ranks"
        is_only_cause = set(self.causes) == {"batch_norm"}
        synchronises = synchronises_batch_norm(self.config, self.ranks)
        return "SyncBatchNorm" if is_only_cause and synchronises else None

    def describe(self, plan: Plan) -> str | None:
        """Say all of it that matters to the result. Return None if nothing does."""
        if not self.causes:
            return None
        cut = describe_cut(1 if self.holder else self.ranks.world_size, self.micro_batch_size)
        if "evaluation" in self.causes:
            size = evaluation_batch_size(self.config, plan, self.ranks)
            cut += f", evaluated in batches of {size}"
        return cut
