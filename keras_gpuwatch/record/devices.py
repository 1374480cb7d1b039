"""The hardware of a fit, and where the model sits on it. None means "not measured"."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stat:
    """One metric over the fit."""

    mean: float
    max: float
    last: float
    samples: int


@dataclass(frozen=True)
class Gpu:
    """One watched card."""

    index: int  # NVML's, as in nvidia-smi and the scalar tags
    name: str | None = None
    uuid: str | None = None
    used_by_model: bool = False
    memory_total_mib: float | None = None
    # By the last part of the scalar tag: "utilization_pct", "memory_used_mib", "power_w", ...
    readings: dict[str, Stat] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerPlacement:
    name: str
    kind: str  # the layer's class
    parameters: int
    devices: tuple[str, ...]  # such as "GPU:0" or "CPU:0"


@dataclass(frozen=True)
class Placement:
    on_gpu: bool
    weights_on_gpu_pct: float | None = None
    layers: tuple[LayerPlacement, ...] = ()
    layers_omitted: int = 0  # the table is bounded
    optimizer_devices: tuple[str, ...] = ()
    batch_devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class OpTime:
    name: str
    total_ms: float


@dataclass(frozen=True)
class Devices:
    summary: str | None = None  # "Training on GPU 0, GeForce RTX 2060", or "Training on CPU"
    placement: Placement | None = None
    gpus: tuple[Gpu, ...] = ()
    nvml_problem: str | None = None  # why there are no GPU readings
    host: dict[str, Stat] = field(default_factory=dict)  # "cpu_pct", "rss_mib", ...
    host_ops: tuple[OpTime, ...] = ()  # the model's ops that ran on the host, from a capture
