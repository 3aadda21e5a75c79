"""The options of each config group, the default first.

Classes are given by name, so that a run imports only those that it uses, and --help none.
"""

from pkgutil import resolve_name
from typing import Any

GROUPS = {
    "data": {
        "spiral": "data.spiral:SpiralConfig",
        "csv": "data.tables.load:TableConfig",
        "npz": "data.array_files:NpzConfig",
        "idx": "data.array_files:IdxConfig",
        "images": "data.image_folders:ImagesConfig",
        "text": "data.corpus:TextConfig",
        "custom": "data.user_dataset:CustomDataConfig",
    },
    "model": {
        "mlp": "models.mlp:MLPConfig",
        "cnn": "models.cnn:CNNConfig",
        "gpt": "models.gpt:GPTConfig",
        "binary_mlp": "models.mlp:BinaryMLPConfig",
        "custom": "models.model_config:CustomModelConfig",
    },
    "task": {
        "auto": "tasks.auto:AutoTaskConfig",
        "classification": "tasks.classification:ClassificationConfig",
        "multilabel": "tasks.classification:MultilabelConfig",
        "regression": "tasks.regression:RegressionConfig",
        "language_model": "tasks.language_model:LanguageModelConfig",
        "model_loss": "tasks.reduced_loss:ModelLossConfig",
        "custom": "tasks.user_loss:CustomTaskConfig",
    },
    "optimizer": {
        "adamw": "optim.optimizers:AdamWConfig",
        "adam": "optim.optimizers:AdamConfig",
        "sgd": "optim.optimizers:SGDConfig",
        "muon": "optim.optimizers:MuonConfig",
        "adamw8bit": "optim.optimizers:AdamW8bitConfig",
        "custom": "optim.user_optimizer:CustomOptimizerConfig",
    },
    "scheduler": {
        "cosine": "optim.schedulers:CosineConfig",
        "onecycle": "optim.schedulers:OneCycleConfig",
        "plateau": "optim.schedulers:PlateauConfig",
        "cyclic": "optim.schedulers:CyclicConfig",
        "wsd": "optim.schedulers:WarmupStableDecayConfig",
        "constant": "optim.schedulers:ConstantConfig",
        "custom": "optim.user_scheduler:CustomSchedulerConfig",
    },
    "precision": dict.fromkeys(["fp32", "amp", "bf16", "fp16"], "engine.precision:PrecisionConfig"),
    "distributed": dict.fromkeys(
        ["auto", "single", "ddp", "zero", "fsdp"], "distributed.ranks:DistributedConfig"
    ),
    "logger": {
        "local": "observers.loggers:LoggerConfig",
        "wandb": "observers.loggers:WandbConfig",
        "tensorboard": "observers.loggers:TensorBoardConfig",
    },
    "debug": {
        "none": "observers.debug:DebugConfig",
        "layers": "observers.debug:LayersConfig",
        "profile": "observers.profiler:ProfileConfig",
        "overfit": "observers.debug:OverfitConfig",
    },
}


def option_class(group: str, name: str) -> Any:
    return resolve_name(f"truestep.{GROUPS[group][name]}")
