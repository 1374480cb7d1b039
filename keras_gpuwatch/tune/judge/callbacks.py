"""Compares two fits' callbacks, by their arguments, their code, and what they did in rehearsal."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence
from keras_gpuwatch.record.observation import Callback, Conduct, Observation, Part
from keras_gpuwatch.tune.judge.settings import differing_arguments

# Keras's own that act on nothing in training. Any other of Keras's is taken to steer it.
_REPORTING = frozenset(
    [
        "Callback",
        "LambdaCallback",
        "CSVLogger",
        "TensorBoard",
        "ProgbarLogger",
        "History",
        "RemoteMonitor",
        "BaseLogger",
        "BackupAndRestore",
        "TerminateOnNaN",
        "LearningRateScheduler",
    ]
)
_CHECKPOINTS = frozenset({"ModelCheckpoint", "OrbaxCheckpoint"})
_SETTLE = "Leave it as it was, or compare two full runs"


class _Best(NamedTuple):
    monitor: str | None
    is_highest: bool
    threshold: str


def compare_callbacks(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield how the callbacks differ. One with code that acts on nothing may come, go or change."""
    yield from compare_arguments(before, after)
    old, new = _with_code(before), _with_code(after)
    for callback in list(old):
        if twin := next((other for other in new if other.code == callback.code), None):
            old.remove(callback)
            new.remove(twin)
            yield from _hook_frequency(twin, before, after)
    if any(callback.serves_search for callback in (*old, *new)):
        why = "the tuner has other settings or results, so it may choose other models"
        yield Evidence("unknown", f"{why}. {_SETTLE}")
    old, new = _not_passive(old), _not_passive(new)
    if len(old) == len(new):
        for was, now in zip(old, new, strict=True):
            yield from _edited(was, now)
    else:
        yield from (_alone(callback, "is gone") for callback in old[len(new) :])
        yield from (_alone(callback, "is new") for callback in new[len(old) :])


def compare_arguments(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Compare what Keras's own classes were given, which a subclass passes on to them too."""
    old, new = (_steering(side) for side in (before, after))
    kinds = [[part.kind for part in side] for side in (old, new)]
    if kinds[0] != kinds[1]:
        was, now = (", ".join(names) or "none" for names in kinds)
        why = f"the callbacks that steer training are {now}, where they were {was}"
        yield Evidence("different", why)
    else:
        for first, second in zip(old, new, strict=True):
            yield from differing_arguments(first, second, f"`{second.name}`")
    kept = [_choice_of(part) for part in _checkpoints(after)]
    for part in _checkpoints(before):
        if _choice_of(part) not in kept:
            why = f"`{part.name}` kept {_what_is_kept(part)}, and no callback does now. {_SETTLE}"
            yield Evidence("unknown", why)


def steering_of_data(after: Observation, which: str) -> Iterator[Evidence]:
    """Yield why an edited loader's first epochs do not stand for its later ones."""
    for callback in _with_code(after):
        conduct = callback.conduct
        if conduct is None or which in conduct.changes | conduct.may_change:
            does = "changes" if conduct and which in conduct.changes else "may change"
            yield Evidence(
                "unknown",
                f"the callback `{callback.part.name}` {does} what the {which} data is made from as "
                "the fit goes on, and the edited loader may not follow that. Compare two full runs",
            )


def _steering(observation: Observation) -> list[Part]:
    kinds = _REPORTING | _CHECKPOINTS
    parts = [callback.part for callback in observation.callbacks if callback.part.kind not in kinds]
    return sorted(parts, key=lambda part: part.kind)


def _checkpoints(observation: Observation) -> list[Part]:
    parts = (callback.part for callback in observation.callbacks)
    return [part for part in parts if part.kind in _CHECKPOINTS]


def _choice_of(checkpoint: Part) -> _Best | None:
    """Return how a checkpoint chooses the best model, or None if it keeps the latest."""
    config = checkpoint.config
    if config.get("save_best_only") != "True":
        return None
    threshold = config.get("initial_value_threshold", "None")
    return _Best(config.get("monitor"), config.get("mode") == "max", threshold)


def _what_is_kept(checkpoint: Part) -> str:
    best = _choice_of(checkpoint)
    if best is None:
        return "the latest model"
    extreme = "highest" if best.is_highest else "lowest"
    beyond = "" if best.threshold == "None" else f" beyond {best.threshold}"
    return f"the model with the {extreme} `{best.monitor}`{beyond}"


def _with_code(observation: Observation) -> list[Callback]:
    return [callback for callback in observation.callbacks if callback.code]


def _is_passive(callback: Callback) -> bool:
    return callback.conduct is not None and callback.conduct.is_passive


def _not_passive(callbacks: list[Callback]) -> list[Callback]:
    return [callback for callback in callbacks if not _is_passive(callback)]


def _hook_frequency(
    callback: Callback, before: Observation, after: Observation
) -> Iterator[Evidence]:
    """Yield what it means for an unchanged callback that its batch hooks run at another pace."""
    is_as_often = (
        before.steps_per_execution == after.steps_per_execution
        and before.total_steps == after.total_steps
    )
    if callback.hooks_batches and not is_as_often and not _is_passive(callback):
        name = callback.part.name
        if callback.conduct and callback.conduct.rates:
            why = f"`{name}` sets the learning rate, and its batch hooks now run at another pace"
            yield Evidence("different", why)
        else:
            why = f"the batch hooks of `{name}` now run at another pace, and may steer training"
            yield Evidence("unknown", why)


def _edited(was: Callback, now: Callback) -> Iterator[Evidence]:
    """Yield how two versions of a callback act otherwise, or that this is not known."""
    name = f"the callback `{now.part.name}`"
    old, new = was.conduct or Conduct(), now.conduct or Conduct()
    for epoch, (first, second) in enumerate(zip(old.rates, new.rates, strict=False), start=1):
        if not math.isclose(first, second, rel_tol=1e-4):
            rates = f"{second:.4g} in epoch {epoch}, where it was {first:.4g}"
            yield Evidence("different", f"{name} makes the learning rate {rates}")
            return
    is_known = old.is_certain and new.is_certain and not (old.changes or new.changes)
    if is_known and (len(old.rates), old.stops_after) != (len(new.rates), new.stops_after):
        yield Evidence("different", f"{name} steers training in another way")
    elif not is_known:
        why = f"the code of {name} or a value that it uses changed, and it may steer training"
        yield Evidence("unknown", f"{why}. {_SETTLE}")


def _alone(callback: Callback, fate: str) -> Evidence:
    """Say what it means that only one version has a callback."""
    name = f"the callback `{callback.part.name}`"
    conduct = callback.conduct or Conduct()
    if conduct.rates:
        return Evidence("different", f"{name}, which sets the learning rate, {fate}")
    if conduct.stops_after is not None:
        return Evidence("different", f"{name}, which can stop the fit, {fate}")
    if "model" in conduct.changes:
        return Evidence("different", f"{name}, which changes the model, {fate}")
    if conduct.changes:
        return Evidence("different", f"{name}, which changes what the data is made from, {fate}")
    return Evidence("unknown", f"{name} {fate}, and it may steer training. {_SETTLE}")
