"""A capture's events, whichever profiler took it. Times are in milliseconds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from keras_gpuwatch.record.origins import Origin

LEAST_STEPS = 3  # to read of a large capture: the first is not typical, and one may be disturbed


class CaptureError(ValueError):
    """A capture is missing or cannot be read. The message says why."""


class TooLarge(CaptureError):
    def __init__(self, why: str) -> None:
        super().__init__(f"{why}. Capture fewer steps.")
        self.why = why


class Span(NamedTuple):
    start: float
    end: float


class Op(NamedTuple):
    """Work for the model, and not for its input."""

    start: float
    end: float
    launched: float  # when the host asked for it
    scope: str  # such as "gradient_tape/net/dense/MatMul"; empty where the capture has no name
    type: str
    on_gpu: bool = False
    stands_for: int = 1  # how many ops: on torch, one `Op` is a layer's whole call
    fused: tuple[str, ...] = ()  # the scopes of the other work that was compiled into it
    turn: int = 0  # of the loop that it ran in, where the capture tells
    origin: Origin = Origin()


@dataclass(frozen=True)
class Card:
    """A GPU that ran kernels."""

    index: int
    kernels: int
    busy_ms: float


@dataclass
class InputEvents:
    """What tf.data did. A stage's key is its path from the consumer, as in ("Root", "Map")."""

    stages: dict[tuple[str, ...], float] = field(default_factory=dict)  # time inside each
    calls: dict[tuple[str, ...], int] = field(default_factory=dict)
    labels: dict[tuple[str, ...], str] = field(default_factory=dict)
    ops: dict[str, float] = field(default_factory=dict)  # time by type
    span: float = 0.0


@dataclass
class Trace:
    markers: list[Span] = field(default_factory=list)  # the host's side of each step
    fetches: list[Span] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    torch_calls: list[Op] = field(default_factory=list)  # its own ops, where `ops` are whole layers
    input: InputEvents = field(default_factory=InputEvents)
    batches_per_marker: int = 1
    runs_ahead: bool = False  # whether the host may leave a step before its ops have run
    cards: list[Card] = field(default_factory=list)  # the busiest first; `ops` has only its kernels
    used_gpu: bool = False  # as the host saw it, with or without kernels to show for it
    marked_on_gpu: bool = False  # whether `markers` run from a first kernel to a last
    is_partial: bool = False  # whether later steps were left unread
    ms: float = 0.0  # from the first event to the last


def merged(spans: Iterable[tuple[float, float]]) -> list[Span]:
    """Return the same time as sorted spans that do not overlap."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1].end:
            result[-1] = Span(result[-1].start, max(end, result[-1].end))
        else:
            result.append(Span(start, end))
    return result


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
