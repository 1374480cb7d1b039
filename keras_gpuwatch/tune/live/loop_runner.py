"""Trains by feeding batches to the body of a hand-written loop, whose epoch then never ends."""

import queue
from collections.abc import Callable, Generator, Iterator
from typing import Any

from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.tune.contain.hooks import repeated_code
from keras_gpuwatch.tune.live.clock import EpochClock, EpochPart, Limits, Meter
from keras_gpuwatch.tune.live.fit_runner import Reader, Timed
from keras_gpuwatch.tune.live.fit_setup import FitSetup, is_indexed
from keras_gpuwatch.tune.live.remembered import Remembered

_Feeding = Generator[Any, None, Any]


class LoopRunner:
    """The loop's thread iterates over `batches`. The trials call the rest from another thread."""

    is_loop = True

    def __init__(self, model: Any, training: Any, on_step: Callable[[], None]) -> None:
        """`training` is `GPUWatch.training`, as it was."""
        self._model, self._training, self._on_step = model, training, on_step
        self._asked: queue.SimpleQueue[_Feeding] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stream = self._serve()

    def batches(self) -> Iterator[Any]:
        """After a `break`, the next call goes on where this one was left."""
        for batch in iter(self._stream.__next__, self):  # which leaves the stream open
            with repeated_code():
                yield batch

    def time(self, setup: FitSetup, limits: Limits, watch: Any = None) -> Timed:
        def watched() -> _Feeding:
            with self._training(watch, self._model) as loop:
                return (yield from self._feed(setup, limits, loop.batches))

        self._asked.put(self._feed(setup, limits, iter) if watch is None else watched())
        if isinstance(answer := self._answers.get(), Exception):
            raise answer
        return Timed(answer)

    def read(
        self, setup: FitSetup, epochs: int, reader: Reader, on_epoch: Callable[[], None]
    ) -> None:
        for _ in range(epochs):
            self._on_step()
            is_cut = any(reader("training", batch) for batch in _epoch(setup, from_start=True))
            on_epoch()
            if is_cut:
                return

    def _serve(self) -> Iterator[Any]:
        while True:
            feeding = self._asked.get()
            try:
                self._answers.put((yield from feeding))
            except Exception as error:  # noqa: BLE001
                self._answers.put(error)

    def _feed(self, setup: FitSetup, limits: Limits, begin: Callable[[Any], Any]) -> _Feeding:
        clock, stops = EpochClock(limits), False
        queued = 0 if is_indexed(setup.data("training")) else setup.workers("training")[0]
        while not stops:
            meter = Meter(limits, queued, self._settle)
            for batch in begin(_epoch(setup, from_start=False)):
                self._on_step()
                stops = meter.step_begins(1)
                yield batch
                if stops:
                    break
            self._settle()
            stops |= clock.epoch_ended(meter.end(), EpochPart(), has_run_out=not meter.part.steps)
        return clock.epochs

    def _settle(self) -> None:
        if fence := adapter_for(self._model, float).fence():
            fence.wait(fence.mark(None))


def _epoch(setup: FitSetup, from_start: bool) -> Any:
    data, steps = setup.data("training"), setup.step_limit("training")
    if isinstance(data, Remembered):
        data = data.from_start() if from_start else data.onwards()
    return data if steps is None else (batch for _, batch in zip(range(steps), data, strict=False))
