"""A cache in memory for a tf.data pipeline."""

from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused, append_to_data, room
from keras_gpuwatch.diagnosis.changes.cache_place import (
    Place,
    change_for,
    place_for_cache,
    size_mib,
    twin_place,
)
from keras_gpuwatch.diagnosis.changes.stages import stage_name
from keras_gpuwatch.diagnosis.facts import fits_in_memory, in_mib
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats, validation_stats
from keras_gpuwatch.record.changes import Cache


def cache(stats: InputStats) -> Advice:
    """Propose a cache in memory, if it has a harmless place and fits."""
    place = place_for_cache(stats)
    parts = with_twin(stats, place)
    mib = total_mib(parts)
    if mib is None and stats.report.look:
        raise Refused("its items differ in size, and the size of them all could not be measured")
    if mib and not fits_in_memory(stats.report, mib + _held_for_training(stats)):
        raise Refused(f"a cache would hold {in_mib(mib)}, and leave under half of the free memory")

    changes = tuple(change_for(*part) for part in parts)
    text = where_to_add(stats, place, changes[0])
    if len(parts) > 1:
        text += " That line serves the validation data too."
    text += f" {room(stats.report, mib)}"
    if stats.comes_out(place.stage) is None:
        text += " If its Python draws random numbers, as augmentation does, a cache freezes them."
    settings = {"remedy": "cache", "cache_mib": mib}
    if place.follows_repeat:
        return Advice(text, None, settings)
    return Advice(text, "cache", settings, changes)


def with_twin(stats: InputStats, place: Place) -> list[tuple[InputStats, Place]]:
    """Return that place, and validation's if an edit of the same line caches its data too."""
    held_out = validation_stats(stats.report) if stats.data == "training" else None
    if held_out is None or change_for(stats, place).shuffle:
        return [(stats, place)]
    twin = twin_place(held_out, place)
    return [(stats, place), (held_out, twin)] if twin else [(stats, place)]


def total_mib(parts: list[tuple[InputStats, Place]]) -> float | None:
    """Return the size of those caches together, or None if that of any is unknown."""
    sizes = [size_mib(*part) for part in parts]
    return None if None in sizes else sum(filter(None, sizes))


def where_to_add(stats: InputStats, place: Place, change: Cache) -> str:
    """Say where the cache goes, and what becomes of the shuffle."""
    costly, later = stage_name(place.costly), stats.stages_after(place.stage)
    if place.follows_repeat:
        text = f"Move `repeat` after {costly}, and put `{change.code}` between the two."
    elif place.stage.kind == "Take":
        text = f"Add `{change.code}` after the `take` that follows {costly}."
    elif place.stage is place.costly and not place.costly.helper:
        text = f"Add `{change.code}` after {costly}."
    elif later:
        text = f"Insert `{change.code}` just before {stage_name(later[0])}."
    else:
        text = append_to_data(stats, change.code)
    if change.moves is not None:
        text += " Move the `shuffle` behind it, or every epoch has the same order."
    elif change.shuffle:
        text += " That `shuffle` keeps each epoch's order fresh, which a cache alone would freeze."
    return text


def _held_for_training(stats: InputStats) -> float:
    """Return the MiB of training's cache, which a plan may hold beside validation's."""
    training = input_stats(stats.report) if stats.data == "validation" else None
    if training is None:
        return 0.0
    try:
        return float(cache(training).settings["cache_mib"] or 0.0)
    except Refused:
        return 0.0
