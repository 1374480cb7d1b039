"""Inside the step: the model's parts, their time and their memory. None means "not measured"."""

from dataclasses import dataclass, field, replace
from typing import Literal

NO_LAYER = "no layer"


@dataclass(frozen=True)
class ModelParts:
    """The names under which a model's work appears in a capture."""

    name: str
    layers: dict[str, str] = field(default_factory=dict)  # the class of each of its own layers
    optimizer: str | None = None
    losses: tuple[str, ...] = ()
    stock_step: bool = False  # whether Keras's own step runs, with metrics after the loss
    frozen: tuple[str, ...] = ()  # as in `FrozenPart.layers`


@dataclass(frozen=True)
class FrozenPart:
    """The layers that do not train, and that nothing trained or random feeds."""

    layers: tuple[str, ...]  # as in "base" or "base/conv1"
    last: tuple[str, ...] = ()  # those whose output the rest of the model reads
    output_code: str | None = None  # what gives that output, after the model's name
    sample_mib: float | None = None  # of that output


@dataclass(frozen=True)
class Sequences:
    """How a model takes sequences."""

    are_tokens: bool  # one number for each step, and not a vector
    masked: bool = False
    pad_value: float = 0.0
    fixed_length: bool = False  # whether its `Input` names one
    flattened: bool = False  # whether its weights depend on that length
    ignore_masks: tuple[str, ...] = ()  # the classes of its layers that read padding, masked or not


@dataclass(frozen=True)
class LayerTime:
    """Milliseconds per step, from a capture. A nested model is one row."""

    name: str
    kind: str  # the layer's class, or "optimizer", "loss", "metrics", "other"; "layer" if unknown
    forward_ms: float
    backward_ms: float = 0.0
    host_ms: float = 0.0  # of both, on the CPU
    python_ms: float = 0.0  # of both, in a call back to Python
    repeats: int = 0  # how often its most repeated op runs in a step
    ops: int = 0  # kernels, or else ops, in a step; at least, as TensorFlow omits its cheapest
    frozen_ms: float = 0.0  # of both, in frozen layers: all, nothing, or part of a nested model
    fused_ms: float = 0.0  # of both, in compiled ops that also do other rows' work
    fused_with: tuple[str, ...] = ()  # those rows

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms


def scaled_to(rows: tuple[LayerTime, ...], step_ms: float | None) -> tuple[LayerTime, ...]:
    """Return the same shares of another step. Under the profiler, a tiny one takes far longer."""
    if not step_ms or not (total_ms := sum(row.total_ms for row in rows)):
        return rows
    factor = step_ms / total_ms
    return tuple(
        replace(row, **{key: ms * factor for key, ms in vars(row).items() if key.endswith("_ms")})
        for row in rows
    )


@dataclass(frozen=True)
class Activation:
    """One of a layer's tensors for one batch, worked out from its shape."""

    layer: str
    mib: float
    kind: Literal["output", "scores", "weights", "inner"] = "output"  # scores are an attention's
    shape: tuple[int | None, ...] | None = None
    failed: bool = False  # whether the error names this very tensor


@dataclass(frozen=True)
class Memory:
    weights_mib: float | None = None
    gradients_mib: float | None = None
    optimizer_mib: float | None = None
    batch_mib: float | None = None  # the largest batch
    peak_mib: float | None = None  # in the GPU's allocator, if this call set the peak
    limit_mib: float | None = None  # what that allocator may take


@dataclass(frozen=True)
class OutOfMemory:
    """What is known of an allocation that failed."""

    step: int
    on_host: bool
    in_validation: bool = False
    asked_mib: float | None = None
    batch_shape: tuple[int | None, ...] | None = None  # of the failing batch's first tensor
    earlier_shape: tuple[int | None, ...] | None = None  # of the largest batch that got through
    activations: tuple[Activation, ...] = ()  # largest first
    purpose: Literal["arrays", "library"] | None = None  # a copy of NumPy's, or a CUDA library's
    host_mib: float | None = None  # all of the host's memory
    under_strategy: bool = False
