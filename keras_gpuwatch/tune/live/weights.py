"""A model's variables as a fit begins, so that any number of runs can start from them."""

import contextlib
import math
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.backends.keras.layers import every_layer, is_keras, stored_value
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import ignoring

_LARGE_BYTES = 2**16
_NUDGE = 2**-10  # far above rounding, and far below what would change how a model behaves


class StartingWeights:
    """Copies on the host, which JAX cannot donate. Take them once the model is built.

    A step does not change frozen weights, so the large ones are kept in a file and not in memory.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        if hasattr(model.optimizer, "build") and model.trainable_variables:
            with ignoring(Exception):  # its variables then start from zero
                if not _is_built(model.optimizer):
                    model.optimizer.build(model.trainable_variables)
        self._kept = [*self.variables(), *self._of_optimizers()]  # so that no id is used again
        self._values: dict[int, Any] = {}
        self._in_file: dict[int, tuple[int, Any]] = {}  # where each begins, and its type
        self._file: Any = None
        frozen = {id(variable) for variable in _frozen(model)}
        for variable in self._kept:
            value = _on_host(variable)
            if id(variable) in frozen and value.nbytes >= _LARGE_BYTES:
                self._put_in_file(variable, value)
            else:
                self._values[id(variable)] = value

    def variables(self) -> list[Any]:
        """Return the model's own, without those of its metrics."""
        metrics = self._model.metrics
        theirs = {id(found) for metric in metrics for found in getattr(metric, "variables", ())}
        return [variable for variable in self._model.variables if id(variable) not in theirs]

    def value(self, variable: Any) -> Any:
        """Return what a variable started as. One that was made later counts as zeros."""
        if id(variable) in self._values:
            return self._values[id(variable)]
        if id(variable) not in self._in_file:
            return np.zeros_like(_on_host(variable))
        start, dtype = self._in_file[id(variable)]
        value = np.empty(tuple(variable.shape), dtype)
        self._file.seek(start)
        self._file.readinto(value.reshape(-1).view("uint8"))
        return value

    def restore(self, seeds: bool = True, frozen: bool = False) -> None:
        """Put the variables back.

        Args:
            seeds: Without it, random layers go on to new draws.
            frozen: Whether something other than a step may have changed the frozen ones.
        """
        thawed = {id(variable) for variable in self._model.trainable_variables}
        for variable in (*self.variables(), *self._of_optimizers()):
            if id(variable) in self._in_file:
                is_needed = frozen or id(variable) in thawed or _is_lost(variable)
            else:
                is_needed = seeds or not is_seed(variable)
            if is_needed:
                variable.assign(self.value(variable))

    def have_changed(self) -> bool:
        return not all(
            np.array_equal(_on_host(variable), self.value(variable))
            for variable in self.variables()
            if not is_seed(variable)
        )

    def export(self) -> dict[str, list[Any]]:
        """Return the values that are in memory, and not copies of them."""
        groups = self._groups().items()
        return {name: [self.value(variable) for variable in group] for name, group in groups}

    def adopt(self, exported: dict[str, list[Any]]) -> bool:
        """Start from another model's weights. False if the trainable ones have other shapes."""
        adopted = set()
        for name, group in self._groups().items():
            shapes = [tuple(variable.shape) for variable in group]
            if shapes == [value.shape for value in exported[name]]:
                self._values.update(zip(map(id, group), exported[name], strict=True))
                adopted.add(name)
        return "trainable" in adopted

    def nudge(self) -> None:
        """Move each trainable weight to a neighbouring number, as other rounding might."""
        random = np.random.default_rng(0)
        for variable in self._groups()["trainable"]:
            value = self.value(variable)
            if value.dtype.kind == "f":
                toward = value * (2 * random.integers(2, size=value.shape, dtype="uint8"))
                variable.assign(np.nextafter(value, toward.astype(value.dtype)))

    def pretend_training(self, times: int) -> None:
        """Set weights that depend only on the starting ones, and that differ for each `times`."""
        for variable in self._groups()["trainable"]:
            value = self.value(variable)
            variable.assign((value * (1 + times * _NUDGE)).astype(value.dtype))
        for optimizer in optimizers_of(self._model):
            with ignoring(Exception):  # one that accumulates gradients works its count out
                optimizer.iterations.assign_add(1)

    def distance(self) -> float:
        """Return how far the trainable weights have moved."""
        total = 0.0
        for variable in self._groups()["trainable"]:
            gap = (_on_host(variable) - self.value(variable)).astype("float32", copy=False)
            total += float(np.square(gap).sum(dtype="float64"))
        return math.sqrt(total)

    def _put_in_file(self, variable: Any, value: Any) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._in_file[id(variable)] = self._file.tell(), value.dtype
        self._file.write(np.ascontiguousarray(value).reshape(-1).view("uint8"))

    def _groups(self) -> dict[str, list[Any]]:
        trainable = {id(variable) for variable in self._model.trainable_variables}
        groups: dict[str, list[Any]] = {"trainable": [], "seeds": [], "others": []}
        for variable in self.variables():
            if id(variable) not in self._values:
                continue
            if id(variable) in trainable:
                groups["trainable"].append(variable)
            else:
                groups["seeds" if is_seed(variable) else "others"].append(variable)
        return groups

    def _of_optimizers(self) -> Iterator[Any]:
        for optimizer in optimizers_of(self._model):
            if callable(optimizer.variables):  # in older Keras 2
                yield from optimizer.variables()
            else:
                yield from optimizer.variables
            if hasattr(rate := private(optimizer, "_learning_rate", "lr"), "assign"):
                yield rate


def optimizers_of(model: Any) -> list[Any]:
    """Return its optimizer, and any others that it holds, as a GAN does."""
    kinds = "BaseOptimizer", "_BaseOptimizer", "OptimizerV2"
    return [value for value in vars(model).values() if is_keras(value, *kinds)]


def has_read_to_build(model: Any) -> bool:
    """On JAX and torch, a model's first `fit` reads a batch to build its loss."""
    loss = private(model, "_compile_loss")
    return loss is None or bool(loss.built)


@contextlib.contextmanager
def reading_to_build(model: Any) -> Iterator[None]:
    """Have the `fit` inside read that batch again, as the user's own will."""
    loss = private(model, "_compile_loss")
    overridden = {"built": False, "build": lambda *_: setattr(loss, "built", True)}
    vars(loss).update(overridden if loss.built else {})
    try:
        yield
    finally:
        if vars(loss).pop("build", None):
            loss.built = True


def _is_built(optimizer: Any) -> bool:
    return bool(private(optimizer, "built", "_built"))


def is_seed(variable: Any) -> bool:
    return "seed_generator" in str(getattr(variable, "path", ""))


def _frozen(model: Any) -> list[Any]:
    """Return the weights of layers that are frozen, and that keep no state from batch to batch."""
    layers = every_layer(model)
    if any(getattr(layer, "stateful", False) for layer in layers):
        return []
    trainable = {id(variable) for variable in model.trainable_variables}
    frozen = (layer for layer in layers if layer.built and not layer.trainable)
    return [weight for layer in frozen for weight in layer.weights if id(weight) not in trainable]


def _is_lost(variable: Any) -> bool:
    """Whether a step that failed on JAX has left it without a value."""
    value = stored_value(variable)
    return value is None or (hasattr(value, "is_deleted") and value.is_deleted())


def _on_host(variable: Any) -> Any:
    return np.array(variable.numpy())
