"""The hardware of a fit, and where the model sits on it. None means "not measured"."""

import math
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
    compute_capability: float | None = None
    max_sm_clock_mhz: float | None = None
    framework_devices: tuple[str, ...] = ()  # what this process calls it, such as "GPU:0"
    earlier_peak_mib: float | None = None  # the allocator's peak as this fit began

    @property
    def own_peak_mib(self) -> float | None:
        """The allocator's peak, if this fit set it. One outlives a fit, so it must have risen."""
        peak = self.readings.get("allocator_peak_mib")
        if peak is None:
            return None
        # The oldest reports have no earlier peak. There, only a rise between readings shows.
        earlier_mib = peak.mean if self.earlier_peak_mib is None else self.earlier_peak_mib
        has_risen = peak.max > earlier_mib and not math.isclose(peak.max, earlier_mib)
        return peak.max if has_risen else None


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
    step_devices: tuple[str, ...] = ()  # where the training step runs


@dataclass(frozen=True)
class LayerNote:
    name: str
    kind: str
    arguments: tuple[str, ...] = ()  # those at fault, such as "recurrent_dropout=0.2"


@dataclass(frozen=True)
class ModelTraits:
    """What in a Keras model decides which GPU kernels it can use."""

    dtype_policy: str | None = None  # the one that most parameters are under
    recurrent_layers: int = 0  # LSTM and GRU
    off_cudnn: tuple[LayerNote, ...] = ()
    without_xla: tuple[LayerNote, ...] = ()  # any one of these turns XLA off for the model
    xla_is_refused: bool = False  # whatever the layers are, as under op determinism
    augmenting: tuple[str, ...] = ()  # the model's layers that are, or hold, random augmentation
    own_layers: tuple[str, ...] = ()  # those that are, or hold, the user's own code
    own_metrics: tuple[str, ...] = ()
    own_loss: bool = False
    under_strategy: bool = False  # of `tf.distribute`, even with one replica


@dataclass(frozen=True)
class Machine:
    """The NVIDIA side of the machine."""

    system: str  # "Linux", "Windows" or "Darwin"
    cards: tuple[Gpu, ...] = ()
    nvml_error: int | None = None
    driver_version: str | None = None
    driver_cuda_major: int | None = None  # the newest CUDA that the driver can run
    cuda_visible_devices: str | None = None
    visible_cards: int | None = None  # how many that variable leaves
    # Only `doctor` looks at these.
    cuda_error: int | None = None  # from cuInit; -1 where the driver's library is absent
    adapters: tuple[str, ...] = ()  # the maker of each display adapter on the PCI bus


@dataclass(frozen=True)
class Framework:
    """Whether the installed framework can use CUDA."""

    backend: str
    version: str
    built_for_cuda: bool | None = None
    cuda_major: int | None = None
    oldest_capability: float | None = None  # of the cards that it was compiled for
    newest_capability: float | None = None
    missing_libraries: tuple[str, ...] = ()
    gpus: int | None = None  # how many it lists
    kept_on_cpu_by: str | None = None  # such as "JAX_PLATFORMS=cpu"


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
    model: ModelTraits | None = None
    # Filled where the machine has an NVIDIA GPU and the model trains on the CPU.
    machine: Machine | None = None
    framework: Framework | None = None

    @property
    def name(self) -> str:
        """Such as "GPU 0, GeForce RTX 2060", or "". Format 1 stores that inside `summary`."""
        return (self.summary or "").partition(" on ")[2]
