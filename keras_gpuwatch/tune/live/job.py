"""The user's fit, ready to be run in other ways, and what one full epoch of it would take."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from keras_gpuwatch.backends.devices import look
from keras_gpuwatch.backends.keras.call import members_of
from keras_gpuwatch.backends.keras.layers import every_layer
from keras_gpuwatch.backends.keras.loaders import describe_loader
from keras_gpuwatch.backends.keras.model import is_keras2, keras_of
from keras_gpuwatch.backends.private import why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.backends.registry import adapter_for, devices_for
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.measure.step import leaves, samples_in, shapes_of
from keras_gpuwatch.record.changes import Change, Data, ModelChange, ReadyBatches
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.source import Sites, Source
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.callbacks import Callbacks
from keras_gpuwatch.tune.live.changed import changed
from keras_gpuwatch.tune.live.clock import Epoch, EpochPart
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.loop_runner import LoopRunner
from keras_gpuwatch.tune.live.object_state import ObjectState
from keras_gpuwatch.tune.live.remembered import Remembered
from keras_gpuwatch.tune.live.variants import CannotApply, Variant
from keras_gpuwatch.tune.live.weights import StartingWeights, has_read_to_build
from keras_gpuwatch.tune.observe.sketch import on_host
from keras_gpuwatch.watch.attach import Member

FEW_BATCHES = 4  # that stand for all, in a full cache or in `ready_batches`
NOMINAL_STEPS = 1000  # for an epoch whose length cannot be known


class Failed(Exception):
    """A trial ran, and its result cannot be used. The message is a clause that says why."""


class Unsupported(ValueError):
    """This fit cannot be tried at all. The message is a clause that says why."""


@dataclass(frozen=True)
class Surroundings:
    """What is known of the call from outside it."""

    source: Source
    sites: Sites
    can_spawn: bool = False  # whether a spawned worker would stop short of the fit


class Job:
    """One call of `fit`, or one hand-written loop, with the state that it starts from.

    Args:
        arguments: Those of `fit`, by name. For a hand-written loop, only `x`.
        make_runner: Takes what copies the callbacks.
        runs: Says which of the user's callbacks may run.
        must_copy: Whether to refuse a pipeline that has state, if it cannot be copied.

    Attributes:
        users: The fit as the user set it up, on their own objects.
        epochs: How many it plans to run, without those before its `initial_epoch`.
    """

    def __init__(
        self,
        model: Any,
        arguments: dict[str, Any],
        origin: Surroundings,
        scratch: str,
        make_runner: Callable[[Callbacks], FitRunner | LoopRunner],
        runs: Callable[[Any], bool],
        must_copy: bool = False,
    ) -> None:
        _refuse_unsupported(model)
        given: dict[str, Any] = {
            name: Remembered(value) if _is_read_once(value) else value
            for name, value in arguments.items()
        }
        epochs = given.pop("epochs", None)
        initial_epoch = given.pop("initial_epoch", 0)
        callbacks = _listed_callbacks(given.pop("callbacks", None))
        watchers = [callback for callback in callbacks if isinstance(callback, Member)]
        self._must_copy = must_copy
        self.model, self.origin, self.scratch = model, origin, scratch
        self.epochs: int | None = epochs and epochs - initial_epoch
        self.validation_freq = given.pop("validation_freq", 1)
        self.log_dir = watchers[0].plan().log_dirs[0] if watchers else None
        self.all_callbacks = [callback for callback in callbacks if callback not in watchers]
        self.users = FitSetup(given, tuple(filter(runs, self.all_callbacks)))
        self.callbacks = Callbacks(scratch, epochs)
        self.runner = make_runner(self.callbacks)
        self.adapter = adapter_for(model, float)
        self.reads_to_build = not self.runner.is_loop and not has_read_to_build(model)
        self._steps: dict[Data, int] = {}  # the user's, for a setup that cannot tell its own
        self._expected_steps: dict[Data, int] = {}
        self._first_batches: dict[Data, list[Any]] = {}
        self.weights = None if self.runner.is_loop else self._starting_weights()
        loaded = [self.users.data(which) for which in self.users.parts]
        roots = [data for data in loaded if not fit_setup.is_arrays(data)]
        for which in self.users.parts:
            if steps := self.steps(self.users, which):
                self._steps[which] = steps
        self.objects = ObjectState([*roots, *self.users.callbacks], skip=[model])

    def setup(self, changes: Sequence[Change] = ()) -> FitSetup:
        """Return the fit with those changes, on a copy of its data wherever one can be made."""
        try:
            setup = changed(self.users, changes, self.scratch)
        except CannotApply:
            if self._needs_copy(changes):
                raise
            setup = self._on_users_data(changes)
        return self.with_ready_batches(setup) if ReadyBatches() in changes else setup

    def _needs_copy(self, changes: Sequence[Change]) -> bool:
        """Say whether the changes cannot be measured on the user's own pipeline."""
        if not all(isinstance(change, (ModelChange, ReadyBatches)) for change in changes):
            return True
        stages = self.loader(self.users, "training").stages
        has_state = any(stage.kind in ("Shuffle", "Cache") or stage.is_random for stage in stages)
        return self._must_copy and has_state

    def _on_users_data(self, changes: Sequence[Change]) -> FitSetup:
        """Return a setup with those changes to the model, on a pipeline that cannot be copied."""
        given = self.users.arguments
        data = {name: given[name] for name in ("x", "validation_data") if name in given}
        without_data = self.users.with_arguments(**dict.fromkeys(data))
        return changed(without_data, changes, self.scratch).with_arguments(**data)

    def with_ready_batches(self, setup: FitSetup, steps: int | None = None) -> FitSetup:
        """Return it with training data that costs nothing: a few batches, over and over."""
        batches = self.first_batches("training")
        steps = steps or self.steps(setup, "training")
        if not batches:
            raise CannotApply("the data has run out")
        if self.runner.is_loop:
            ready = batches * math.ceil((steps or NOMINAL_STEPS) / len(batches))
            return setup.with_data("training", ready).with_step_limit("training", steps)
        on_tensorflow = self.adapter.name == "tensorflow"
        ready = fit_setup.replayed(
            self.model, batches, steps or fit_setup.MANY_STEPS, on_tensorflow
        )
        others = dict.fromkeys(("y", "sample_weight", "class_weight", "batch_size"))
        return setup.with_data("training", ready, shuffle=False, **others).with_step_limit(
            "training", None
        )

    def variant(self, changes: Sequence[Change]) -> Variant:
        return changed(FitSetup({}), changes, self.scratch).variant

    @property
    def may_stop_early(self) -> bool:
        """Whether it has an `EarlyStopping`, or a callback that is made like one."""
        return any(hasattr(callback, "stopped_epoch") for callback in self.all_callbacks)

    def notes(self) -> tuple[str, ...]:
        """Say which callbacks are missing from the timings, and why."""
        notes = []
        unrun = [
            callback for callback in self.all_callbacks if callback not in self.users.callbacks
        ]
        if names := [type(callback).__name__ for callback in unrun]:
            notes.append(f"{listed(names)} did not run here, so the timings leave that out.")
        for name, error in self.callbacks.failed.items():
            notes.append(
                f"The callback `{name}` failed, so the timings go on without it ({error:.200})."
            )
        return tuple(notes)

    def loader(self, setup: FitSetup, which: Data) -> Loader:
        data = setup.data(which)
        data = data.source if isinstance(data, Remembered) else data
        return describe_loader(data, {} if self.runner.is_loop else {"x": None}, self.adapter.name)

    def first_batches(self, which: Data) -> list[Any]:
        """Return a few batches as the model gets them. They are read once."""
        if which not in self._first_batches:
            found: dict[Data, list[Any]] = {"training": [], "validation": []}

            def keep(part: Data, batch: Any) -> bool:
                found[part].append(batch if self.runner.is_loop else on_host(batch))
                return len(found[part]) >= FEW_BATCHES

            self.runner.read(self.setup(), 1, keep, lambda: None)
            self._first_batches = found
        return self._first_batches[which]

    def steps(self, setup: FitSetup, which: Data) -> int | None:
        """Return the steps of a full epoch's training or validation, if they can be known."""
        limit, length = setup.step_limit(which), setup.batches(which)
        if length == fit_setup.MANY_STEPS:  # ready batches that stand for an unknown length
            length = None
        if limit and limit > 0:
            if not is_keras2(self.model):  # Keras 3 runs the last execution in full
                each = setup.variant.steps_per_execution or self.adapter.spe
                limit = math.ceil(limit / each) * each
            return int(min(limit, length or limit))
        if length or which not in self._steps:
            return length or None
        factor = setup.batch_factor if which == "training" else 1
        return math.ceil(self._steps[which] / factor)

    def samples(self) -> dict[Data, int]:
        """Return about how many an epoch has, of each data whose length is known."""
        lengths = {which: self.steps(self.users, which) for which in self.users.parts}
        return {which: steps * self.batch_size(which) for which, steps in lengths.items() if steps}

    def expect_samples(self, samples: dict[Data, int]) -> None:
        """Take another version's lengths for data that cannot tell its own, as after `unbatch`."""
        for which in self.users.parts:
            if which in samples and not self.steps(self.users, which):
                self._expected_steps[which] = math.ceil(samples[which] / self.batch_size(which))

    def steps_to_time(self, setup: FitSetup, which: Data) -> int | None:
        """Return the steps to scale an epoch to. The judge takes only those that were seen."""
        return self.steps(setup, which) or self._expected_steps.get(which)

    def full_s(self, setup: FitSetup, epoch: Epoch) -> float:
        """Return what that epoch would have taken uncut, with its share of validation."""
        training_s, validation_s = self.parts_s(setup, epoch)
        return training_s + validation_s

    def as_later_epochs(self, epochs: list[Epoch]) -> list[Epoch]:
        """Make a short run's epochs stand for those in the middle of a fit.

        With `steps_per_epoch`, the real fit goes on with one iterator. Only its first epoch waits
        for that to start, as for a shuffle's buffer to fill, but each short run has done so.
        """
        limit = self.users.step_limit("training")
        if not epochs or not limit or limit == self.users.batches("training"):
            return epochs
        first, *others = epochs
        if first.training.steps <= first.training.each:
            return epochs
        return [replace(first, seconds=first.seconds - first.training.starting_s), *others]

    def parts_s(self, setup: FitSetup, epoch: Epoch) -> tuple[float, float]:
        """Return what its training and its share of validation would have taken uncut."""
        validated_s = epoch.validation.seconds
        training_s = epoch.seconds - validated_s + self._rest_s(setup, "training", epoch.training)
        if "validation" not in setup.parts:
            return training_s, 0.0
        validated_s += self._rest_s(setup, "validation", epoch.validation)
        if isinstance(self.validation_freq, int):
            return training_s, validated_s / self.validation_freq
        return training_s, validated_s * len(self.validation_freq) / (self.epochs or 1)

    def _rest_s(self, setup: FitSetup, which: Data, part: EpochPart) -> float:
        """Return the time of the steps that were cut. A part that ran whole shows its length."""
        if part.step_s is None and part.steps and not self.steps(setup, which):
            self._steps[which] = max(part.steps - 1, 1) * setup.batch_factor
        nominal = NOMINAL_STEPS // setup.batch_factor if which == "training" else 0
        return part.rest_s(self.steps_to_time(setup, which) or nominal)

    def pass_steps(self) -> float | None:
        """Return the steps in one pass over the training data, where that is known."""
        from keras_gpuwatch.tune.observe.streams import pass_steps

        return pass_steps(self.loader(self.users, "training"))

    def is_on_gpu(self) -> bool:
        devices = devices_for(self.adapter.name)
        placement = devices and look(devices, self.model, stepped=True)
        return bool(placement and placement.on_gpu)

    def restore_weights(self) -> None:
        if self.weights is not None:
            self.weights.restore()

    def put_back(self, keeping: Sequence[Change]) -> None:
        """After a trial, undo weights that it may have ruined, and free what it compiled."""
        self.restore_weights()
        if isinstance(self.runner, FitRunner):
            self.runner.variants.forget({self.variant(()), self.variant(keeping)})

    def batch_size(self, which: Data) -> int:
        batches = self.first_batches(which)
        if not batches:
            return 1
        return samples_in(shapes_of(batches[0])) or 1

    def _starting_weights(self) -> StartingWeights:
        # A model can call itself built while layers inside it still wait for their first batch.
        is_built = all(layer.built for layer in every_layer(self.model))
        if not is_built and (batches := self.first_batches("training")):
            inputs = batches[0][0] if isinstance(batches[0], (tuple, list)) else batches[0]
            with ignoring(Exception):  # a model with only a `train_step` has parts that are built
                self.model(inputs, training=False)
        return StartingWeights(self.model)


def _listed_callbacks(given: Any) -> list[Any]:
    """Return `fit`'s callbacks, which may be one, a list of them, or a `CallbackList`."""
    if hasattr(given, "callbacks"):
        return list(members_of(given))
    return list(leaves(given or []))


def _is_read_once(data: Any) -> bool:
    """Say whether data is used up by reading. `flow_from_directory`'s iterator has an index."""
    return isinstance(data, Iterator) and not fit_setup.is_indexed(data)


def clause_of(error: Exception) -> str:
    """Return an error as a part of a sentence. One that is not ours keeps its class."""
    text = " ".join(str(error).split()).rstrip(".")
    is_ours = isinstance(error, (Refused, CannotApply, Failed))
    return text if is_ours else f"{type(error).__name__}: {text:.300}"


def _refuse_unsupported(model: Any) -> None:
    adapter, spread = adapter_for(model, float), getattr(keras_of(model), "distribution", None)
    if adapter.worker().size > 1 or adapter.replicas() > 1 or (spread and spread.distribution()):
        raise Unsupported("this training is distributed, and trials run on one device only.")
    if reason := why_off(Feature.TRYING):
        raise Unsupported(reason)


def fit_runner(
    model: Any, fit: Any, on_step: Callable[[], None]
) -> Callable[[Callbacks], FitRunner]:
    return lambda callbacks: FitRunner(model, fit, callbacks, on_step)
