"""Takes the script from one Keras call to the next, each cut short, and ends it at the last."""

import collections
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NoReturn

from keras_gpuwatch.backends import sites
from keras_gpuwatch.backends.keras.call import weight_shapes
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.tune.earlier_run import EarlierRun
from keras_gpuwatch.tune.later_calls import LaterCalls, later_calls, place_of, users_stack
from keras_gpuwatch.tune.live import call_time
from keras_gpuwatch.tune.live.callbacks import is_stock
from keras_gpuwatch.tune.live.job import Job, Surroundings, Unsupported, fit_runner
from keras_gpuwatch.tune.live.loop_runner import LoopRunner
from keras_gpuwatch.tune.live.pretend import pretend_fit
from keras_gpuwatch.tune.measurement import Call, Made
from keras_gpuwatch.tune.observe.witness import Witness
from keras_gpuwatch.tune.orders import Message, Order, Precedent
from keras_gpuwatch.tune.progress import SearchProgress
from keras_gpuwatch.tune.search import Search

_SIGN_OF_LIFE_S = 0.5
# The fits of one line that are timed, where they build the same model each time, and otherwise.
_SAMPLES_OF_ONE_MODEL, _MOST_SAMPLES = 2, 3
# How long a run goes on only to count calls: of fits, and of `evaluate` or `predict` alone.
_LEAST_COUNTING_S, _COUNTING_OTHERS_S = 10.0, 2.0
_STEPS_TO_OBSERVE = 100  # at the most, for which the judge is allowed time besides the seconds


@dataclass(frozen=True)
class AskedCall:
    """A call of `fit`, `evaluate` or `predict`, as the script makes it.

    Attributes:
        arguments: Those that were given, all by name.
        called_at: On the wall clock, before any work of ours.
    """

    kind: CallKind
    method: Any
    model: Any
    arguments: dict[str, Any]
    frame: FrameType
    called_at: float


@dataclass
class _CallingLine:
    """What one line of the script has called so far."""

    number: int
    calls: int = 0
    models: list[int] = field(default_factory=list)  # the shapes of those that were timed
    logs: dict[str, Any] = field(default_factory=dict)  # of the last that was

    def wants_sample_of(self, model: Any) -> bool:
        """Say whether to time this fit. It goes by no clock, so that every run decides alike."""
        if weight_shapes(model) in self.models:
            return len(self.models) < _SAMPLES_OF_ONE_MODEL
        return len(self.models) < _MOST_SAMPLES


class ScriptCalls:
    """Makes the Keras calls of the script's process, from the first fit that is measured.

    Args:
        ask: Sends a message to the command, and returns its answer.
        end: Sends a last message.
    """

    def __init__(
        self,
        order: Order,
        witness: Witness,
        ask: Callable[[Message], Any],
        end: Callable[[str, Any], NoReturn],
    ) -> None:
        self._order, self._witness, self._ask, self._end = order, witness, ask, end
        self._precedent = order.precedent or Precedent()
        self._earlier = EarlierRun()
        self._lines: dict[tuple[str, ...], _CallingLine] = {}
        self._by_place: collections.Counter[str] = collections.Counter()
        self._read_data: list[Any] = []  # that an earlier fit has read, and so has cached
        self._shares = order.shares  # of the trials that are still to run
        self._returned_at = order.launched_at
        self._counting_s = 0.0  # since a call was last sampled
        self._last_sign = 0.0

    def make(self, asked: AskedCall) -> Any:
        """Make one call briefly, and return what the script expects of it."""
        self._ask(Message("alive"))
        stack = users_stack(asked.frame)
        key = (asked.kind, *map(place_of, stack))
        line = self._lines.setdefault(key, _CallingLine(len(self._lines)))
        place = place_of(stack[0])
        call = Call(
            asked.kind,
            place,
            line.number,
            number=self._by_place.total(),
            before_s=asked.called_at - self._returned_at,
            watched_calls=self._earlier.counts.get(place),
        )
        line.calls += 1
        self._by_place[place] += 1
        later = self._later_calls(asked.frame)
        if asked.kind == "fit":
            call, result = self._fit(asked, call, line, later)
        else:
            with self._witness.around_pass(asked.kind, asked.model, asked.arguments, place):
                call, result = self._other_call(asked, call, later)
        is_sample = call.time is not None and (asked.kind == "fit" or line.calls == 1)
        if is_sample:
            self._counting_s = 0.0
        else:
            self._counting_s += time.time() - self._returned_at
        self._ask(Message("call", Made(call, later.places, self._witness.trace())))
        self._end_if_last(call, later)
        self._returned_at = time.time()
        return result

    def loop_search(
        self, runner: LoopRunner, model: Any, data: Any, watch: Any, frame: FrameType
    ) -> Callable[[], None]:
        """Return what runs the trials on a hand-written loop, which is then the whole job."""
        arguments = {"x": data, "callbacks": [watch]}
        origin = _origin(frame, model, arguments)

        def search() -> None:
            job = self._job(model, arguments, origin, lambda callbacks: runner)
            self._search(job, len(self._lines)).run(self._order.seconds)

        return search

    def sign_of_life(self) -> None:
        """Tell the command, now and then, that steps are still being taken."""
        if time.monotonic() - self._last_sign > _SIGN_OF_LIFE_S:
            self._last_sign = time.monotonic()
            self._ask(Message("alive"))

    def _later_calls(self, frame: FrameType) -> LaterCalls:
        """Add the lines that an earlier watched run reached, and that the source does not show."""
        later = later_calls(frame)
        if later.places:
            return later
        return replace(later, others=self._earlier.lines_after(self._by_place))

    def _fit(
        self, asked: AskedCall, call: Call, line: _CallingLine, later: LaterCalls
    ) -> tuple[Call, Any]:
        """Time or search a fit if it is one of its line's samples, and pretend the rest of it."""
        model, arguments = asked.model, {"epochs": 1, **asked.arguments}
        self._witness.glance(model, arguments, call.place)
        runner = fit_runner(model, asked.method, self.sign_of_life)
        job = self._job(model, arguments, _origin(asked.frame, model, arguments), runner)
        epochs = job.epochs or 0
        call = replace(
            call,
            epochs=epochs,
            may_stop_early=job.may_stop_early,
            sites=job.origin.sites,
            watched_epochs=self._earlier.epochs(call.place, arguments["epochs"]),
        )
        if epochs > 0 and line.wants_sample_of(model):
            line.models.append(weight_shapes(model))
            if self._order.task == "search":
                call = self._watch_or_search(job, call, line, later)
            else:
                call = self._measure(job, call)
            line.logs = call.logs or line.logs
        call = replace(call, logs=self._shared_logs(call.number, line.logs), notes=job.notes())
        if self._is_last(later):
            return call, None
        return call, pretend_fit(job, arguments, call.logs, lambda: self._witness.hand_over(job))

    def _measure(self, job: Job, call: Call) -> Call:
        """Time a fit, and then observe it for the judge if that was ordered.

        Timing comes first, while every cache is as cold as the real run finds it.
        """
        job.expect_samples(self._precedent.samples.get(call.number, {}))
        fits_timed = sum(len(line.models) for line in self._lines.values())
        window_s = call_time.window_of(self._order.seconds, fits_timed)
        timed = call_time.time_fit(job, window_s, self._has_read(job))
        if self._order.precedent is None:  # this reads, and the witness then puts the data back
            call = replace(call, samples=job.samples())
        if self._order.observes:
            began = time.monotonic()
            deadline = began + self._order.seconds + _STEPS_TO_OBSERVE * timed.step_s
            self._witness.observe(job, timed.step_s, deadline)
            call = replace(call, observing_s=time.monotonic() - began)
        return replace(call, time=timed.time, logs=timed.logs, on_gpu=job.is_on_gpu())

    def _watch_or_search(self, job: Job, call: Call, line: _CallingLine, later: LaterCalls) -> Call:
        """Run the trials on a script's only fit, or only watch one of several, to weigh them."""
        if line.calls > 1:
            return call
        is_only_fit = call.number == 0 and (not later.fits or self._order.only_fit)
        if self._shares is None and is_only_fit:
            self._shares = {call.line: self._order.seconds}
        search = self._search(job, call.line)
        if self._shares is None:
            search.watch(self._order.seconds)
        elif call.line in self._shares:
            search.run(self._shares.pop(call.line))
        return replace(call, time=search.progress.time, logs=search.progress.logs)

    def _other_call(self, asked: AskedCall, call: Call, later: LaterCalls) -> tuple[Call, Any]:
        """Time `evaluate` or `predict`.

        The script needs every row of a prediction, so only a last `predict` is cut short.
        """
        cut_s = math.inf
        if asked.kind == "evaluate" or self._is_last(later):
            cut_s = call_time.window_of(self._order.seconds) / 2
        result, taken = call_time.time_pass(
            asked.method, asked.model, asked.arguments, cut_s, self.sign_of_life
        )
        found = sites.sites_of(asked.frame, asked.model, {"training": asked.arguments.get("x")})
        return replace(call, time=taken, sites=found), result

    def _job(self, model: Any, arguments: dict[str, Any], origin: Surroundings, runner: Any) -> Job:
        # With the network open, a callback of the user's could log the trials to a tracker.
        runs = is_stock if self._order.allow_network else lambda callback: True
        try:
            return Job(model, arguments, origin, self._order.scratch, runner, runs)
        except Unsupported as why:
            self._end("refused", str(why))

    def _search(self, job: Job, line: int) -> Search:
        def tell(progress: SearchProgress) -> None:
            self._ask(Message("trials", (line, progress)))

        progress = self._ask(Message("progress", line))
        return Search(job, self._order.only, tell, progress, self._order.wants_patch)

    def _shared_logs(self, number: int, own: dict[str, Any]) -> dict[str, Any]:
        """Prefer the first run's figures, since a tuner or the script may choose by them."""
        shared = self._precedent.logs.get(number, {})
        if not own:
            return shared
        return {name: shared.get(name, value) for name, value in own.items()}

    def _has_read(self, job: Job) -> bool:
        """Say whether one of the last few fits had this data, and note that this one has."""
        data = job.users.data("training")
        has_read = any(data is earlier for earlier in self._read_data)
        self._read_data = [*self._read_data[-3:], data]
        return has_read

    def _is_last(self, later: LaterCalls) -> bool:
        has_searched_all = self._shares == {} and not self._order.wants_all_calls
        return not later.places or self._order.only_fit is not None or has_searched_all

    def _end_if_last(self, call: Call, later: LaterCalls) -> None:
        """End the script if no call is left, or if a loop has been counted for long enough."""
        if self._is_last(later):
            self._end("done", None)
        if self._order.precedent is not None:
            has_counted_enough = call.number + 1 == self._precedent.calls
        elif call.kind == "fit" or later.fits:
            has_counted_enough = self._counting_s > max(self._order.seconds / 4, _LEAST_COUNTING_S)
        else:
            has_counted_enough = self._counting_s > _COUNTING_OTHERS_S
        if has_counted_enough:
            self._end("done", "there was no time to count all the calls of a loop")


def _origin(frame: FrameType, model: Any, arguments: dict[str, Any]) -> Surroundings:
    data = {"training": arguments.get("x"), "validation": arguments.get("validation_data")}
    return Surroundings(
        sites.source_of(frame), sites.sites_of(frame, model, data), sites.is_under_main_guard(frame)
    )
