"""Tells compilation from compute: by new input shapes, and by what the framework says."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from keras_gpuwatch.measure.step import Shapes, Step
from keras_gpuwatch.record.timing import Recompiles

_MAX_SHAPES = 4096  # beyond these, new shapes pass for ordinary steps
_MAX_BATCH_SIZES = 2  # a smaller last batch compiles once, like the first; so may one more
_LEAST_COMPILE_S = 0.01
_LATE_SIGHTINGS = 3  # a lazy compiler waits until a shape has come this often, at most
_LATE_FACTOR = 3  # such a step takes this many times the shape's usual time


@dataclass(slots=True)
class _Shape:
    """The times of the steps of one shape, in seconds of compute per batch."""

    batches: int
    first_s: float
    early_s: list[float] = field(default_factory=list)  # its next few steps
    repeat_s: float = 0.0
    repeats: int = 0

    def add_repeat(self, each_s: float) -> None:
        self.repeat_s += each_s
        self.repeats += 1

    def usual_s(self) -> float | None:
        if self.repeats:
            return self.repeat_s / self.repeats
        return min(self.early_s, default=None)


def _key(step: Step) -> tuple[Shapes, int]:
    return step.shapes or (), step.batches // step.calls  # a partial execution compiles anew on JAX


class Compiles:
    """Finds the steps that compiled. Compiling is what they cost beyond later ones of their shape.

    Args:
        per_shape: Whether each new shape is certain to compile (XLA), or never does (eager).
            None where it depends.
    """

    def __init__(self, per_shape: bool | None) -> None:
        self._per_shape = per_shape
        self._seen: dict[tuple[Shapes, int], _Shape] = {}
        self._warm_ups: list[_Shape] = []
        self._later: list[_Shape] = []
        self._calls = self._batch_sizes = 0
        self._usual = _Shape(1, 0.0)
        # How often a shape that had been compiled was compiled again, and the time of that.
        self._again = 0
        self._again_s = 0.0
        self.last_was_new = False
        self.takes_any_shape = False  # then a new shape compiles only if the framework says so

    def must_compile(self, step: Step) -> bool:
        return bool(self._per_shape) and _key(step) not in self._seen

    def is_warm_up(self, step: Step, compute_s: float) -> bool:
        """Note a step, and return whether it belongs to first compilation."""
        self._calls += 1
        key = _key(step)
        each_s = compute_s / step.batches
        known = self._seen.get(key)
        self.last_was_new = known is None and len(self._seen) < _MAX_SHAPES
        if self.last_was_new:
            warm_up = self._calls == 1 or self._is_another_batch_size(key[0])
            self._seen[key] = shape = _Shape(step.batches, each_s)
            if warm_up:
                self._warm_ups.append(shape)
            elif step.compiled or not self.takes_any_shape:
                self._later.append(shape)
            return warm_up
        # A second call compiles too where the first changed the state's types or placement.
        may_compile = self._calls == 2 and self._per_shape is not False
        if may_compile and compute_s > 0.05 and each_s > self._warm_ups[0].first_s / 4:
            self._warm_ups.append(_Shape(step.batches, each_s))
            return True
        if step.compiled and known is not None and self._compiled_again(known, step, each_s):
            return False
        if known is not None and len(known.early_s) < _LATE_SIGHTINGS:
            known.early_s.append(each_s)
            return False
        self._usual.add_repeat(each_s)
        if known is not None:
            known.add_repeat(each_s)
        return False

    def first_s(self) -> float:
        """Return the seconds of first compilation."""
        return sum(self._excess_s(shape, shape.first_s) for shape in self._warm_ups)

    def later(self) -> tuple[float, Recompiles | None]:
        """Return the seconds spent compiling again, and what varied."""
        costs = []
        if self._per_shape is not False:
            costs = [cost_s for shape in self._later for cost_s in self._compile_costs(shape)]
        if not costs and not self._again:
            return 0.0, None
        varying = self._varying() if costs else ()
        return sum(costs) + self._again_s, Recompiles(len(costs) + self._again, varying, len(costs))

    def _compile_costs(self, shape: _Shape) -> Iterator[float]:
        """Yield the seconds of compiling in each of a shape's first steps that has any."""
        # Without a repeat to compare with, a slow step may only be a large one.
        least_share = 0.1 if self._per_shape or shape.early_s else 0.9
        late = [(each_s, 1 - 1 / _LATE_FACTOR) for each_s in shape.early_s]
        for each_s, share in [(shape.first_s, least_share), *late]:
            excess_s = self._excess_s(shape, each_s)
            if excess_s > max(_LEAST_COMPILE_S, share * each_s * shape.batches):
                yield excess_s

    def _compiled_again(self, shape: _Shape, step: Step, each_s: float) -> bool:
        """Count a step of a known shape as compiling, if it is slow enough. Return whether it is.

        With no ordinary step to compare, every step is compiling, and that is most of each.
        """
        usual_s = shape.usual_s() or 0.0
        if each_s < 2 * usual_s:  # what was compiled is something else
            return False
        self._again += 1
        self._again_s += (each_s - usual_s) * step.batches
        self.last_was_new = True
        return True

    def _excess_s(self, shape: _Shape, each_s: float) -> float:
        """Return what a step of `each_s` per batch cost beyond the best-known usual time."""
        usual_s = shape.usual_s()
        if usual_s is None:
            usual_s = self._usual.usual_s()
        if usual_s is None:
            seen = [early_s for other in self._seen.values() for early_s in other.early_s]
            if not seen and not self._per_shape:
                seen = [other.first_s for other in self._later[:16]]
            usual_s = min(seen, default=0.0)
        return max(each_s - usual_s, 0.0) * shape.batches

    def _is_another_batch_size(self, shapes: Shapes) -> bool:
        """Whether new shapes differ from the first only in batch size, as a few may."""
        first, _ = next(iter(self._seen))
        if self._per_shape is False or self._batch_sizes == _MAX_BATCH_SIZES:
            return False
        same = [shape[1:] for shape in shapes] == [shape[1:] for shape in first]
        self._batch_sizes += same
        return same

    def _varying(self) -> tuple[str, ...]:
        """Describe the axes that had the most different sizes."""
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
