"""Runs a model as if it had been compiled or built another way, and puts it back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from keras_gpuwatch.backends.keras.layers import every_layer
from keras_gpuwatch.backends.keras.model import is_keras2, keras_of, last_layers
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.backends.private import private, private_module, why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.tune.live.kept_readers import KeptReaders

_FUNCTIONS = ("train_function", "test_function")


class Variant(NamedTuple):
    """Another way to run a model. None and False leave it as it is."""

    compiled: bool = False  # not eagerly, and with XLA or `torch.compile` if `jit_compile`
    jit_compile: bool = False
    steps_per_execution: int | None = None
    policy: str | None = None
    readers: KeptReaders | None = None  # other code for the user's loader

    @property
    def of_model(self) -> "Variant":
        """Without what leaves the model's compiled functions as they are."""
        return self._replace(readers=None)


class CannotApply(Exception):
    """A change cannot be made to these objects. The message is a clause that says why."""


def stop_validating(model: Any, stops: bool) -> None:
    """Have validation end after this step. Keras 2 must be told again once it has."""
    if handler := private(model, "_eval_data_handler"):
        vars(handler)["_insufficient_data"] = stops
    vars(model)["stop_evaluating"] = stops


class Variants:
    """Gives each variant its own train and test functions, and leaves the model's alone."""

    def __init__(self, model: Any) -> None:
        self._model, self._keras2 = model, is_keras2(model)
        self._functions: dict[Variant, dict[str, Any]] = {}
        self._scaler: Any = None

    @contextlib.contextmanager
    def with_models_functions(self) -> Iterator[None]:
        """Use what earlier fits compiled, and leave what is compiled here, as a real fit does."""
        self._functions[Variant()] = {name: getattr(self._model, name) for name in _FUNCTIONS}
        yield
        with self.use(Variant()):
            compiled = {name: getattr(self._model, name) for name in _FUNCTIONS}
        vars(self._model).update(compiled)

    @contextlib.contextmanager
    def use(self, variant: Variant) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            overrides = Overrides()
            undo.callback(overrides.remove)
            if variant.policy:
                self._set_policy(variant.policy, overrides)
            self._compile_as(variant, overrides, undo)
            if variant.readers:
                undo.enter_context(variant.readers.in_use())
            with self._own_functions(self._functions.setdefault(variant.of_model, {})):
                yield

    @contextlib.contextmanager
    def only_reading(self, variant: Variant, read: Callable[[Any, bool], None]) -> Iterator[None]:
        """Have `fit` compute nothing, and give `read` each batch and whether it is training's."""
        model, overrides = self._model, Overrides()
        backend = keras_of(model).backend
        logs = {"read": (backend.constant if self._keras2 else keras_of(model).ops.array)(0.0)}

        def step(is_training: bool) -> Callable[..., Any]:
            def reading(*arguments: Any) -> Any:
                read(arguments[-1], is_training)
                return (logs, arguments[0]) if len(arguments) > 1 else logs  # JAX passes its state

            return reading

        with contextlib.ExitStack() as undo:
            undo.callback(overrides.remove)
            self._compile_as(
                Variant(steps_per_execution=variant.steps_per_execution), overrides, undo
            )
            if variant.readers:
                undo.enter_context(variant.readers.in_use())
            overrides.set(model, "_run_eagerly", True)
            overrides.set(model, "_jit_compile", False)
            overrides.set(model, "train_step", step(is_training=True))
            overrides.set(model, "test_step", step(is_training=False))
            with self._own_functions({}):
                yield

    def forget(self, keep: set[Variant]) -> None:
        """Free what the other variants hold."""
        kept = {variant.of_model for variant in keep}
        self._functions = {key: value for key, value in self._functions.items() if key in kept}
        self._scaler = None

    @contextlib.contextmanager
    def _own_functions(self, functions: dict[str, Any]) -> Iterator[None]:
        fields = vars(self._model)
        users = {name: fields.get(name) for name in _FUNCTIONS}
        fields.update({name: functions.get(name) for name in _FUNCTIONS})
        try:
            yield
        finally:
            functions.update({name: fields.get(name) for name in _FUNCTIONS})
            fields.update(users)
            for name in ("_eval_data_handler", "_eval_epoch_iterator"):  # left if the fit raised
                fields.pop(name, None)

    def _compile_as(self, variant: Variant, overrides: Overrides, undo: Any) -> None:
        model = self._model
        if (variant.compiled or variant.policy) and (reason := why_off(Feature.MODEL_TRIALS)):
            raise CannotApply(reason)
        if variant.compiled:
            overrides.set(model, "_run_eagerly", False)
            overrides.set(model, "_jit_compile", variant.jit_compile)
            if model.run_eagerly:
                raise CannotApply("the model still runs eagerly")
        if variant.jit_compile:
            trainer = None if self._keras2 else private_module("keras.src.trainers.trainer")
            if trainer is not None and not trainer.model_supports_jit(model):
                raise CannotApply("Keras would ignore `jit_compile=True` for this model")
        if variant.steps_per_execution and self._keras2:
            count = private(model, "_steps_per_execution")
            undo.callback(count.assign, int(count.numpy()))
            count.assign(variant.steps_per_execution)
        elif variant.steps_per_execution:
            overrides.set(model, "steps_per_execution", variant.steps_per_execution)

    def _set_policy(self, name: str, overrides: Overrides) -> None:
        model, keras = self._model, keras_of(self._model)
        if self._keras2:
            raise CannotApply("Keras 2 needs the model built anew for that")
        policy = keras.DTypePolicy(name)
        kept = [model, *(inner for last in last_layers(model) for inner in every_layer(last))]
        changed = [
            layer
            for layer in every_layer(model)
            if layer.dtype_policy.name == "float32" and not any(layer is other for other in kept)
        ]
        for layer in changed:
            overrides.set(layer, "_dtype_policy", policy)
        if not any(
            layer.compute_dtype == policy.compute_dtype for layer in changed if layer.weights
        ):
            raise CannotApply("no layer with weights, apart from the last, is in float32")
        # To JAX these are new functions, so it traces them anew and keeps that from the model's.
        for step in ("train_step", "test_step"):
            overrides.wrap(model, step, lambda own, *args, **kwargs: own(*args, **kwargs))
        if name == "mixed_float16":  # as `compile` would
            self._scale_loss(overrides)

    def _scale_loss(self, overrides: Overrides) -> None:
        """Wrap the model's own optimizer, since a second one's slots might not fit beside its."""
        model, optimizer = self._model, self._model.optimizer
        scaler = keras_of(model).optimizers.LossScaleOptimizer
        if isinstance(optimizer, scaler):
            return
        overrides.set(optimizer, "loss_scale_factor", None)
        if optimizer.built:
            overrides.set(optimizer, "build", lambda variables: None)
        self._scaler = self._scaler or scaler(optimizer)
        overrides.set(model, "optimizer", self._scaler)
