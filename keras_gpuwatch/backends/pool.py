"""Times the waits for a PyDataset's workers, which Keras 3 keeps in an enqueuer.

On TensorFlow, Keras turns tf.data's prefetch off for such a loader. Each fetch then carries its
batch from Python into TensorFlow, which takes a millisecond or more however many workers there are.
"""

from collections.abc import Callable, Iterator
from typing import Any

from keras_gpuwatch.measure.step import Step


class Pool:
    """`get` and `stop` stand in for the enqueuer's, and are given the originals."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.stopping_s = 0.0
        self._waited_s = 0.0  # since the last step
        self._gave_batch = False

    def get(self, original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        began = self._clock()
        for batch in original(*args, **kwargs):
            self._waited_s += self._clock() - began
            self._gave_batch = True
            yield batch
            began = self._clock()

    def stop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras waits here for the batches still being made, before it calls the loader's hook."""
        began = self._clock()
        result = original(*args, **kwargs)
        took_s = self._clock() - began
        self.stopping_s += took_s
        self._waited_s += took_s
        return result

    def note(self, step: Step) -> None:
        """Call after each step's fetches. What was no wait for the workers is handover."""
        if self._gave_batch and not step.first_of_epoch and not step.validation:
            step.handover_s, step.from_pool = max(step.wait_s - self._waited_s, 0.0), True
        self._waited_s, self._gave_batch = 0.0, False
