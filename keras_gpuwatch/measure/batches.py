"""The size of the batches, from their shapes."""

import math

from keras_gpuwatch.measure.step import Shape, Shapes, Step, size_mib


class BatchSizes:
    def __init__(self) -> None:
        self.dtypes: tuple[str, ...] = ()  # of a batch's tensors that have axes
        self.dtype: str | None = None  # of its largest tensor
        self.largest_shapes: Shapes = ()  # of the batch whose first tensor was largest
        self.largest_mib: float | None = None
        self._shapes: Shapes | None = None
        self._mib: float | None = None
        self._total_mib = 0.0
        self._batches = 0

    @property
    def largest(self) -> Shape | None:
        return next(iter(self.largest_shapes), None)

    @property
    def mean_mib(self) -> float | None:
        return self._total_mib / self._batches if self._batches else None

    def add(self, step: Step) -> None:
        if (shapes := step.full_shapes) != self._shapes:
            self._shapes = shapes
            self._measure([shape for shape in shapes if shape])
        if self._mib is not None:
            self._total_mib += self._mib * step.batches
            self._batches += step.batches

    def _measure(self, shapes: list[Shape]) -> None:
        """Work out the size of a batch of these shapes, and keep the largest so far."""
        self._mib = None
        if not shapes:
            return
        if math.prod(filter(None, shapes[0])) >= math.prod(filter(None, self.largest or ())):
            self.largest_shapes = tuple(shapes)
        sizes = [size_mib(*pair) for pair in zip(shapes, self.dtypes, strict=False)]
        if len(shapes) == len(self.dtypes) and None not in sizes:
            known = [size or 0.0 for size in sizes]
            self._mib = sum(known)
            self.dtype = self.dtypes[known.index(max(known))]
            self.largest_mib = max(self._mib, self.largest_mib or 0.0)
