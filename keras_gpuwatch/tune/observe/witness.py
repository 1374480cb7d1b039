"""In the script's process: runs one side of an edit, and gathers what the judge needs.

It is made as Python starts, so it imports the observers only once the script has reached a fit.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from keras_gpuwatch.backends import randomness
from keras_gpuwatch.record.observation import Observation
from keras_gpuwatch.tune.observe.makers import note_compilers
from keras_gpuwatch.tune.observe.marks import Mark, Marks
from keras_gpuwatch.tune.observe.stand_ins import StandIns
from keras_gpuwatch.tune.observe.trace import SeenFit, SeenPass, Trace
from keras_gpuwatch.tune.orders import Order

if TYPE_CHECKING:
    from keras_gpuwatch.tune.live.job import Job
    from keras_gpuwatch.tune.observe.last_read import LastRead

_PASSES_IN_ALL = 30  # one pass over the data gets this share of the seconds
_LEAST_PASS_S = 0.2
_MOST_PASS_S = 2.0
# Observing takes a few seconds. To give up sooner than this would only waste the whole run.
_LEAST_ALLOWED_S = 45.0


class Witness:
    """Is told of each Keras call that the script makes, and keeps a `Trace` of them."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._fits: list[SeenFit] = []
        self._passes: dict[str, SeenPass] = {}  # by place
        self._first_epoch = 0  # of the fit that was last glanced at
        self._hand_overs = 0  # since then
        self._before_first_fit: frozenset[Mark] = frozenset()
        self._before_last_fit: frozenset[Mark] = frozenset()
        self._last_read: LastRead | None = None
        self._marks: Marks | None = None
        if order.edit:
            run = os.path.join(order.scratch, f"run-{order.launched_at}")
            self._marks = Marks(order.edit, order.side, f"{run}.marks")
            StandIns(order.edit, order.side, run, self._marks).install()
        if order.observes or order.task == "search":  # trials are judged too
            note_compilers()
        if order.task == "measure" and not order.is_worker:
            randomness.seed_from_the_start()

    def glance(self, model: Any, arguments: dict[str, Any], place: str) -> None:
        """Note a fit as it is called, whether or not it is then observed."""
        self._before_last_fit = self._noted()
        if not self._fits:
            self._before_first_fit = self._before_last_fit
        self._first_epoch = arguments.get("initial_epoch", 0)
        self._hand_overs = 0
        found = Observation()
        if self._order.observes:
            from keras_gpuwatch.tune.observe.fit_settings import glance_at

            try:
                found = glance_at(model, arguments)
            except Exception as error:  # noqa: BLE001
                found = Observation(obstacle=f"the fit's settings could not be read: {error!r}")
        self._fits.append(SeenFit(place, found))

    def observe(self, job: "Job", step_s: float, deadline: float) -> None:
        """Observe the fit that was last glanced at. The first run leaves the reference."""
        from keras_gpuwatch.tune.observe.last_read import LastRead
        from keras_gpuwatch.tune.observe.observer import Observer

        order = self._order
        path = os.path.join(order.scratch, f"reference-{len(self._fits)}.pickle")
        is_first_run = order.precedent is None
        if is_first_run:
            reference = Observer.reference_for(step_s, job.is_on_gpu())
        elif os.path.exists(path):
            with open(path, "rb") as file:
                reference = pickle.load(file)
        else:
            return
        deadline = max(deadline, time.monotonic() + _LEAST_ALLOWED_S)
        self._last_read = self._last_read or LastRead()
        observer = Observer(job, reference, self._pass_s())
        found = observer.whole(is_first_run, self._first_epoch, deadline, self._last_read)
        self._fits[-1] = replace(self._fits[-1], observation=found)
        job.objects.restore()
        if is_first_run:
            with open(path, "wb") as file:
                pickle.dump(reference, file, pickle.HIGHEST_PROTOCOL)

    @contextlib.contextmanager
    def around_pass(
        self, kind: str, model: Any, arguments: dict[str, Any], place: str
    ) -> Iterator[None]:
        """Note what an `evaluate` or a `predict` is given."""
        seen = state = None
        if self._order.observes:
            from keras_gpuwatch.tune.observe import passes

            state = passes.state_to_restore(kind, model, arguments)
            if place not in self._passes:
                seen = passes.described(kind, place, model, arguments)
        yield
        if state:
            state.restore()
        if seen:
            self._passes[place] = passes.with_samples(seen, arguments)
        if self._order.task == "measure":  # a call that is cut short draws as often as time allows
            randomness.seed_later_code(1000 + len(self._fits))

    def hand_over(self, job: "Job") -> None:
        """Leave weights and random states that both versions share, as if the fit had trained.

        Each call gives other weights, so it shows which of a fit's checkpoints a later one loads.
        """
        if job.weights is not None:
            if not self._hand_overs:
                job.weights.restore()
            self._hand_overs += 1
            job.weights.pretend_training(self._hand_overs)
        if self._order.task == "measure":
            randomness.seed_later_code(1000 + len(self._fits))

    def trace(self) -> Trace:
        between = self._before_last_fit - self._before_first_fit
        return Trace(tuple(self._fits), self._noted(), between, tuple(self._passes.values()))

    def _pass_s(self) -> float:
        """Return the time for one pass over the data, which is less for each further fit."""
        number = 1 + sum(fit.observation is not None for fit in self._fits)
        return max(min(self._order.seconds / _PASSES_IN_ALL, _MOST_PASS_S) / number, _LEAST_PASS_S)

    def _noted(self) -> frozenset[Mark]:
        if self._marks is None:
            return frozenset()
        return self._marks.noted()
