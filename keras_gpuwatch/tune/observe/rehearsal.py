"""Takes a callback through all of a fit's epochs with no training, and sees what it acts on.

The figures that it is given improve at first and then get worse, so that most of its branches run.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from keras_gpuwatch.backends.keras.call import with_batch_hooks
from keras_gpuwatch.backends.keras.layers import every_layer
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.observation import Conduct
from keras_gpuwatch.tune.live.callbacks import BATCH_HOOKS, Callbacks
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.observe.fit_settings import callback_reach, learning_rate, step_reach
from keras_gpuwatch.tune.observe.reach import Reach
from keras_gpuwatch.tune.observe.replay import sources_of
from keras_gpuwatch.tune.observe.source import (
    Outline,
    acting_lines,
    branches_within_a_line,
    outline_of,
)

_SECONDS = 0.7  # for each callback, after which only the first epochs and the last are gone through
_IMPROVING_EPOCHS = 2
_UNTOUCHED = 0.0  # for `stop_training`: it is false, and yet no `False` that a callback set
_QUICK_LOOK_S = 0.003
# Setting one of these steers training even where the value happens to be the one that it had.
_STEERING = frozenset({"stop_training", "learning_rate", "lr", "trainable"})
_ASSIGNING = frozenset({"assign", "assign_add", "assign_sub", "set_value", "load_weights"})
_SEEING_THE_MODEL = frozenset({"evaluate", "predict", "iterations", "history", "time", "random"})


def rehearse(job: Job, callback: Any, first_epoch: int = 0) -> Conduct:
    """Return what one of the user's callbacks does, and put back all that it changed."""
    assert job.weights is not None
    if callback not in job.users.callbacks:  # it may not be run here
        reach = callback_reach(job.model, callback)
        return Conduct(may_change=frozenset({"model", *_data_within_reach(job, reach)}))
    job.objects.restore()
    job.weights.restore()
    try:
        with _attributes_kept(job.model):
            return _Rehearsal(job, callback).run(first_epoch)
    finally:
        job.model.stop_training = False
        job.objects.restore()
        job.weights.restore(frozen=True)


class _Figures(dict[str, float]):
    """Logs that have any figure that is asked for, and that note whether one was."""

    was_read = False
    loss = 1.0

    def __missing__(self, name: str) -> float:
        return self.loss if "loss" in name or "error" in name else 1 - self.loss / 2

    def __getitem__(self, name: str) -> float:
        self.was_read = True
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> float:
        return self[name]


class _Rehearsal:
    """Runs a copy of one callback, and notes which of the user's lines ran."""

    def __init__(self, job: Job, callback: Any) -> None:
        self._job, self._model = job, job.model
        self._copier = Callbacks(job.scratch, None)
        self._callback = self._copier.copies([callback])[0]
        self._reach = callback_reach(job.model, callback)
        self._steps = job.steps(job.users, "training")
        self._hooks_batches = bool(with_batch_hooks([callback], *BATCH_HOOKS))
        self._deadline = time.monotonic() + _SECONDS
        self._files = {function.__code__.co_filename for function in self._reach.functions}
        self._lines_run: set[tuple[str, int]] = set()
        self._changes: set[str] = set()
        self._given: list[_Figures] = []
        self._is_whole = True
        began = time.monotonic()
        self._start = self._look()
        self._looks_often = time.monotonic() - began < _QUICK_LOOK_S

    def run(self, first_epoch: int) -> Conduct:
        model, epochs = self._model, self._job.epochs or 1
        vars(model)["stop_training"] = _UNTOUCHED
        self._callback.set_model(model)
        self._callback.set_params(
            {"verbose": 0, "epochs": first_epoch + epochs, "steps": self._steps}
        )
        first_rate = learning_rate(model.optimizer)
        rates = []
        stops_after = None
        self._call("on_train_begin", {})
        for count in range(epochs):
            if _IMPROVING_EPOCHS < count < epochs - 1 and time.monotonic() > self._deadline:
                self._is_whole = False
                continue
            self._call("on_epoch_begin", first_epoch + count, {})
            if self._is_whole:
                rates.append(learning_rate(model.optimizer))
            self._finish_epoch(first_epoch + count, self._logs(count))
            if model.stop_training:
                stops_after = count + 1
                break
        with self._marked_weights():
            self._call("on_train_end", self._logs(epochs))
        return self._conduct(first_rate, rates, stops_after)

    def _finish_epoch(self, epoch: int, logs: _Figures) -> None:
        with self._marked_weights():
            if self._hooks_batches:
                self._take_steps(logs)
            if "validation" in self._job.users.parts:
                self._call("on_test_begin", {})
                self._call("on_test_batch_begin", 0, {})
                self._call("on_test_batch_end", 0, logs)
                self._call("on_test_end", logs)
            self._call("on_epoch_end", epoch, logs)
        if self._looks_often or len(self._given) <= _IMPROVING_EPOCHS:
            self._note_changes()

    def _take_steps(self, logs: _Figures) -> None:
        for step in range(self._steps or 1):
            if step > 1 and time.monotonic() > self._deadline:
                self._is_whole = False
                return
            self._call("on_train_batch_begin", step, {})
            self._call("on_train_batch_end", step, logs)

    def _conduct(self, first_rate: float, rates: list[float], stops_after: int | None) -> Conduct:
        assert self._job.weights is not None
        self._note_changes()
        if self._job.weights.have_changed():
            self._changes.add("model")
        if learning_rate(self._model.optimizer) != first_rate:
            rates.append(learning_rate(self._model.optimizer))
        outlines = _outlines(self._reach)
        stored = {name for outline in outlines for name in outline.stored}
        named = {name for outline in outlines for name in outline.attributes}
        has_run_all = not self._copier.failed and all(map(self._has_run, self._hooks_code()))
        may_change: set[str] = set()
        has_set_stop = self._model.stop_training is not _UNTOUCHED
        if not has_run_all or has_set_stop or stored & _STEERING or named & _ASSIGNING:
            may_change.add("model")
        if not (has_run_all and self._is_whole):
            may_change.update(_data_within_reach(self._job, self._reach))
        reads_figures = any(logs.was_read for logs in self._given) or named & _SEEING_THE_MODEL
        is_certain = has_run_all and self._is_whole and not (reads_figures or self._hooks_batches)
        return Conduct(
            tuple(rates) if set(rates) != {first_rate} else (),
            stops_after,
            frozenset(self._changes),
            frozenset(may_change),
            is_certain,
        )

    def _hooks_code(self) -> list[Any]:
        """Return the user's code in it, apart from what made it and what belongs to the data."""
        of_data = {f for reach in _data_reaches(self._job).values() for f in reach.functions}
        functions = [f for f in self._reach.functions if f not in of_data]
        return [f.__code__ for f in functions if f.__name__ not in ("__init__", "get_config")]

    def _has_run(self, code: Any) -> bool:
        """Whether all that the function can do was seen."""
        return not branches_within_a_line(code) and all(
            any((code.co_filename, line) in self._lines_run for line in lines)
            for lines in acting_lines(code)
        )

    def _logs(self, count: int) -> _Figures:
        logs = _Figures()
        logs.loss = 0.5 + 0.4 * abs(count - _IMPROVING_EPOCHS + 1) / (count + 1)
        names = ["loss", *(name for name in self._model.metrics_names if name != "compile_metrics")]
        if "validation" in self._job.users.parts:
            names += [f"val_{name}" for name in names]
        logs.update({name: logs.__missing__(name) for name in names})
        self._given.append(logs)
        return logs

    def _call(self, hook: str, *arguments: Any) -> None:
        earlier = sys.gettrace()
        sys.settrace(self._trace)
        try:
            getattr(self._callback, hook)(*arguments)
        finally:
            sys.settrace(earlier)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename not in self._files:
            return None
        self._lines_run.add((frame.f_code.co_filename, frame.f_lineno))
        return self._trace

    @contextlib.contextmanager
    def _marked_weights(self) -> Iterator[None]:
        """Give one weight a new value, so that loading or averaging weights shows as a change."""
        variable = min(
            self._model.trainable_variables, key=lambda v: np.prod(v.shape), default=None
        )
        if variable is None:
            yield
            return
        value = np.array(variable.numpy())
        marked = (value + len(self._given) / 1024).astype(value.dtype)
        variable.assign(marked)
        yield
        if not np.array_equal(variable.numpy(), marked):
            self._changes.add("model")
        variable.assign(value)

    def _look(self) -> dict[str, Any]:
        """Return what stands for the model and for each part of the data, as they are now."""
        state: dict[str, Any] = {
            which: reach.code for which, reach in _data_reaches(self._job).items()
        }
        optimizer = self._model.optimizer
        plain = {
            name: value
            for name, value in vars(optimizer).items()
            if isinstance(value, (int, float, str))
        }
        state["model"] = step_reach(self._model, is_quick=True).code, id(optimizer), plain
        return state

    def _note_changes(self) -> None:
        self._changes |= {name for name, now in self._look().items() if now != self._start[name]}


def _data_reaches(job: Job) -> dict[Data, Reach]:
    return {
        which: Reach(sources_of(job.users, which), [job.model], is_quick=True)
        for which in job.users.parts
    }


def _data_within_reach(job: Job, reach: Reach) -> list[Data]:
    """Return the data that shares an object with a callback, or reads a global that it sets."""
    stored = {name for outline in _outlines(reach) for name in outline.stored}
    return [
        which
        for which, of_data in _data_reaches(job).items()
        if of_data.held & reach.held or of_data.read_globals & stored
    ]


def _outlines(reach: Reach) -> list[Outline]:
    codes = [function.__code__ for function in reach.functions]
    return [outline_of(code, code.co_filename) for code in codes]


@contextlib.contextmanager
def _attributes_kept(model: Any) -> Iterator[None]:
    """Undo what a callback sets on the model, as by unfreezing a layer or compiling again."""
    owners = [*every_layer(model), model.optimizer]
    saved = [dict(vars(owner)) for owner in owners]
    flags = [(variable, variable.trainable) for variable in model.variables]
    try:
        yield
    finally:
        for owner, fields in zip(owners, saved, strict=True):
            vars(owner).update(fields)
        for variable, was_trainable in flags:
            if variable.trainable != was_trainable:
                with ignoring(AttributeError):
                    variable.trainable = was_trainable
