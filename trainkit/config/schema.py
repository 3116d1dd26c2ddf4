"""Every config key, with its type and default. docs/config.md describes them."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from trainkit.errors import TrainkitError


def _positive(value: float) -> float:
    if not value > 0:
        raise ValueError("a number above 0")
    return value


def _not_negative(value: float) -> float:
    if not value >= 0:
        raise ValueError("a number of 0 or more")
    return value


def _fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError("a fraction above 0 and at most 1")
    return value


def _below_one(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError("a number of 0 or more, and below 1")
    return value


def _encoding(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("the name of an encoding, such as utf-8, cp1252 or shift_jis") from None
    return name


def _one_character(text: str) -> str:
    if len(text) != 1 or not text.isascii() or text.isspace():
        raise ValueError("one character")
    return text


def _bytes(value: object) -> int:
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise ValueError("a size in bytes, such as 500MB or 8GiB")
    return count


Count = Annotated[int, _positive]
Natural = Annotated[int, _not_negative]
Positive = Annotated[float, _positive]
Fraction = Annotated[float, _fraction]
Bytes = Annotated[int, Any, _bytes]  # Any: the check also converts
Spec = dict[str, Any]  # a _target_ and its arguments
Target = Spec | str  # a dotted name is short for {_target_: name}
Key = str | int
Split = Spec | str | list[str] | Fraction | None
DType = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "str"]


@dataclass(frozen=True)
class FieldConfig:
    key: Key | list[Key] | None = None
    category: bool | str = False  # a name is that of the field whose vocabulary it shares
    min_count: Count | None = None
    max_size: Count | None = None
    vocabulary: str | None = None
    hash: Count | None = None
    dtype: DType | None = None
    shape: list[int] | None = None
    fill: int | float | None = None
    standardize: bool = False
    unpack: bool = False
    pad: bool = False
    steps: list[int] | None = None

    @property
    def is_category(self) -> bool:
        return bool(self.category or self.hash or self.vocabulary)

    def keys(self, name: str) -> list[Key]:
        return self.key if isinstance(self.key, list) else [name if self.key is None else self.key]

    def owner(self, name: str) -> str:
        """The field whose vocabulary this one uses."""
        return self.category if isinstance(self.category, str) else name


@dataclass(frozen=True)
class CsvConfig:
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    encoding: Annotated[str, _encoding] | None = None
    quote: Annotated[str, _one_character] | None = '"'


@dataclass(frozen=True)
class WindowConfig:
    length: Count | None = None
    stride: Count = 1


@dataclass(frozen=True)
class PatchConfig:
    size: list[Count] | None = None
    per_sample: Count = 1
    fields: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DataConfig:
    train: Split = None
    val: Split = None
    test: Split = None
    fields: dict[str, FieldConfig] = field(default_factory=dict)
    layout: Literal["rows", "files"] = "rows"
    on_error: Literal["fail", "skip"] = "fail"
    batch_size: Count = 256
    shuffle: bool = True
    shuffle_buffer: Bytes = 512 * 2**20
    fraction: Fraction = 1.0
    reader: Target | None = None
    transform: Target | None = None
    collate: Target | None = None
    workers: Natural = 0
    locking: bool = True
    csv: CsvConfig = CsvConfig()
    cache: Literal[False] | str = "auto"
    file_order: Literal["name", "natural"] = "name"
    augment: Target | None = None
    balance: Key | None = None
    window: WindowConfig = WindowConfig()
    patch: PatchConfig = PatchConfig()
    module: Target | None = None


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
    lr: Annotated[float, _not_negative] = 0.02
    init_scale: Annotated[float, _not_negative] | None = None
    cache: Literal["auto", 0] | Bytes = "auto"


@dataclass(frozen=True)
class ParallelConfig:
    mode: Literal["none", "dp", "ddp"] = "none"
    processes: Count = 1
    modules: Literal["auto"] | list[str] = "auto"
    devices: Literal["auto"] | list[Natural | str] = "auto"
    allow_coupled: bool = False
    timeout: Positive = 600.0


@dataclass(frozen=True)
class SimulateConfig:
    devices: Natural = 0
    memory: Bytes | None = None
    strict: bool = False


@dataclass(frozen=True)
class EmaConfig:
    decay: Annotated[float, _below_one] = 0.999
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
    every: Count | None = None
    keep: Count = 2
    load: str | None = None
    weights: str | None = None
    extend: str | None = None


@dataclass(frozen=True)
class PredictConfig:
    keep: list[Key] = field(default_factory=list)
    method: str | None = None


@dataclass(frozen=True)
class ExportConfig:
    format: Literal["safetensors", "pretrained", "adapter"] = "safetensors"


@dataclass(frozen=True)
class Config:
    command: Literal["train", "evaluate", "predict", "export", "convert", "plan", "check"] = "train"
    from_run: str | None = None
    vars: dict[str, Any] = field(default_factory=dict)
    seed: Natural = 0
    model: Target | None = None
    transforms: list[Target] = field(default_factory=list)
    data: DataConfig = DataConfig()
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
