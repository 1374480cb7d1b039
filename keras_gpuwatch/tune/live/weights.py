"""A model's variables as a fit begins, so that any number of runs can start from them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import ignoring


class StartingWeights:
    """Copies on the host, which JAX cannot donate. Take them once the model is built."""

    def __init__(self, model: Any) -> None:
        self._model = model
        if hasattr(model.optimizer, "build") and model.trainable_variables:
            with ignoring(Exception):  # its variables then start from zero
                model.optimizer.build(model.trainable_variables) if not _is_built(
                    model.optimizer
                ) else None
        self._values = {id(one): _on_host(one) for one in (*self._own(), *self._of_optimizers())}
        self._kept = [*self._own(), *self._of_optimizers()]  # so that no id is used again

    def restore(self, seeds: bool = True) -> None:
        """Without `seeds`, random layers go on to new draws."""
        for variable in (*self._own(), *self._of_optimizers()):
            if id(variable) not in self._values:
                variable.assign(np.zeros_like(_on_host(variable)))
            elif seeds or not _is_seed(variable):
                variable.assign(self._values[id(variable)])

    def export(self) -> dict[str, list[Any]]:
        groups = self._groups().items()
        return {name: [self._values[id(one)] for one in group] for name, group in groups}

    def adopt(self, exported: dict[str, list[Any]]) -> bool:
        """Start from another model's weights. False if the trainable ones have other shapes."""
        adopted = set()
        for name, group in self._groups().items():
            if [tuple(one.shape) for one in group] == [value.shape for value in exported[name]]:
                self._values.update(zip(map(id, group), exported[name], strict=True))
                adopted.add(name)
        return "trainable" in adopted

    def statistics(self) -> tuple[tuple[int, float, float], ...]:
        values = (value.astype("float64") for value in self.export()["trainable"])
        return tuple((one.size, float(one.mean()), float(one.std())) for one in values)

    def distance(self) -> float:
        """How far the trainable weights have moved."""
        group = self._groups()["trainable"]
        gaps = (_on_host(one).astype("float64") - self._values[id(one)] for one in group)
        return float(np.sqrt(sum(np.square(gap).sum() for gap in gaps)))

    def _groups(self) -> dict[str, list[Any]]:
        trainable = {id(one) for one in self._model.trainable_variables}
        known = [one for one in self._own() if id(one) in self._values]
        return {
            "trainable": [one for one in known if id(one) in trainable],
            "seeds": [one for one in known if _is_seed(one)],
            "others": [one for one in known if id(one) not in trainable and not _is_seed(one)],
        }

    def _own(self) -> list[Any]:
        metrics = {
            id(one) for metric in self._model.metrics for one in getattr(metric, "variables", ())
        }
        return [one for one in self._model.variables if id(one) not in metrics]

    def _of_optimizers(self) -> Iterator[Any]:
        kinds = "BaseOptimizer", "_BaseOptimizer", "OptimizerV2"
        for optimizer in (one for one in vars(self._model).values() if is_keras(one, *kinds)):
            yield from (
                optimizer.variables() if callable(optimizer.variables) else optimizer.variables
            )
            if hasattr(rate := private(optimizer, "_learning_rate", "lr"), "assign"):
                yield rate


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


def _is_seed(variable: Any) -> bool:
    return "seed_generator" in str(getattr(variable, "path", ""))


def _on_host(variable: Any) -> Any:
    return np.array(variable.numpy())
