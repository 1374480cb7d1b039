"""Looks into a fit's live data, for the facts that a fix needs and that watching cannot give."""

import functools
import shutil
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.backends.places import is_users
from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.diagnosis.changes.cache_place import (
    item_stage,
    movable_shuffle,
    place_for_cache,
)
from keras_gpuwatch.diagnosis.facts import fits_in_memory
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats, validation_stats
from keras_gpuwatch.keeping import images
from keras_gpuwatch.record.changes import Cache, Data
from keras_gpuwatch.record.look import DataLook, Decoding, Look, Reader, StageOutput
from keras_gpuwatch.record.places import SlowLine
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Sites
from keras_gpuwatch.tune.live.fit_setup import is_indexed, is_pipeline, length_of
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.live.line_times import seconds_by_line, with_lines
from keras_gpuwatch.tune.live.readers import decoding_of
from keras_gpuwatch.tune.live.remembered import Remembered
from keras_gpuwatch.tune.patch.patch import FitEdits, make_patch, read_cell

T = TypeVar("T")

_SPREAD = (0, 1, 0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875)  # places in the data


def looked_at(job: Job, report: Report) -> Report:
    """Return the report with its `look`. What could not be seen is left out of that."""
    sites = job.origin.sites
    training = _at_data(job, report, "training", ())
    known = training.decoding.readers if training.decoding else ()
    look = Look(
        training,
        _at_data(job, report, "validation", known),
        free_disk_mib=shutil.disk_usage(".").free / 2**20,
        library_compiles=_is_compiled_by_library(sites),
    )
    slow_lines = _or_none(lambda: _slow_lines(job, report)) or report.slow_lines
    return replace(report, look=look, slow_lines=slow_lines)


def _slow_lines(job: Job, report: Report) -> tuple[SlowLine, ...]:
    """Return the report's, with the loader's own lines in place of its whole function."""
    if not any(line.whole_function and line.during == "input" for line in report.slow_lines):
        return report.slow_lines
    items = _items_of(job.users.data("training"))
    if items is None:
        return report.slow_lines
    return with_lines(report.slow_lines, seconds_by_line(_makers(items)))


def _is_compiled_by_library(sites: Sites) -> bool:
    return sites.compile is not None and not is_users(sites.compile.file)


def _at_data(job: Job, report: Report, which: Data, known: tuple[Reader, ...]) -> DataLook:
    data = job.users.data(which)
    if not is_pipeline(data):
        return DataLook(_or_none(lambda: _decoding(job, which, known)))
    from keras_gpuwatch.tune.live import look_at_pipeline

    tokens = _or_none(lambda: look_at_pipeline.tokens_of(job.model, data, job.scratch))
    stats = input_stats(report) if which == "training" else validation_stats(report)
    if stats is None:
        return DataLook(tokens=tokens)
    return DataLook(
        outputs=_or_none(lambda: _outputs(stats, data)) or (),
        shuffle_can_move=bool(_or_none(lambda: _shuffle_can_move(stats, job.origin.sites))),
        tokens=tokens,
    )


def _or_none(look: Callable[[], T]) -> T | None:
    """Return what a look gives, or None, since the user's data may fail in any way."""
    try:
        return look()
    except Exception as error:  # noqa: BLE001
        pass_on_interruption(error)
        return None


def _decoding(job: Job, which: Data, known: tuple[Reader, ...]) -> Decoding | None:
    """Return what a Python loader decodes in a pass, if any of that could be kept."""
    data = job.users.data(which)
    if images.keras_of_iterator(data):
        return None if images.is_kept(data) else _of_image_iterator(data)
    if job.runner.is_loop:
        return None
    if isinstance(data, Remembered):
        steps = job.users.step_limit(which)
        makers = [functools.partial(next, data.onwards())] * 3
        return decoding_of(makers, steps, known) if steps else None
    items = _items_of(data)
    if items is None:
        return None
    return decoding_of(_makers(items), length_of(items) or 0, known)


def _items_of(data: Any) -> Any:
    """Return what makes a loader's items by their index, or None if it has no such part."""
    if is_a(data, "torch", "DataLoader"):
        return data.dataset
    return data if is_indexed(data) else None


def _makers(data: Any) -> list[Callable[[], object]]:
    """Return calls that each make one item of a loader with an index."""
    return [functools.partial(data.__getitem__, index) for index in _spread(length_of(data) or 0)]


def _of_image_iterator(iterator: Any) -> Decoding:
    paths = iterator.filepaths
    size = statistics.fmean(
        len(images.resized(iterator, paths[i])) for i in _spread(len(paths))[:3]
    )
    return Decoding(len(paths), len(paths) * size / 2**20)


def _spread(count: int) -> list[int]:
    """Return some indices that lie far apart among that many."""
    return list(dict.fromkeys(round(share * (count - 1)) for share in _SPREAD)) if count else []


def _outputs(stats: InputStats, dataset: Any) -> tuple[StageOutput, ...]:
    """Measure a cache's items, if their shapes give no size or one that outgrows the memory."""
    from keras_gpuwatch.tune.live import look_at_pipeline

    item = item_stage(stats, place_for_cache(stats))
    if item.element_mib and fits_in_memory(stats.report, item.element_mib * (item.count or 0)):
        return ()
    return (look_at_pipeline.output_of(dataset, stats.position(item)),)


def _shuffle_can_move(stats: InputStats, sites: Sites) -> bool:
    """Whether a patch could put the user's `shuffle` behind a cache."""
    place = place_for_cache(stats)
    if (shuffle := movable_shuffle(stats, place)) is None:
        return False
    change = Cache(stats.data, stats.position(place.stage), moves=shuffle)
    return bool(make_patch([FitEdits(sites, stats.report, [("", (change,))])], (), read_cell).made)
