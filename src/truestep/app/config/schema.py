"""Every config key, with its type and range. The YAML under conf/ says what each one means.

The defaults here repeat the YAML's, and a test keeps them equal: they fill in the keys that a
config saved by an earlier release, or a user's own option file, doesn't have.
"""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from truestep.app.job import DEVICE_NAME


def _spelled(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value  # a column may be named 2024


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (keeps links as typed)


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
InnerShare = Annotated[float, Field(gt=0, lt=1)]
Betas = Annotated[list[Share], Field(min_length=2, max_length=2)]
Name = Annotated[str, BeforeValidator(_spelled)]
Names = Annotated[list[Name], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
Location = Annotated[Name, AfterValidator(_absolute)]
Auto = Literal["auto"]
Activation = Literal["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class Option(Section):
    """One option of a config group."""

    name: str

    def beyond(self, base: type[BaseModel]) -> dict[str, Any]:
        """The settings that this option adds to those that its whole group has."""
        return self.model_dump(exclude=set(base.model_fields))


# `name` says which option a section is, so a constructor argument of that name is kept under this.
NAME_ARGUMENT = "_name_"


class Custom(BaseModel):
    """An option that names the user's own code. Keys that aren't declared go to its constructor."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    code: str | None = Field(None, alias="_target_")


class DataOption(Option):
    val_fraction: Share = 0.15
    test_fraction: Share | None = None
    split_seed: Seed = 0
    shuffle: bool = True
    drop_last: bool = False
    num_workers: Whole = 0


class Spiral(DataOption):
    points: Annotated[int, Field(ge=10)] = 3000
    arms: Annotated[int, Field(ge=2)] = 3
    turns: Positive = 1.25
    noise: Amount = 0.06


class FileData(DataOption):
    path: Location | None = None


class SplitFiles(FileData):
    val_path: Location | None = None
    test_path: Location | None = None


class Augmented(DataOption):
    crop_padding: Whole = 0
    flip: bool = False


class Csv(SplitFiles):
    target: Name | None = None
    drop: Names = []
    keep: Names = []
    categorical: Names = []
    group: Name | None = None
    missing: Names = []
    decimal: Literal["auto", "point", "comma"] = "auto"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None


class Npz(SplitFiles, Augmented):
    classes: Annotated[int, Field(ge=2)] | None = None


class Idx(FileData, Augmented):
    val_fraction: Share = 0.1
    labels: Names | None = None


class Images(SplitFiles, Augmented):
    size: Count | None = None


class Text(SplitFiles):
    val_fraction: Share = 0.1
    context: Count = 64
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] = "uint16"
    vocab_size: Count | None = None


class CustomData(DataOption, Custom):
    collate: str | None = None
    target: Name | None = None
    classes: Annotated[int, Field(ge=2)] | None = None


class ModelOption(Option):
    init: Literal["default", "kaiming", "xavier", "orthogonal"] = "default"
    freeze: Names = []


class BinaryMlp(ModelOption):
    depth: Whole = 2
    width: Count = 128


class Mlp(BinaryMlp):
    activation: Activation = "relu"
    dropout: Share = 0.0
    norm: Literal["batch", "layer"] | None = None


class Cnn(ModelOption):
    channels: Annotated[list[Count], Field(min_length=1)] = [32, 64]
    convs_per_stage: Count = 1
    width: Whole = 128
    activation: Activation = "relu"
    dropout: Share = 0.0
    norm: Literal["batch", "layer"] | None = "batch"


class Gpt(ModelOption):
    depth: Count = 4
    heads: Count = 4
    width: Count = 128
    dropout: Share = 0.0
    tie_weights: bool = True


class CustomModel(ModelOption, Custom):
    pass


class TokenTask(Option):
    label_smoothing: Share = 0.0
    ignore_index: int = -100


class ClassificationTask(TokenTask):
    class_weights: list[Amount] | Literal["balanced"] | None = None


class RegressionTask(Option):
    loss: Literal["mse", "l1"] = "mse"


class AutoTask(ClassificationTask, RegressionTask):
    pass


class CustomTask(Option, Custom):
    pass


class ParameterGroup(Section):
    pattern: Name
    lr_scale: Positive = 1.0
    weight_decay: Amount | None = None


class OptimizerOption(Option):
    lr: Amount = 3e-3
    weight_decay: Amount = 0.0
    decay_bias_and_norm: bool = False
    groups: list[ParameterGroup] = []


class Adam(OptimizerOption):
    betas: Betas = [0.9, 0.999]
    eps: Positive = 1e-8


class AdamW(Adam):
    weight_decay: Amount = 0.01


class Sgd(OptimizerOption):
    lr: Amount = 0.1
    momentum: Share = 0.9
    nesterov: bool = False


class Muon(OptimizerOption):
    lr: Amount = 0.02
    weight_decay: Amount = 0.1
    momentum: Share = 0.95
    adamw_lr_scale: Positive = 0.25
    betas: Betas = [0.9, 0.999]


class CustomOptimizer(OptimizerOption, Custom):
    lr: Amount = 1e-3


class Constant(Option):
    warmup_steps: Whole | Auto = 0


class Floored(Constant):
    min_lr: Amount = 0.0


class Cosine(Floored):
    warmup_steps: Whole | Auto = "auto"
    interval: Literal["step", "epoch"] = "step"


class Wsd(Floored):
    warmup_steps: Whole | Auto = "auto"
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2


class Plateau(Floored):
    factor: InnerShare = 0.1
    patience: Whole = 10
    threshold: Amount = 1e-4
    cooldown: Whole = 0


class Cycling(Option):
    div_factor: Annotated[float, Field(ge=1)] = 25.0
    cycle_momentum: bool = False


class OneCycle(Cycling):
    pct_start: InnerShare = 0.3
    final_div_factor: Positive = 1e4
    anneal_strategy: Literal["cos", "linear"] = "cos"


class Cyclic(Cycling):
    div_factor: Annotated[float, Field(ge=1)] = 10.0
    cycles: Count = 4
    mode: Literal["triangular", "triangular2"] = "triangular"


class Distributed(Option):
    timeout_minutes: Positive = 30.0


class Wandb(Option):
    project: Name = "truestep"
    entity: Name | None = None
    group: Name | None = None
    tags: Names = []
    mode: Literal["auto", "online", "offline"] = "auto"


class Layers(Option):
    samples: Count = 50


class Profile(Option):
    updates: Count = 10


class TrainerSection(Section):
    epochs: Count = 30
    max_steps: Count | None = None
    max_minutes: Positive | None = None
    batch_size: Count = 64
    micro_batch_size: Count | Auto | None = None
    eval_batch_size: Count | Auto = "auto"
    clip_norm: Positive | None = 1.0
    log_every: Count = 10
    eval_every: Count | None = None
    monitor: str = "val/loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    patience: Count | None = None
    ema_decay: Share | None = None
    diverge_factor: Annotated[float, Field(gt=1)] | None = 10.0
    diverge_patience: Count = 20
    checks: bool = True
    deterministic: bool = False
    compile: bool = False
    activation_checkpointing: bool = False
    threads: Count | Auto = "auto"


class CheckpointSection(Section):
    every_steps: Count | None = None
    every_minutes: Positive | None = 5.0


class Config(Section):
    seed: Seed = 0
    device: Annotated[str, Field(pattern=DEVICE_NAME)] = "auto"
    resume: Location | None = None
    init_from: Location | None = None
    init_partial: bool = False
    report: bool = True
    trainer: TrainerSection
    checkpoint: CheckpointSection
    data: SerializeAsAny[DataOption]
    model: SerializeAsAny[ModelOption]
    task: SerializeAsAny[Option]
    optimizer: SerializeAsAny[OptimizerOption]
    scheduler: SerializeAsAny[Option]
    precision: Option
    distributed: Distributed
    logger: SerializeAsAny[Option]
    debug: SerializeAsAny[Option]

    def plain(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)


# The options of each group, the default first.
GROUPS: dict[str, dict[str, type[Option]]] = {
    "data": {
        "spiral": Spiral,
        "csv": Csv,
        "npz": Npz,
        "idx": Idx,
        "images": Images,
        "text": Text,
        "custom": CustomData,
    },
    "model": {"mlp": Mlp, "cnn": Cnn, "gpt": Gpt, "binary_mlp": BinaryMlp, "custom": CustomModel},
    "task": {
        "auto": AutoTask,
        "classification": ClassificationTask,
        "regression": RegressionTask,
        "language_model": TokenTask,
        "custom": CustomTask,
    },
    "optimizer": {
        "adamw": AdamW,
        "adam": Adam,
        "sgd": Sgd,
        "muon": Muon,
        "adamw8bit": AdamW,
        "custom": CustomOptimizer,
    },
    "scheduler": {
        "cosine": Cosine,
        "onecycle": OneCycle,
        "plateau": Plateau,
        "cyclic": Cyclic,
        "wsd": Wsd,
        "constant": Constant,
    },
    "precision": dict.fromkeys(("fp32", "amp", "bf16", "fp16"), Option),
    "distributed": dict.fromkeys(("auto", "single", "ddp", "zero", "fsdp"), Distributed),
    "logger": {"local": Option, "wandb": Wandb, "tensorboard": Option},
    "debug": {"none": Option, "layers": Layers, "profile": Profile, "overfit": Option},
}
SECTIONS: dict[str, type[Section]] = {"trainer": TrainerSection, "checkpoint": CheckpointSection}
