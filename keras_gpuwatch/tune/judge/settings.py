"""Compares what two fits were given: their settings, layers, losses, metrics, rates and weights."""

import difflib
import math
from collections.abc import Iterator, Sequence

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence
from keras_gpuwatch.record.observation import BATCH_SIZE, Code, Observation, Part, Weight

# A change in these shows in the very first loss, and may only have moved to another layer.
_SHOWN_AT_ONCE = frozenset({"activation", "from_logits"})
_LONGEST_TEXT = 120
_ROUNDING = 1e-4


def differing_settings(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield the differences that need no run to be seen, and that chance cannot explain."""
    for name, was in before.settings.items():
        if (now := after.settings.get(name, was)) != was:
            topic = "batch" if name == BATCH_SIZE else None
            yield Evidence("different", _differs(name, was, now), topic)
    for old, new, number in matched(before.layers, after.layers):
        if old and new:
            yield from differing_arguments(old, new, f"{new.name} layer number {number}")
        elif old and old.acts_later:
            yield Evidence("different", f"the model has lost a {old.name} layer")
        elif new and new.acts_later:
            yield Evidence("different", f"the model has a new {new.name} layer")
    for old, new, _ in matched(before.losses, after.losses):
        if old and new:
            yield from differing_arguments(old, new, f"the loss `{new.name}`")
    yield from _rates(before, after)


def differing_arguments(old: Part, new: Part, title: str) -> Iterator[Evidence]:
    for key, was in old.config.items():
        if key not in _SHOWN_AT_ONCE and (now := new.config.get(key, was)) != was:
            topic = "precision" if key == "dtype" else None
            yield Evidence("different", _differs(f"`{key}` of {title}", was, now), topic)


def differing_at_once(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield what explains other losses, once the seeded runs have shown them."""
    for old, new, number in matched(before.layers, after.layers):
        if old and new and old.config.get("activation") != new.config.get("activation"):
            name = f"`activation` of {new.name} layer number {number}"
            yield Evidence(
                "different", _differs(name, old.config["activation"], new.config["activation"])
            )


def matched(
    old: Sequence[Part], new: Sequence[Part]
) -> Iterator[tuple[Part | None, Part | None, int]]:
    """Pair parts of one kind in their order. The number counts the new ones of that name."""
    kinds = [part.kind for part in old], [part.kind for part in new]
    matcher = difflib.SequenceMatcher(None, *kinds, autojunk=False)
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        if tag != "equal":
            yield from ((part, None, 0) for part in old[old_start:old_end])
        for index in range(start, end):
            twin = old[old_start + index - start] if tag == "equal" else None
            number = sum(part.name == new[index].name for part in new[: index + 1])
            yield twin, new[index], number


def compare_metrics(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield how the metrics differ. One may come or go unless a callback may act on it."""
    now = {metric.name: metric for metric in after.metrics}
    monitored = " ".join(callback.part.config.get("monitor", "") for callback in after.callbacks)
    has_own = any(
        callback.conduct and not callback.conduct.is_passive for callback in after.callbacks
    )
    for old in before.metrics:
        is_acted_on = has_own or old.name in monitored
        if old.name not in now:
            if is_acted_on:
                why = f"the metric `{old.name}` is gone, and a callback may act on it"
                yield Evidence("different", why)
        elif (new := now[old.name]).config.get("code") != old.config.get("code"):
            if is_acted_on:
                why = f"the code of the metric `{old.name}` changed, and a callback may act on it"
                yield Evidence("unknown", why)
        else:
            yield from differing_arguments(old, new, f"the metric `{old.name}`")


def compare_schedules(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield what is left open once the rates agree at the steps that both were worked out for."""
    if before.schedule is None and after.schedule is None:
        return
    if before.total_steps != after.total_steps:
        yield Evidence("different", "the learning rate follows the steps, whose number has changed")
    elif before.schedule != after.schedule:
        steps = len(before.rates.keys() & after.rates.keys())
        if steps != before.total_steps and changed_number(before.schedule, after.schedule):
            why = f"a number in the rate's schedule changed, with no effect at {steps:,} steps"
            yield Evidence("unknown", why)
        elif not steps:
            yield Evidence("unknown", "the learning rate's schedule changed, and could not be run")


def changed_number(old: Code | None, new: Code | None) -> bool:
    """Whether a number was replaced. It is there for something, whatever a short run shows."""
    if old is None or new is None or old.digest == new.digest:
        return False
    return old.outline == new.outline or replaced_fraction(old, new)


def replaced_fraction(old: Code, new: Code) -> bool:
    """Whether one fraction went and another came. A number and its reciprocal count as one."""

    def sizes(code: Code) -> set[str]:
        return {f"{max(number, 1 / number):.5g}" for number in code.fractions - {0.0, 1.0}}

    return bool(sizes(old) - sizes(new)) and bool(sizes(new) - sizes(old))


def compare_weights(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Yield how the starting weights differ. They may be other draws of one initializer."""
    old = [weight for weight in before.weights if not weight.is_seed]
    new = [weight for weight in after.weights if not weight.is_seed]
    shapes = [weight.shape for weight in old], [weight.shape for weight in new]
    for start, other, length in difflib.SequenceMatcher(None, *shapes, False).get_matching_blocks():
        for was, now in zip(old[start : start + length], new[other:], strict=False):
            if not _are_same(was, now):
                yield _other_weights(was, now)
    if _seeds(before) != _seeds(after):
        yield Evidence("equivalent", "the model's random layers have other seeds")


def _seeds(observation: Observation) -> list[tuple[float, float, float]]:
    return [weight.figures for weight in observation.weights if weight.is_seed]


def _are_same(old: Weight, new: Weight) -> bool:
    size = abs(old.figures[0]) + old.figures[1]
    pairs = zip(old.figures, new.figures, strict=True)
    return all(abs(was - now) <= _ROUNDING * size + 1e-9 for was, now in pairs)


def _other_weights(old: Weight, new: Weight) -> Evidence:
    """Say what it means that a variable starts from other values."""
    old_mean, old_spread, _ = old.figures
    mean, spread, _ = new.figures
    chance = 6 * max(old_spread, spread) / math.sqrt(math.prod(new.shape)) + 1e-7
    if old.is_drawn and new.is_drawn:
        return Evidence("equivalent", "the starting weights are other draws of the same kind")
    if abs(mean - old_mean) > 1.5 * chance or abs(spread - old_spread) > chance:
        return Evidence("different", f"`{new.name}` starts from weights of another mean or size")
    if new.is_drawn:
        why = f"`{new.name}` starts from random weights, and not from those that it had"
        return Evidence("different", why)
    return Evidence(
        "different" if old.is_drawn else "unknown", f"`{new.name}` starts from other weights"
    )


def _rates(before: Observation, after: Observation) -> Iterator[Evidence]:
    for step in sorted(before.rates.keys() | after.rates.keys()):
        was, now = _rate_at(before, step), _rate_at(after, step)
        if was is not None and now is not None and not math.isclose(was, now, rel_tol=_ROUNDING):
            name = f"the learning rate at step {step:,}"
            yield Evidence("different", _differs(name, f"{was:.4g}", f"{now:.4g}"))
            return


def _rate_at(observation: Observation, step: int) -> float | None:
    return observation.rates.get(step if observation.schedule else 0)


def _differs(name: str, was: str, now: str) -> str:
    return f"{name} is {_cut_short(now)}, where it was {_cut_short(was)}"


def _cut_short(text: str) -> str:
    return f"{text[:_LONGEST_TEXT]}..." if len(text) > _LONGEST_TEXT else text
