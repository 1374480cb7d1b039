"""Decoding each file once: in memory for a Python loader, and on disk for data of any kind."""

from dataclasses import replace

from keras_gpuwatch.diagnosis.changes.advice import (
    Advice,
    Refused,
    before_fit,
    room,
    unless_refused,
    variable_of,
)
from keras_gpuwatch.diagnosis.changes.cache import cache, total_mib, where_to_add, with_twin
from keras_gpuwatch.diagnosis.changes.cache_place import (
    Place,
    change_for,
    item_stage,
    output_of,
    place_for_cache,
)
from keras_gpuwatch.diagnosis.facts import at, fits_in_memory, in_mib
from keras_gpuwatch.diagnosis.input_stats import InputStats, validation_stats
from keras_gpuwatch.record.changes import HELPER, Cache, Data, KeepDecoded
from keras_gpuwatch.record.look import Decoding
from keras_gpuwatch.record.report import Report

_FOLDER = "."
_DISK_SHARE = 0.75  # of the free disk
_FLOAT_BYTES = 4


def keep_decoded(stats: InputStats) -> Advice:
    """Propose keeping in memory what a Python loader decodes."""
    found = _decodings(stats)
    mib = sum(decoding.mib for decoding in found.values())
    if not fits_in_memory(stats.report, mib):
        raise Refused(f"the decoded files come to {in_mib(mib)}, over half of the free memory")
    return _for_python(stats, found, None)


def prepare_once(stats: InputStats) -> Advice:
    """Propose keeping on disk what a Python loader or a pipeline decodes."""
    if stats.loader.kind == "tf.data":
        return _for_pipeline(stats)
    found = _decodings(stats)
    _require_disk(stats.report, sum(decoding.mib for decoding in found.values()))
    return _for_python(stats, found, _FOLDER)


def way_to_keep(stats: InputStats) -> str | None:
    """Return the trial that keeps this data in the quickest place that has room for it."""
    ways = {"cache": cache, "keep_decoded": keep_decoded, "prepare_once": prepare_once}
    return next((name for name, way in ways.items() if unless_refused(way, stats)), None)


def room_on_disk(stats: InputStats) -> str:
    """Say what a pipeline's samples would take on disk, for advice to store them by hand."""
    try:
        mib = total_mib([(stats, place_for_cache(stats))])
    except Refused:
        mib = None
    if mib is None:
        return "Decoded data can be far larger than its files, so check the free disk first."
    return f"Stored, it takes {in_mib(mib)}, so check the free disk first."


def _decodings(stats: InputStats) -> dict[Data, Decoding]:
    """Return what this data's loader decodes, and what validation's does."""
    report = stats.report
    if stats.loader.kind not in ("PyDataset", "generator", "DataLoader"):
        raise Refused("the data comes from no loader written in Python")
    if report.look is None or (own := report.look.at(stats.data).decoding) is None:
        raise Refused("no code was seen to turn a file into the same sample each time")
    if report.environment.settings.epochs == 1:
        raise Refused("this fit has only one epoch, and what is kept gains only in a second")
    found = {stats.data: own}
    if held_out := report.look.validation.decoding:
        found["validation"] = held_out
    return found


def _for_python(stats: InputStats, found: dict[Data, Decoding], folder: str | None) -> Advice:
    own = found[stats.data]
    argument = f'folder="{folder}"' if folder else ""
    if own.readers:
        code = " and ".join(f"`{reader.code}`{at(reader.place)}" for reader in own.readers)
        decorator = f"@{HELPER}({argument})" if folder else f"@{HELPER}"
        text = f"Put {code} into a function under `{decorator}`."
    else:
        arguments = ", ".join(filter(None, [variable_of(stats) or "iterator", argument]))
        text = before_fit(stats, f"{HELPER}({arguments})")
        if len(found) > 1:
            text += " Do the same for the validation data."
    files = sum(decoding.files for decoding in found.values())
    mib = sum(decoding.mib for decoding in found.values())
    text += f" Each of {files:,} files is then decoded once, and what is random comes after."
    text += f" {room(stats.report, mib, on_disk=folder is not None)}"
    changes = tuple(KeepDecoded(data, found[data].readers, folder) for data in found)
    trial = "prepare_once" if folder else "keep_decoded"
    return Advice(text, trial, {"remedy": trial, "cache_mib": mib}, changes)


def _for_pipeline(stats: InputStats) -> Advice:
    report, place = stats.report, place_for_cache(stats)
    if place.follows_repeat:
        raise Refused("the pipeline repeats before it decodes, so a first pass never ends")
    parts = with_twin(stats, place)
    if len(parts) == 1:
        parts += _validation_that_outgrows_memory(report)
    if (mib := total_mib(parts)) is None:
        raise Refused("its items differ in size, and the size of them all could not be measured")
    output = output_of(stats, place)
    top, as_floats = None, None
    if output and output.pixels_up_to and not _fits_on_disk(report, mib):
        top = output.pixels_up_to
        as_floats = f"As floats it would take {in_mib(mib)}."
        mib /= _FLOAT_BYTES
    _require_disk(report, mib)
    changes = tuple(replace(_on_disk(*part), pixels_up_to=top) for part in parts)
    words = [
        where_to_add(stats, place, changes[0]),
        "The validation data is stored in the same way." if len(parts) > 1 else None,
        room(report, mib, on_disk=True),
        as_floats,
        changes[0].alters,
    ]
    settings = {"remedy": "prepare_once", "cache_mib": mib}
    return Advice(" ".join(filter(None, words)), "prepare_once", settings, changes)


def _validation_that_outgrows_memory(report: Report) -> list[tuple[InputStats, Place]]:
    stats = validation_stats(report)
    if stats is None or unless_refused(cache, stats):
        return []
    try:
        return [(stats, place_for_cache(stats))]
    except Refused:
        return []


def _on_disk(stats: InputStats, place: Place) -> Cache:
    """Return the cache on disk.

    The file is read in order, so the shuffle behind it gets a buffer as long as the old one.
    """
    change = replace(change_for(stats, place), folder=_FOLDER)
    shuffles = [stage for stage in stats.stages_up_to(place.stage) if stage.kind == "Shuffle"]
    if not shuffles:
        return change
    item = item_stage(stats, place)
    count = item.count or 0
    buffer = max(stage.fixed_size or count for stage in shuffles)
    buffer = min(buffer, count) if count > 0 else buffer
    if not item.element_mib or buffer <= 0:
        raise Refused("the size of a shuffle's buffer of decoded samples cannot be known")
    if not fits_in_memory(stats.report, buffer * item.element_mib):
        raise Refused(
            f"as good a shuffle would then hold {in_mib(buffer * item.element_mib)} of decoded "
            "samples, over half of the free memory"
        )
    return replace(change, shuffle=buffer) if change.shuffle else change


def _fits_on_disk(report: Report, mib: float) -> bool:
    free_mib = report.look.free_disk_mib if report.look else None
    return free_mib is not None and mib <= _DISK_SHARE * free_mib


def _require_disk(report: Report, mib: float) -> None:
    if not _fits_on_disk(report, mib):
        raise Refused(f"the decoded data comes to {in_mib(mib)}, too much for the free disk")
