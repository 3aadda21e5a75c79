"""The keys of `hydra.sweeper` under truestep's own sweepers."""

from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf
from pydantic import Field

from truestep.config.schema import validated
from truestep.errors import UsageError
from truestep.utils.keys import show
from truestep.utils.options import Count, Section, Seed

Share = Annotated[float, Field(gt=0, lt=1)]


class HalvingSettings(Section):
    pauses: list[Share]
    keep: Annotated[float, Field(gt=0, le=1)]
    finalists: Count


class SearchSettings(HalvingSettings):
    trials: Count
    batch: Count
    seed: Seed


def sweeper_settings(kind: type[HalvingSettings], node: DictConfig) -> Any:
    plain: Any = OmegaConf.to_container(node, resolve=False)
    values = {key: value for key, value in plain.items() if key not in ("_target_", "params")}
    if unknown := [key for key in values if key not in kind.model_fields]:
        raise UsageError(f"This sweeper has no key hydra.sweeper.{unknown[0]}.")
    settings = validated(kind, values, "hydra.sweeper.", {})
    if settings.pauses != sorted(set(settings.pauses)):
        raise UsageError(f"hydra.sweeper.pauses={show(settings.pauses)} must rise.")
    return settings
