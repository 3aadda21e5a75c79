"""Keys that a user's own objects overrule. Asking for one is refused, and never ignored."""

from typing import Any

from truestep.config.schema import Config
from truestep.errors import UsageError
from truestep.run.components import Objects
from truestep.run.job import Job
from truestep.utils.keys import key_of, show


def refuse_overruled_keys(job: Job, objects: Objects) -> None:
    """Raise if a key was typed, or differs from its default, and would have no effect."""
    config, size = job.config, objects.data.spec.batch_size
    typed = {*map(key_of, job.overrides), *job.typed_keys}

    def refuse(key: str, harmless: Any, reason: str) -> None:
        value, default = _value_and_default(config, key)
        if value != harmless and (key in typed or value != default):
            raise UsageError(f"{key}={show(value)} doesn't apply: {reason}")

    if size is not None:
        reason = "the train split is a DataLoader, which makes the batches. Set that there."
        refuse("trainer.batch_size", size, f"{reason} trainer.micro_batch_size divides them.")
        for key in ("data.shuffle", "data.drop_last"):
            refuse(key, ..., reason)
        if config.data.sampling().sampler:
            raise UsageError(f"data.sampler doesn't apply: {reason}")
    if not objects.plan.is_clipped:
        reason = "clipped gradients would mislead an optimizer that compares them, as LBFGS does."
        refuse("trainer.clip_norm", None, f"{reason} Leave the key out.")


def _value_and_default(config: Config, key: str) -> tuple[Any, Any]:
    group, name = key.split(".")
    section = getattr(config, group)
    return getattr(section, name), type(section).model_fields[name].default
