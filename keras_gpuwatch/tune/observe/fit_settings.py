"""What a fit is set up to do, including all that acts later than a few steps could show."""

import collections
import dis
import hashlib
import inspect
import math
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from keras_gpuwatch.backends.keras.call import with_batch_hooks
from keras_gpuwatch.backends.keras.layers import every_layer, is_keras
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.tune.judge.judge import AUGMENTATION
from keras_gpuwatch.tune.live.callbacks import BATCH_HOOKS, is_stock, only_writes
from keras_gpuwatch.tune.live.job import Job

# Early losses show these only faintly, through the noise of their random draws, or not at all.
_OF_LAYERS = re.compile(
    r"rate|.*dropout|stddev|.*factor|mode|momentum|.*_regularizer|.*_constraint"
)
_ONLY_SPEED = {"name", "jit_compile", "is_legacy_optimizer", "verbose", "schedule", "learning_rate"}
_STEERING_STORES = {"stop_training", "learning_rate", "lr", "trainable"}
_STEERING_CALLS = {"assign", "assign_add", "assign_sub", "set_value", "set_weights", "load_weights"}


def settings_of(job: Job, callbacks: list[Any]) -> dict[str, str]:
    model = job.model
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    layers = [layer for layer in every_layer(model) if not is_keras(layer, "Model")]
    stock = [one for one in callbacks if is_stock(one) and not only_writes(one)]
    steering = [one for one in stock if hasattr(one, "monitor") or hasattr(one, "schedule")]
    found = {
        "the number of epochs": job.epochs,
        "`validation_freq`": job.validation_freq if "validation" in job.users.parts else None,
        "the dtype policy": sorted({layer.dtype_policy.name for layer in layers if layer.weights}),
        "the trainable weights": _sizes([tuple(one.shape) for one in model.trainable_variables]),
        "the optimizer": type(optimizer).__name__,
        "the learning rate": _rates(optimizer),
        "the callbacks that steer training": sorted(type(one).__name__ for one in steering)
        or "none",
    }
    with ignoring(Exception):  # a schedule of the user's own may have no config
        config = optimizer.get_config().items()
        found |= {f"the optimizer's `{key}`": v for key, v in config if key not in _ONLY_SPEED}
    for callback in steering:
        for key in inspect.signature(type(callback)).parameters.keys() - _ONLY_SPEED:
            found[f"`{key}` of `{type(callback).__name__}`"] = getattr(callback, key, None)
        if hasattr(callback, "schedule"):
            found["the learning rate by epoch"] = _scheduled(callback, optimizer, job.epochs or 1)
    seen: collections.Counter[str] = collections.Counter()
    for layer in (*layers, *job.objects.layers):
        kind = type(layer).__name__
        seen[kind] += 1
        with ignoring(Exception):
            for key, value in layer.get_config().items():
                if _OF_LAYERS.fullmatch(key):
                    found[f"`{key}` of {kind} layer number {seen[kind]}"] = value
    return {name: _text(value) for name, value in found.items()}


def doubts_of(job: Job, callbacks: list[Any]) -> dict[str, str]:
    own = [one for one in callbacks if not is_stock(one)]
    doubts = {
        f"the callback `{type(one).__name__}`": code for one in own if (code := _steering(one))
    }
    if with_batch_hooks(
        [one for one in own if _steering(one) or one not in job.users.callbacks], *BATCH_HOOKS
    ):
        doubts["how often your callbacks' batch hooks run"] = str(adapter_for(job.model, float).spe)
    random = [
        type(one).__name__ for one in every_layer(job.model) if "Random" in type(one).__name__
    ]
    return {**doubts, AUGMENTATION: " ".join(sorted(random))}


def learning_rate(optimizer: Any) -> float:
    """Now. Keras 2 gives a schedule and not its value, which then counts as 0."""
    rate: Any = getattr(getattr(optimizer, "inner_optimizer", optimizer), "learning_rate", 0.0)
    return 0.0 if callable(rate) else float(rate.numpy() if hasattr(rate, "assign") else rate)


def _sizes(shapes: list[tuple[int, ...]]) -> str:
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:4]
    return f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors (shapes {digest})"


def _rates(optimizer: Any) -> Any:
    schedules: list[Any] = [vars(optimizer).get("_learning_rate"), getattr(optimizer, "lr", None)]
    for schedule in (one for one in schedules if callable(one)):
        with ignoring(Exception):
            return {
                f"step {step}": float(schedule(step)) for step in (0, *(4**n for n in range(2, 10)))
            }
    return learning_rate(optimizer)


def _scheduled(callback: Any, optimizer: Any, epochs: int) -> list[float]:
    rates, takes_rate = (
        [learning_rate(optimizer)],
        len(inspect.signature(callback.schedule).parameters) > 1,
    )
    with ignoring(Exception):
        for epoch in range(epochs):
            rates.append(float(callback.schedule(epoch, *rates[-1:] * takes_rate)))
    return rates[1:]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(one)}" for key, one in value.get("config", value).items())
    if isinstance(value, (list, tuple)):
        return ", ".join(map(_text, value))
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _steering(callback: Any) -> str | None:
    """A digest of a callback's code and plain attributes, if that code can act on training."""
    classes = (
        vars(kind).values() for kind in type(callback).__mro__ if "keras" not in kind.__module__
    )
    members = [*(member for values in classes for member in values), *vars(callback).values()]
    codes = [code for one in members if inspect.isfunction(one) for code in _codes(one.__code__)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    names = (
        (step.argval, step.opname == "STORE_ATTR") for step in steps if isinstance(step.argval, str)
    )
    if not any(name in (_STEERING_STORES if stores else _STEERING_CALLS) for name, stores in names):
        return None
    text = [(step.opname, step.argrepr) for step in steps if not isinstance(step.argval, CodeType)]
    plain = [one for one in members if isinstance(one, (int, float))]
    return hashlib.sha256(repr((text, plain)).encode()).hexdigest()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()
