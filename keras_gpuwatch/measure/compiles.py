"""Tells compilation from compute, by which steps bring an input shape not seen before."""

import math
import statistics
from dataclasses import dataclass

from keras_gpuwatch.measure.step import Shapes, Step
from keras_gpuwatch.record.timing import Recompiles

_MAX_SHAPES = 4096  # beyond these, new shapes pass for ordinary steps
_MAX_BATCH_SIZES = 2  # a smaller last batch compiles once, like the first; so may one more
_LEAST_COMPILE_S = 0.01


@dataclass(slots=True)
class _Sighting:
    """The step that first brought a shape, and what that shape has cost since."""

    compute_s: float
    batches: int
    repeat_s: float = 0.0
    repeat_batches: int = 0


def _key(step: Step) -> tuple[Shapes, int]:
    return step.shapes or (), step.batches  # a partial execution compiles anew on JAX


class Compiles:
    """Compilation is what a new shape's first step costs beyond its later ones.

    Args:
        per_shape: Whether each new shape is certain to compile (XLA), or never does (eager).
            None where it depends.
    """

    def __init__(self, per_shape: bool | None) -> None:
        self._per_shape = per_shape
        self._seen: dict[tuple[Shapes, int], _Sighting] = {}
        self._warm_ups: list[_Sighting] = []
        self._later: list[_Sighting] = []
        self._calls = self._batch_sizes = 0
        self._usual = _Sighting(0.0, 0)
        self.last_was_new = False

    @property
    def is_eager(self) -> bool:
        return self._per_shape is False

    def must_compile(self, step: Step) -> bool:
        return bool(self._per_shape) and _key(step) not in self._seen

    def is_warm_up(self, step: Step, compute_s: float) -> bool:
        """Note a step, and return whether it belongs to first compilation."""
        self._calls += 1
        key = _key(step)
        known = self._seen.get(key)
        self.last_was_new = known is None and len(self._seen) < _MAX_SHAPES
        if self.last_was_new:
            warm_up = self._calls == 1 or self._is_another_batch_size(key[0])
            self._seen[key] = sighting = _Sighting(compute_s, step.batches)
            (self._warm_ups if warm_up else self._later).append(sighting)
            return warm_up
        # A second call compiles too where the first changed the state's types or placement.
        may_compile = self._calls == 2 and not self.is_eager
        if may_compile and compute_s > max(0.05, self._warm_ups[0].compute_s / 4):
            self._warm_ups.append(_Sighting(compute_s, step.batches))
            return True
        for sighting in (self._usual, known) if known else (self._usual,):
            sighting.repeat_s += compute_s
            sighting.repeat_batches += step.batches
        return False

    def first_s(self) -> float:
        return sum(self._excess_s(sighting) for sighting in self._warm_ups)

    def later(self) -> tuple[float, Recompiles | None]:
        """Return the seconds spent compiling for new shapes, and what varied."""
        if self.is_eager:
            return 0.0, None
        costs = []
        for sighting in self._later:
            excess_s = self._excess_s(sighting)
            # Without a repeat to compare with, a slow step may only be a large one.
            certain = self._per_shape or sighting.repeat_batches
            if excess_s > max(_LEAST_COMPILE_S, sighting.compute_s * (0.1 if certain else 0.9)):
                costs.append(excess_s)
        if not costs:
            return 0.0, None
        return sum(costs), Recompiles(len(costs), self._varying(), self._padding_ms())

    def _padding_ms(self) -> float | None:
        repeated = [
            (sum(math.prod(filter(None, shape)) for shape in shapes), s.repeat_s / s.repeat_batches)
            for (shapes, _), s in self._seen.items()
            if s.repeat_batches
        ]
        if not repeated:
            return None
        # One shape's mean is noisy, so read the largest's off a line through the larger half.
        sizes, seconds = zip(*sorted(repeated)[len(repeated) // 2 :], strict=True)
        largest_s = statistics.fmean(seconds)
        if sizes[0] < sizes[-1]:
            slope, intercept = statistics.linear_regression(sizes, seconds)
            largest_s = max(intercept + slope * sizes[-1], largest_s)
        return 1000 * max(largest_s - self._usual.repeat_s / self._usual.repeat_batches, 0.0)

    def _excess_s(self, sighting: _Sighting) -> float:
        like = sighting if sighting.repeat_batches else self._usual
        if like.repeat_batches:
            usual_s = like.repeat_s / like.repeat_batches
        elif self._later and not self._per_shape:
            usual_s = min(other.compute_s / other.batches for other in self._later[:16])
        else:
            usual_s = 0.0
        return max(sighting.compute_s - usual_s * sighting.batches, 0.0)

    def _is_another_batch_size(self, shapes: Shapes) -> bool:
        first, _ = next(iter(self._seen))
        if self.is_eager or self._batch_sizes == _MAX_BATCH_SIZES:
            return False
        same = [shape[1:] for shape in shapes] == [shape[1:] for shape in first]
        self._batch_sizes += same
        return same

    def _varying(self) -> tuple[str, ...]:
        sizes: dict[tuple[int, int], set[int]] = {}
        for shapes, _ in self._seen:
            for tensor, shape in enumerate(shapes):
                for axis, size in enumerate(shape):
                    if size is not None:
                        sizes.setdefault((tensor, axis), set()).add(size)
        ranked = sorted(sizes.items(), key=lambda item: -len(item[1]))
        return tuple(
            f"axis {axis} of input {tensor} ({min(seen)} to {max(seen)})"
            for (tensor, axis), seen in ranked[:3]
            if len(seen) > 1
        )
