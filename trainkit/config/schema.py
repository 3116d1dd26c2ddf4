"""The config keys outside `data`, with their types and defaults. docs/config.md describes them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trainkit.config.data_schema import DataConfig
from trainkit.config.kinds import BelowOne, Bytes, Count, Duration, Key, Natural, NotNegative, Positive, Spec, Target
from trainkit.errors import TrainkitError


@dataclass(frozen=True)
class TaskConfig:
    inputs: list[Key] | dict[str, Key] | None = None
    target: Key | None = None
    output: Key | None = None
    loss: Target | None = None
    weight: Target = "auto"
    metrics: dict[str, Target] = field(default_factory=dict)
    step: Target | None = None
    sample_weight: Key | None = None
    metric_inputs: dict[str, dict[str, Key] | list[Key]] = field(default_factory=dict)


@dataclass(frozen=True)
class OptimizerConfig:
    modules: list[str] = field(default_factory=list)
    optimizer: Target | None = None
    scheduler: Target | None = "same"  # as the key `scheduler`
    step: Target | None = None


@dataclass(frozen=True)
class TablesConfig:
    modules: list[str] = field(default_factory=list)
    optimizer: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    lr: NotNegative = 0.02
    init_scale: NotNegative | None = None
    cache: Literal["auto", 0] | Bytes = "auto"
    dtype: Literal["bf16"] | None = None


@dataclass(frozen=True)
class ParallelConfig:
    mode: Literal["none", "dp", "ddp"] = "none"
    processes: Count = 1
    modules: Literal["auto"] | list[str] = "auto"
    devices: Literal["auto"] | list[Natural | str] = "auto"
    allow_coupled: bool = False
    timeout: Positive = 600.0
    pipeline: bool = False
    shard: Literal["auto"] | list[str] = field(default_factory=list)
    shard_size: Count | None = None


@dataclass(frozen=True)
class RatesConfig:
    """What work costs on a simulated card. The defaults are round numbers of the order of a large card's."""

    flops: Positive = 1e14  # a second
    memory: Positive = 1e12  # bytes a second, within a card
    link: Positive = 2e10  # bytes a second, between two devices
    launch: NotNegative = 5e-6  # seconds of the host for each operator


@dataclass(frozen=True)
class SimulateConfig:
    devices: Natural = 0
    memory: Bytes | None = None
    strict: bool = False
    rates: RatesConfig | None = None


@dataclass(frozen=True)
class EmaConfig:
    decay: BelowOne = 0.999
    device: str = "cpu"


@dataclass(frozen=True)
class TrainerConfig:
    epochs: Count | None = None
    max_steps: Natural | None = None
    micro_batches: Count = 1
    clip_norm: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    freeze: list[str] = field(default_factory=list)
    eval: list[str] = field(default_factory=list)
    log_every: Count = 50
    val_every: Count | None = None
    val_batches: Count | None = None
    monitor: str = "val/loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    patience: Count | None = None
    compile: list[str] = field(default_factory=list)
    recompute: list[str] = field(default_factory=list)
    profile: bool = False
    ema: EmaConfig | None = None

    @property
    def last_epoch(self) -> int | None:
        return self.epochs or (1 if self.max_steps is None else None)

    def total_steps(self, steps_in_epoch: int | None) -> int | None:
        by_epochs = self.last_epoch and steps_in_epoch and self.last_epoch * steps_in_epoch
        return min((each for each in (self.max_steps, by_epochs) if each is not None), default=None)


@dataclass(frozen=True)
class CheckpointConfig:
    every: Count | Duration | None = None
    keep: Count = 2
    load: str | None = None
    weights: str | None = None
    extend: str | None = None
    mirror: str | None = None


@dataclass(frozen=True)
class PredictConfig:
    keep: list[Key] = field(default_factory=list)
    method: str | None = None


@dataclass(frozen=True)
class ExportConfig:
    format: Literal["safetensors", "pretrained", "adapter"] = "safetensors"
    since: str | None = None


@dataclass(frozen=True)
class Config:
    command: Literal["train", "evaluate", "predict", "export", "convert", "plan", "check"] = "train"
    from_run: str | None = None
    vars: dict[str, Any] = field(default_factory=dict)
    seed: Natural = 0
    model: Target | None = None
    transforms: list[Target] = field(default_factory=list)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = TaskConfig()
    optimizer: Target = field(default_factory=lambda: {"_target_": "torch.optim.AdamW", "lr": 1e-3})
    optimizers: dict[str, OptimizerConfig] = field(default_factory=dict)
    param_groups: dict[str, Spec] = field(default_factory=dict)
    scheduler: Target | None = None
    tables: TablesConfig = TablesConfig()
    placement: dict[str, str] = field(default_factory=lambda: {"default": "auto"})
    offload: dict[str, Literal["weights", "optimizer"]] = field(default_factory=dict)
    parallel: ParallelConfig = ParallelConfig()
    simulate: SimulateConfig = SimulateConfig()
    trainer: TrainerConfig = TrainerConfig()
    callbacks: dict[str, Target] = field(default_factory=dict)
    checkpoint: CheckpointConfig = CheckpointConfig()
    predict: PredictConfig = PredictConfig()
    export: ExportConfig = ExportConfig()
    output: str | None = None

    def __post_init__(self) -> None:
        if self.parallel.processes > 1 and self.parallel.mode != "ddp":
            raise TrainkitError(
                f"parallel.processes={self.parallel.processes} has no use under "
                f"parallel.mode={self.parallel.mode}. Add parallel.mode=ddp, or set parallel.processes=1."
            )
        if self.parallel.shard and self.parallel.mode != "ddp":
            raise TrainkitError(
                "parallel.shard divides weights among the processes of parallel.mode=ddp. Add that, or remove "
                "parallel.shard."
            )
        if self.parallel.shard_size and not self.parallel.shard:
            raise TrainkitError(
                "parallel.shard_size has no use without parallel.shard. Add parallel.shard=auto, or remove it."
            )
        starts = self.checkpoint.weights, self.checkpoint.extend, self.checkpoint.load not in (None, "auto")
        if sum(map(bool, starts)) > 1:
            raise TrainkitError(
                "checkpoint.load resumes a run, checkpoint.extend carries one on with new data, and checkpoint.weights "
                "starts a new one. Set only one of them."
            )
        for name, each in self.optimizers.items():
            if not each.modules or not each.optimizer:
                raise TrainkitError(
                    f"optimizers.{name} needs both modules and optimizer, as in "
                    "{modules: [head], optimizer: {_target_: torch.optim.SGD, lr: 0.1}}."
                )
        if isinstance(self.data.train, float):
            raise TrainkitError("data.train is a number. Give a file, folder, glob or Dataset.")
        if self.command in ("predict", "export", "convert") and not self.output:
            example = "model.safetensors" if self.command == "export" else "result.h5"
            raise TrainkitError(f"command={self.command} needs a file to write. Add output={example}.")
