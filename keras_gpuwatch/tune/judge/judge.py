"""The word `training`, with its evidence and with how much was compared."""

import math
from collections.abc import Iterator

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence
from keras_gpuwatch.diagnosis.sameness.losses import compare_losses, runs_agree
from keras_gpuwatch.record.observation import Observation, Stream
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.judge.samples import compare_samples, has_same_order

AUGMENTATION = "the random layers in the model"  # a key of `Observation.doubts`

_GRAVITY = ("different", "unknown", "equivalent")
_SAME = "it has the same samples in the same order, and the same losses"


def judge(before: Observation, after: Observation) -> Sameness:
    found = list(_evidence(before, after))
    first = min(found, key=lambda one: _GRAVITY.index(one.training), default=None)
    training, why = first or Evidence("identical", _SAME)
    return Sameness(training, f"{why[0].upper()}{why[1:]}.", _covered(before, after))


def differing_settings(before: Observation, after: Observation) -> Iterator[Evidence]:
    """Those that only one side has are left to the losses."""
    for name, was in before.settings.items():
        if (now := after.settings.get(name, was)) != was:
            yield Evidence("different", f"{name}: {now}, where it was {was}")


def _evidence(before: Observation, after: Observation) -> Iterator[Evidence]:
    yield from differing_settings(before, after)
    if obstacle := before.obstacle or after.obstacle:
        yield Evidence("unknown", obstacle)
        return
    if before.doubts.get(AUGMENTATION) != after.doubts.get(AUGMENTATION):
        why = (
            "random layers have moved between the model and its data, so samples cannot be matched"
        )
        yield Evidence("unknown", why)
        return
    same_form = _has_same_form(before, after)
    if before.training and after.training:
        yield from compare_samples(before.training, after.training, True, same_form)
        if not same_form and not has_same_order(
            *(o.training.passes[0] for o in (before, after) if o.training)
        ):
            yield Evidence("unknown", "the samples have another form and another order")
            return
    same_validation = False
    if before.validation and after.validation:
        found = list(compare_samples(before.validation, after.validation, False, same_form))
        same_validation = not found
        yield from (Evidence(one.training, f"in validation, {one.why}") for one in found)
    elif after.training and bool(before.validation) != bool(after.validation):
        yield Evidence("different", f"the fit has {'' if after.validation else 'no '}validation")
    if before.computation and after.computation:
        yield from compare_losses(before.computation, after.computation, same_validation)
    for name in sorted(before.doubts.keys() | after.doubts.keys()):
        if before.doubts.get(name) != after.doubts.get(name):
            yield Evidence("unknown", f"{name} changed, and may steer training later on")


def _has_same_form(before: Observation, after: Observation) -> bool:
    """Not where work has moved between the data and the model, as a rescaling may."""
    old, new = before.computation, after.computation
    if old and new and new.own_run and runs_agree(old.runs[0], new.own_run, old.on_gpu):
        return False
    return not (before.training and after.training) or before.training.form == after.training.form


def _covered(before: Observation, after: Observation) -> str:
    parts = ["the fit's settings"]
    for name, old, new in (
        ("training", before.training, after.training),
        ("validation", before.validation, after.validation),
    ):
        parts += [_extent(name, old)] if old and new else []
    if before.computation and after.computation:
        parts.append(f"the losses of {before.computation.steps} steps from the same weights")
    text = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    if before.obstacle or after.obstacle:
        return f"Only {parts[0]} were compared."
    unchanged = "" if after.computation else " The change does not touch the model."
    unchanged += "" if after.training else " The change does not touch the data."
    stream = before.training if after.training else None
    if stream and stream.is_random:
        unchanged += " Samples that are drawn at random are compared by their statistics."
    return f"Compared {text}.{unchanged}"


def _extent(name: str, stream: Stream) -> str:
    first = stream.passes[0]
    count, epochs = len(first.labels), "two epochs" if len(stream.passes) > 1 else "one epoch"
    if not (stream.is_shortened or stream.is_cut):
        return f"all {count:,} {name} samples of {epochs}"
    total = (stream.steps or math.inf) * max(first.batch_sizes)
    of_all = f" of about {float(f'{total:.2g}'):,.0f}" if 1.1 * count < total < math.inf else ""
    return f"the first {count:,}{of_all} {name} samples over {epochs}"
