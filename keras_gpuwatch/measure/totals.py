"""Sums over steps, and the bounded timeline made of them."""

from dataclasses import dataclass, field

from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.measure.wait import Split
from keras_gpuwatch.record.timing import StepMs, StepSpan


@dataclass(slots=True)
class Totals:
    steps: int = 0
    total_s: float = 0.0
    wait_s: float = 0.0
    compute_s: float = 0.0
    unsplit_steps: int = 0
    samples: int = 0
    counted_s: float = 0.0  # of the steps whose samples are known

    def add(self, step: Step, split: Split) -> None:
        self.steps += step.batches
        self.total_s += split.total
        if split.wait is None or split.compute is None:
            self.unsplit_steps += step.batches
        else:
            self.wait_s += split.wait
            self.compute_s += split.compute
        if step.samples is not None:
            self.samples += step.samples
            self.counted_s += split.total

    def shorten(self, compute_s: float) -> None:
        """Take out time that passed for these steps' compute."""
        self.counted_s *= 1 - compute_s / self.total_s
        self.total_s -= compute_s
        self.compute_s -= compute_s

    def merge(self, other: "Totals") -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    @property
    def is_split(self) -> bool:
        return self.steps > 0 and not self.unsplit_steps

    @property
    def wait_share(self) -> float | None:
        if self.is_split and self.total_s > 0:
            return self.wait_s / self.total_s
        return None

    @property
    def samples_per_s(self) -> float | None:
        """None unless the samples of nearly all steps are known."""
        if self.counted_s > 0 and self.counted_s >= 0.9 * self.total_s:
            return self.samples / self.counted_s
        return None

    def mean_ms(self) -> StepMs:
        if not self.steps:
            return StepMs()
        total, wait, compute = (
            1000 * seconds / self.steps for seconds in (self.total_s, self.wait_s, self.compute_s)
        )
        if not self.is_split:
            return StepMs(total)
        return StepMs(total, wait, compute, max(total - wait - compute, 0.0))


@dataclass(slots=True)
class _Span:
    first_step: int
    start_s: float
    last_step: int = 0
    totals: Totals = field(default_factory=Totals)
    slowest: Totals = field(default_factory=Totals)
    slowest_s: float = -1.0
    slowest_step: int = 0
    readings: dict[str, tuple[float, int]] = field(default_factory=dict)  # sum and count

    def note(self, tag: str, value: float, count: int = 1) -> None:
        so_far, seen = self.readings.get(tag, (0.0, 0))
        self.readings[tag] = (so_far + value, seen + count)

    def merge(self, later: "_Span") -> "_Span":
        self.last_step = later.last_step
        self.totals.merge(later.totals)
        if later.slowest_s > self.slowest_s:
            self.slowest, self.slowest_s = later.slowest, later.slowest_s
            self.slowest_step = later.slowest_step
        for tag, (value, count) in later.readings.items():
            self.note(tag, value, count)
        return self

    def window(self) -> StepSpan:
        return StepSpan(
            first_step=self.first_step,
            last_step=self.last_step,
            steps=self.totals.steps,
            start_s=self.start_s,
            mean_ms=self.totals.mean_ms(),
            max_ms=self.slowest.mean_ms(),
            slowest_step=self.slowest_step,
            samples_per_s=self.totals.samples_per_s,
            readings={tag: value / count for tag, (value, count) in self.readings.items()},
        )


class Timeline:
    """A run of any length in at most `MAX_WINDOWS` windows: when full, neighbours merge."""

    MAX_WINDOWS = 256
    # Only these readings are kept per window, which bounds the report on a machine of many cards.
    METRICS = frozenset(
        {"utilization_pct", "memory_used_mib", "allocator_used_mib", "power_w", "temperature_c"}
        | {"sm_clock_mhz", "throttled", "cpu_pct", "rss_mib"}
    )

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._width = 1

    def add(self, last_step: int, step: Step, split: Split, start_s: float) -> None:
        spans = self._spans
        if not spans or spans[-1].totals.steps >= self._width * step.batches // step.calls:
            if len(spans) == self.MAX_WINDOWS:
                pairs = zip(spans[::2], spans[1::2], strict=True)
                spans[:] = [earlier.merge(later) for earlier, later in pairs]
                self._width *= 2
            spans.append(_Span(last_step - step.batches + 1, start_s))
        span = spans[-1]
        span.last_step = last_step
        span.totals.add(step, split)
        if split.total / step.batches > span.slowest_s:
            span.slowest_s = split.total / step.batches
            span.slowest_step = last_step
            span.slowest = Totals()
            span.slowest.add(step, split)

    def note(self, readings: dict[str, float]) -> None:
        """Add hardware readings to the newest window."""
        for tag, value in readings.items():
            if self._spans and tag.rpartition("/")[2] in self.METRICS:
                self._spans[-1].note(tag, value)

    def windows(self) -> tuple[StepSpan, ...]:
        return tuple(span.window() for span in self._spans)
