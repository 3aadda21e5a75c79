"""What to say when memory runs out."""

from truestep.app.config.schema import Config
from truestep.app.job import world_size
from truestep.errors import UsageError


def out_of_memory(config: Config, error: BaseException) -> UsageError:
    """The remedies that this config has left, those first that don't change the experiment."""
    trainer, ranks, mode = config.trainer, world_size(), config.distributed.name
    micro = trainer.micro_batch_size or -(-trainer.batch_size // ranks)
    smaller = "auto" if ranks == 1 or micro == "auto" else max(1, micro // 2)
    remedies = {
        f"trainer.micro_batch_size={smaller}: smaller passes": micro not in ("auto", 1),
        "trainer.activation_checkpointing=true: recompute": not trainer.activation_checkpointing,
        "distributed=fsdp: share the weights out among the ranks": ranks > 1 and mode != "fsdp",
        "precision=amp: activations in 16 bits": config.precision.name == "fp32",
        "optimizer=adamw8bit: a quarter of the state": config.optimizer.name in ("adam", "adamw"),
        "trainer.ema_decay=null: no second copy of the weights": trainer.ema_decay is not None,
        "a smaller model, or smaller inputs": True,
    }
    left = "".join(f"\n  {remedy}" for remedy, is_left in remedies.items() if is_left)
    detail = str(error).partition("\n")[0][:300] or type(error).__name__
    return UsageError(f"Out of memory ({detail})\nWhat this config has left to try:{left}")
