"""Reads what a fit is set up to do, with all that acts only later on, by resolved values."""

import copy
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from keras_gpuwatch.backends.keras.call import members_of, optimizer_steps, with_batch_hooks
from keras_gpuwatch.backends.keras.layers import every_layer, graph_nodes, is_keras
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.backends.registry import adapter_for
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.observation import BATCH_SIZE, Callback, Observation, Part
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.callbacks import BATCH_HOOKS
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.live.weights import optimizers_of
from keras_gpuwatch.tune.observe.makers import makers_of
from keras_gpuwatch.tune.observe.parts import config_of, is_configured, part_of, text_of
from keras_gpuwatch.tune.observe.reach import Reach, has_own_code, is_own_class, own_attributes
from keras_gpuwatch.watch.attach import Member

_SCHEDULE_S = 0.3
_STEPS_IF_UNKNOWN = 2**20


def glance_at(model: Any, arguments: dict[str, Any]) -> Observation:
    """Return what can be read from a call's arguments at once, before the model is even built."""
    settings = _optimizer_settings(model) | {
        "the number of epochs": arguments["epochs"] - arguments.get("initial_epoch", 0),
        "`initial_epoch`": arguments.get("initial_epoch", 0),
    }
    validates = arguments.get("validation_data") is not None or arguments.get("validation_split")
    if validates:
        settings["`validation_freq`"] = arguments.get("validation_freq", 1)
    if fit_setup.is_arrays(arguments.get("x")):
        rows = len(next(leaves(arguments["x"]))) * (1 - (arguments.get("validation_split") or 0))
        if arguments.get("steps_per_epoch") is None:
            settings[BATCH_SIZE] = arguments.get("batch_size") or 32
        settings["`shuffle`"] = bool(arguments.get("shuffle", True))
        settings["the number of training samples"] = int(rows)
    given = arguments.get("callbacks") or []
    callbacks = members_of(given) if hasattr(given, "callbacks") else leaves(given)
    return Observation(
        {name: text_of(value) for name, value in settings.items()},
        layers=_layers(model),
        callbacks=tuple(
            Callback(_callback_part(model, callback))
            for callback in callbacks
            if not isinstance(callback, Member)
        ),
    )


def settings_of(job: Job, callbacks: Iterable[Any]) -> Observation:
    """Return all that can be read from a fit that is ready to run."""
    model = job.model
    steps = job.steps(job.users, "training")
    each = adapter_for(model, float).spe
    settings = _optimizer_settings(model)
    shapes = [tuple(variable.shape) for variable in model.trainable_variables]
    settings["the number of trainable weights"] = f"{sum(map(math.prod, shapes)):,}"
    return Observation(
        {name: text_of(value) for name, value in settings.items()},
        layers=_layers(model),
        losses=tuple(map(part_of, _losses(model))),
        metrics=tuple(map(_metric_part, _metrics(model))),
        callbacks=tuple(_described(model, callback) for callback in callbacks),
        step_code=step_reach(model).code,
        compiled_as=text_of([bool(private(model, "_jit_compile")), model.run_eagerly, each]),
        steps_per_execution=each,
        total_steps=steps and job.epochs and steps * job.epochs,
    )


def with_schedule(observation: Observation, model: Any) -> Observation:
    """Add the learning rate at as many of the fit's steps as there is time for, evenly spread."""
    schedules = [found for found in map(_schedule, optimizers_of(model)) if found]
    if not schedules:
        return replace(observation, rates={0: learning_rate(model.optimizer)})
    first = optimizer_steps(model) or 0
    rates = {}
    deadline = time.monotonic() + _SCHEDULE_S
    with ignoring(Exception):  # a function of no arguments
        for step in spread(observation.total_steps or _STEPS_IF_UNKNOWN):
            rates[step] = float(schedules[0](first + step))
            if time.monotonic() > deadline and len(rates) > 32:
                break
    return replace(observation, schedule=Reach(schedules, [model]).code, rates=rates)


def spread(count: int) -> Iterator[int]:
    """Yield each number below `count`, so that the first few already cover the range evenly."""
    yield from sorted({0, count - 1})
    stride = 1 << count.bit_length()
    while stride > 1:
        yield from range(stride // 2, count - 1, stride)
        stride //= 2


def step_reach(model: Any, is_quick: bool = False) -> Reach:
    """Walk all that decides what a step computes, but for the values of the model's weights."""
    layers = every_layer(model)
    roots: list[Any] = []
    for layer in layers:
        if not is_keras(layer, "InputLayer"):
            roots += [type(layer), config_of(layer), *own_attributes(layer), *_wiring(layer)]
    roots += [*_losses(model), private(model, "_compile_loss._user_loss_weights")]
    roots.append(private(model, "compiled_loss._user_loss_weights"))
    for optimizer in map(_inner, optimizers_of(model)):
        roots += [type(optimizer), *own_attributes(optimizer)]
    others = [*model.metrics, *optimizers_of(model), *(model.variables if model.built else ())]
    return Reach(roots, [*layers, *others], is_quick)


def callback_reach(model: Any, callback: Any) -> Reach:
    """Walk all that decides what a callback does, apart from the model.

    A tuner's callback leads to the functions that build and fit the model. They are no hooks, and
    what they make is compared in its own right, so they are left out.
    """
    return _whole_reach(model, callback, skip=_makers_held_by(model, callback))


def _whole_reach(model: Any, callback: Any, skip: Iterable[Any] = ()) -> Reach:
    attributes = own_attributes(callback)
    if _is_another_librarys(callback):
        attributes = [value for name, value in sorted(vars(callback).items()) if name[0] != "_"]
    return Reach([type(callback), *attributes], [model, model.optimizer, *skip], is_quick=True)


def _is_another_librarys(callback: Any) -> bool:
    return not is_own_class(type(callback)) and not own_attributes(callback)


def _makers_held_by(model: Any, callback: Any) -> list[Any]:
    """Return the user's functions that made this fit, if a library's callback leads to them."""
    if not _is_another_librarys(callback):
        return []
    makers = makers_of(model)
    functions = _whole_reach(model, callback).functions
    return [function for function in functions if function.__code__ in makers]


def learning_rate(optimizer: Any) -> float:
    """Return it as it is now. Keras 2 gives a schedule and not its value, which counts as 0."""
    rate: Any = getattr(_inner(optimizer), "learning_rate", 0.0)
    if callable(rate):
        return 0.0
    return float(rate.numpy() if hasattr(rate, "assign") else rate)


def _optimizer_settings(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    names = {id(value): name for name, value in vars(model).items()}
    for optimizer in optimizers_of(model):
        is_main = optimizer is model.optimizer
        title = "the optimizer" if is_main else f"`{names[id(optimizer)]}`"
        optimizer = _inner(optimizer)
        settings[title] = part_of(optimizer).kind
        for key, value in config_of(optimizer).items():
            if key != "learning_rate":
                settings[f"`{key}` of {title}"] = value
            elif _schedule(optimizer) is None:
                of_which = "" if is_main else f" of {title}"
                settings[f"the learning rate{of_which}"] = value
    is_used = bool(optimizer_steps(model))
    settings["the optimizer's state"] = "kept from an earlier fit" if is_used else "new"
    return settings


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _schedule(optimizer: Any) -> Any:
    rates = private(_inner(optimizer), "_learning_rate"), private(_inner(optimizer), "lr")
    return next(filter(callable, rates), None)


def _layers(model: Any) -> tuple[Part, ...]:
    layers = every_layer(model)
    return tuple(
        part_of(layer) for layer in layers if not is_keras(layer, "Model", "InputLayer", "Metric")
    )


def _wiring(model: Any) -> list[Any]:
    """Return each call in a functional model, with its inputs and its other arguments."""
    if not is_keras(model, "Model"):
        return []
    made: dict[int, int] = {}
    found: list[Any] = []
    for operation, inputs, outputs in graph_nodes(model):
        if not is_keras(operation, "InputLayer"):
            found += [operation, [made.get(id(tensor)) for tensor in inputs]]
            for node in private(operation, "_inbound_nodes") or ():
                if any(tensor is outputs[0] for tensor in leaves(node.outputs)):
                    names = ("arguments.args", "call_args"), ("arguments.kwargs", "call_kwargs")
                    given = leaves([private(node, *pair) for pair in names])
                    found.append([item for item in given if isinstance(item, (int, float, str))])
        for tensor in outputs:
            made[id(tensor)] = len(made)
    return found


def _losses(model: Any) -> list[Any]:
    resolved = private(model, "_compile_loss._flat_losses", "compiled_loss._losses") or ()
    losses = [getattr(loss, "loss", loss) for loss in resolved]
    return [loss for loss in losses or leaves(getattr(model, "loss", None)) if loss is not None]


def _metrics(model: Any) -> list[Any]:
    found: list[Any] = []
    for metric in model.metrics:
        found += getattr(metric, "metrics", None) or [metric]
    return [metric for metric in found if is_configured(metric) and metric.name != "loss"]


def _metric_part(metric: Any) -> Part:
    part = part_of(metric)
    code = Reach([type(metric), *own_attributes(metric)], metric.variables, is_quick=True).code
    own = {"code": code.digest} if has_own_code(metric) else {}
    return replace(part, name=metric.name, config=part.config | own)


def _callback_part(model: Any, callback: Any) -> Part:
    """Describe a callback as it will be once it has the model, by which its mode is resolved."""
    twin = copy.copy(callback)
    vars(twin)["model" if "model" in vars(twin) else "_model"] = model
    return part_of(twin)


def _described(model: Any, callback: Any) -> Callback:
    part = _callback_part(model, callback)
    hooks_batches = bool(with_batch_hooks([callback], *BATCH_HOOKS))
    if not has_own_code(callback):
        return Callback(part, hooks_batches=hooks_batches)
    return Callback(
        part,
        callback_reach(model, callback).code,
        hooks_batches=hooks_batches,
        serves_search=bool(_makers_held_by(model, callback)),
    )
