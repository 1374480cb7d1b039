"""Drives a run from a hand-written training loop."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from keras_gpuwatch.measure.step import Step
from keras_gpuwatch.watch.run import Run

T = TypeVar("T")


class Loop:
    """What `GPUWatch.training` yields."""

    def __init__(self, run: Run | None) -> None:
        self._run = run
        self._step: Step | None = None  # the one that the loop's body is working on

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield one epoch of `data`. Getting a batch is input wait; the loop's body is compute."""
        return iter(data) if self._run is None else self._timed(data, self._run)

    def close(self, complete: bool) -> None:
        run = self._run
        if run is not None:
            if complete:
                self._end_step(run)
            self._run = self._step = None
            run.finish(complete)

    def _timed(self, data: Iterable[T], run: Run) -> Iterator[T]:
        clock = run.stopwatch.clock
        self._end_step(run)
        run.describe_input(data)
        run.begin_epoch()
        iterator = iter(data)
        while self._run is not None:
            step = run.begin_step(fetched_already=False)
            began = clock()
            try:
                batch = next(iterator)
            except StopIteration:
                run.captures.end_marker()
                return
            step.launched = clock()
            step.fetch_s = step.wait_s = step.launched - began
            try:
                run.adapter.count(step, batch)
                run.handover.note(iterator, step)
            except Exception as error:  # noqa: BLE001
                step.batches = 1
                run.console.failed("Counting samples", error)
            self._step = step
            try:
                yield batch
            finally:
                # After a `break` this step counts; after an error it does not. Which of the two
                # closed the generator shows only later.
                step.end = clock()
            del batch
            self._end_step(run)
        yield from iterator

    def _end_step(self, run: Run) -> None:
        step, self._step = self._step, None
        if step is not None:
            end = step.end or run.stopwatch.clock()
            step.busy_s = end - step.launched + step.wait_s
            if run.adapter.launches_when_done:
                step.launched = end
            run.launched(step, None)
            run.end_step(step, end)
