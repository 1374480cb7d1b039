"""Trains by feeding batches to the body of a hand-written loop, whose epoch then never ends."""

import queue
from collections.abc import Callable, Generator, Iterator
from typing import Any

from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.trials import guard
from keras_gpuwatch.trials.job import Setup
from keras_gpuwatch.trials.window import Diagnosis, Window

_Feeding = Generator[Any, None, Any]


class LoopRunner:
    """The loop's thread iterates over `batches`. The trials call the rest from another thread."""

    is_loop = True

    def __init__(self, model: Any, training: Any, on_step: Callable[[], None]) -> None:
        """`training` is `GPUWatch.training`, as it was."""
        self._model, self._training, self._on_step = model, training, on_step
        self._asked: queue.SimpleQueue[_Feeding] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def batches(self) -> Iterator[Any]:
        while True:
            feeding = self._asked.get()
            try:
                self._answers.put((yield from feeding))
            except Exception as error:  # noqa: BLE001
                self._answers.put(error)

    def watch(self, setup: Setup, watch: Any, seconds: float) -> None:
        def watched() -> _Feeding:
            with self._training(watch, self._model) as loop:
                yield from self._feed(lambda: loop.batches(setup.data), Diagnosis(setup, seconds))

        self._ask(watched())

    def step_s(self, setup: Setup, window_s: float, epoch_steps: int | None) -> float:
        window = Window(setup, window_s, epoch_steps is not None, self._settle)
        self._ask(self._feed(lambda: setup.data, window))
        return window.step_s(epoch_steps)

    def forget_variants(self) -> None:
        pass

    def _ask(self, feeding: _Feeding) -> None:
        self._asked.put(feeding)
        if isinstance(answer := self._answers.get(), Exception):
            raise answer

    def _feed(self, epoch: Callable[[], Any], window: Window) -> _Feeding:
        window.begin()
        while True:
            steps = window.steps
            for batch in epoch():
                self._on_step()
                if window.step_begins(1):
                    return
                with guard.no_writing():
                    yield batch
            if window.steps == steps or window.epoch_ended():
                return

    def _settle(self) -> None:
        if fence := adapter_for(self._model, float).fence():
            fence.wait(fence.mark(None))
