"""The driver for a hand-written training loop."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from keras_gpuwatch.backends.torch.workers import WorkerWaits
from keras_gpuwatch.watch.run import Run

T = TypeVar("T")

_CHECKED_STEP = 3  # by then, a compiled step has been traced


class Loop:
    """What `GPUWatch.training` returns, for a `with` statement."""

    def __init__(self, start: Callable[[], Run | None]) -> None:
        self._start = start
        self._run: Run | None = None
        self._in_body: object = None  # tells the step that the loop's body is working on
        self._ended = 0.0
        self._described = False
        self._was_eager: Callable[[], bool | None] | None = None

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield one epoch of `data`. Getting a batch is input wait; the loop's body is compute."""
        return iter(data) if self._run is None else self._timed(data, self._run)

    def __enter__(self) -> "Loop":
        self._run = self._start()
        self._start = lambda: None  # which lets go of the model
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run, self._run = self._run, None
        if run is not None:
            if error is None:
                self._end_step(run)
            else:
                self._check_eager(run)
                run.listener.failed(error)
            run.finish(complete=error is None)

    def _timed(self, data: Iterable[T], run: Run) -> Iterator[T]:
        """Yield the batches, and tell the listener of each fetch and each run of the body."""
        listener, adapter, clock = run.listener, run.adapter, run.listener.clock
        self._end_step(run)
        if not self._described:
            self._described = True
            run.describe_input(data, {})
        listener.epoch_began()
        iterator = iter(data)
        workers = WorkerWaits(adapter)
        with run.console.guard("Telling a worker's time from receiving its batch"):
            workers.follow(iterator)
        try:
            while self._run is not None:
                listener.step_began(False)
                adapter.called = clock()
                try:
                    batch = [listener.fetch(iterator)]
                except StopIteration:
                    listener.steps_ended()
                    return
                adapter.fetch_s = clock() - adapter.called
                adapter.see(batch[0])
                self._in_body = batch
                self._ended = 0.0
                if run.stopwatch.steps + 1 == _CHECKED_STEP:
                    with run.console.guard("The check for an eager step"):
                        self._was_eager = adapter.eager_check()
                try:
                    yield batch.pop()  # so that this frame does not hold it
                finally:
                    # After a `break` this step counts; after an error it does not. Which of the
                    # two closed the generator shows only later.
                    if self._in_body is batch:
                        self._ended = clock()
                self._end_step(run)
        finally:
            workers.release()
        yield from iterator

    def _end_step(self, run: Run) -> None:
        """End the step that the loop's body was working on, if there is one."""
        if self._in_body is None:
            return
        listener = run.listener
        self._in_body = None
        end = self._ended or listener.clock()
        if listener.follows_launch:
            began = listener.clock()
            listener.step_launched(None)
            end += listener.clock() - began
        listener.step_ended(end, end)
        if self._was_eager is not None:
            run.recorder.set_settings(eager=self._check_eager(run))

    def _check_eager(self, run: Run) -> bool | None:
        """End any check that is open, and return whether its step ran op by op."""
        was_eager, self._was_eager = self._was_eager, None
        with run.console.guard("The check for an eager step"):
            return was_eager() if was_eager else None
        return None
