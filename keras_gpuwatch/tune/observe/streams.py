"""Observes the samples that a fit consumes, over two epochs."""

import contextlib
import gc
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_gpuwatch.backends.randomness import seed_globally, watching_draws
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.observation import Pass, Stream
from keras_gpuwatch.tune.judge.draws import REMAKES
from keras_gpuwatch.tune.live import fit_setup
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Job
from keras_gpuwatch.tune.live.weights import reading_to_build
from keras_gpuwatch.tune.observe.reach import Reach
from keras_gpuwatch.tune.observe.replay import replayed, sources_of
from keras_gpuwatch.tune.observe.sketch import form_of, on_host, pass_of, sketch, width_of

_LEAST_BATCHES = 6
_MOST_SAMPLES = 100_000
_KEPT_BATCHES = 16
_KEPT_BYTES = 2**27
_LEAST_CHANGES = 8  # of label, from one sample of a batch to the next

# For data that takes too long to read whole: how many samples to read, and how many a batch has.
Extents = dict[Data, tuple[int, int]]
Pace = tuple[float, int]  # the seconds that a batch takes to make, and its size


@dataclass(frozen=True)
class Seen:
    """What was read of one part of the data."""

    stream: Stream
    batches: list[Any]  # the first few
    batch_s: float = 0.0


@dataclass
class _Reading:
    """One part of the data, as it is being read."""

    steps: int | None
    seconds: float  # for a pass
    most_samples: float
    passes: list[Pass] = field(default_factory=list)
    batches: list[Any] = field(default_factory=list)
    rows: list[tuple[Any, Any]] = field(default_factory=list)  # of this pass
    samples: int = 0
    began: float = 0.0
    batch_s: float = 0.0
    is_cut: bool = False

    def add(self, batch: Any) -> bool:
        """Note a batch, and return whether to leave the pass here."""
        batch = on_host(batch)
        if not self.passes and self._has_room():
            self.batches.append(batch)
        self.rows.append(sketch(batch))
        self.samples += len(self.rows[-1][0])
        count = len(self.rows)
        if count == 1:
            self.began = time.monotonic()
        if not self.passes and count > 3:
            self.batch_s = (time.monotonic() - self.began) / (count - 1)
            self.is_cut |= _is_too_long(max(self.steps or 0, count), self.batch_s, self.seconds)
        self.is_cut |= self.samples > self.most_samples and count > _LEAST_BATCHES
        return self.is_cut

    def end_pass(self, drew_random: bool) -> None:
        if self.rows:
            self.passes.append(pass_of(self.rows, drew_random))
        self.rows = []
        self.samples = 0

    def _has_room(self) -> bool:
        """Whether to keep one more batch whole."""
        if len(self.batches) < 2:
            return True
        kept_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(self.batches))
        return len(self.batches) < _KEPT_BATCHES and kept_bytes < _KEPT_BYTES


def observe_original(
    job: Job, seconds: float, deadline: float, pace: Pace | None
) -> tuple[dict[Data, Seen], Extents]:
    """Read the data whole if each pass takes under `seconds`, and otherwise shorten its source.

    Args:
        pace: That of the training data, where it is known beforehand.
    """
    extents = Extents()
    for which in job.users.parts:
        steps = job.steps(job.users, which) or 0
        known = pace if which == "training" else None
        if steps > _LEAST_BATCHES:
            known = known or _probed_pace(job, which)
        if known and _is_too_long(steps, known[0], seconds):
            extents[which] = _extent(job, which, known, seconds)
    seen, readings = _observe(job, (), extents, seconds, deadline)
    more = Extents()
    for which, reading in readings.items():
        must_shorten = reading.is_cut or _steps_until_repeat(job, which)
        if must_shorten and reading.passes and which not in extents:
            measured = reading.batch_s, max(reading.passes[0].batch_sizes)
            more[which] = _extent(job, which, measured, seconds)
    if more:
        seen = observe(job, (), extents | more, deadline)
    return seen, extents | more


def observe(
    job: Job, changes: Sequence[Change], extents: Extents, deadline: float
) -> dict[Data, Seen]:
    """Read as much of the data, with those changes, as was read of the original's."""
    return _observe(job, changes, extents, math.inf, deadline)[0]


def stop_reading_ahead() -> None:
    """Free the iterators of passes that were left early, whose threads go on using the loader."""
    gc.collect()


def with_remade_batch(job: Job, stream: Stream, deadline: float) -> Stream:
    """Where the training data is random, add the variants that its augmentation makes."""
    if stream.remade or not stream.is_random:
        return stream
    with ignoring(Exception):  # a loader need not be able to make one batch twice
        batches, elements = fit_setup.remade(_fresh(job, ()).data("training"), REMAKES)
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, batches)
        rows = [sketch(on_host(batch)) for batch in in_time]
        origin = sketch((on_host(elements),))[0] if elements else _telling(rows[0][1])
        return replace(stream, remade=pass_of(rows, drew_random=True), remade_from=origin)
    return stream


def with_replay(
    job: Job, changes: Sequence[Change], which: Data, stream: Stream, count: int, deadline: float
) -> Stream:
    """Add `count` batches that are made one by one, from draws that every version gets."""
    data = _fresh(job, changes).data(which)
    return replace(stream, replay=replayed(data, count, job.epochs or 1, deadline))


def _is_too_long(steps: int, batch_s: float, seconds: float) -> bool:
    return steps > _LEAST_BATCHES and steps * batch_s > seconds


def _probed_pace(job: Job, which: Data) -> Pace | None:
    """Time a loader with an index on two batches, which spares a read only to learn its pace."""
    data = job.users.data(which)
    if not fit_setup.is_indexed(data):
        return None
    job.objects.restore()
    workers = max(job.users.workers(which)[0], 1)
    times = []
    with ignoring(Exception):  # it may need an epoch to have begun
        for index in range(2):
            began = time.monotonic()
            batch = data[index]
            times.append(time.monotonic() - began)
        return min(times) / workers, len(sketch(on_host(batch))[0])
    return None


def _extent(job: Job, which: Data, pace: Pace, seconds: float) -> tuple[int, int]:
    """Return how many samples can be read in that time, and how many a batch has."""
    batch_s, size = pace
    batches = max(min(0.8 * seconds / (batch_s or 1e-9), _MOST_SAMPLES / size), _LEAST_BATCHES)
    return int(min(batches, _steps_until_repeat(job, which) or math.inf)) * size, size


def _steps_until_repeat(job: Job, which: Data) -> float | None:
    """Return the steps in one pass, for a pipeline that repeats under a limit on its steps."""
    if not job.users.step_limit(which):
        return None
    return pass_steps(job.loader(job.users, which))


def _telling(labels: Any) -> Any:
    """Return a batch's labels, if they are mixed enough to tell it from another batch."""
    changes = (labels[1:] != labels[:-1]).any(axis=1).sum()
    return labels if changes >= _LEAST_CHANGES else None


def _observe(
    job: Job, changes: Sequence[Change], extents: Extents, seconds: float, deadline: float
) -> tuple[dict[Data, Seen], dict[Data, _Reading]]:
    setup = _fresh(job, changes)
    codes = {which: Reach(sources_of(setup, which), [job.model]).code for which in setup.parts}
    short, cut = _shortened(job, setup, extents)
    readings = _read(job, short, extents, seconds, deadline)
    if cut or any(reading.is_cut for reading in readings.values()):
        stop_reading_ahead()
    seen = {}
    for which, reading in readings.items():
        if reading.passes:
            is_split_off = setup.data(which) is None  # from training's arrays, and so as short
            is_shortened = which in extents or (is_split_off and "training" in extents)
            stream = _stream(job, setup, which, reading, is_shortened, which in cut)
            workers = max(setup.workers(which)[0], 1)
            stream = replace(stream, code=codes[which])
            seen[which] = Seen(stream, reading.batches, reading.batch_s * workers)
    return seen, readings


def _shortened(job: Job, setup: FitSetup, extents: Extents) -> tuple[FitSetup, set[Data]]:
    """Return the setup on those extents, and the parts whose passes can only be left early."""
    short = setup
    cut = set(extents)
    for which, (samples, size) in extents.items():
        if which not in setup.parts:
            continue
        if shorter := fit_setup.shortened(short, which, job.model, samples, size):
            short = shorter
            cut.remove(which)
        elif setup.data(which) is not None:
            steps = math.ceil(samples / size)
            short = short.with_step_limit(which, min(steps, job.steps(setup, which) or steps))
    return short, cut


def _fresh(job: Job, changes: Sequence[Change]) -> FitSetup:
    """Return the fit with those changes, from the state and the seeds that every read gets."""
    job.objects.restore()
    seed_globally()
    return job.setup(changes)


def _read(
    job: Job, setup: FitSetup, extents: Extents, seconds: float, deadline: float
) -> dict[Data, _Reading]:
    """Read two epochs through `fit`, and note in which of them random numbers were drawn."""
    readings = {
        which: _Reading(
            job.steps(setup, which),
            math.inf if which in extents else seconds,
            4 * extents.get(which, (_MOST_SAMPLES,))[0],
        )
        for which in setup.parts
    }

    with contextlib.ExitStack() as stack:
        has_drawn = stack.enter_context(watching_draws(job.objects.generators))
        if job.reads_to_build and not setup.builds_first:
            stack.enter_context(reading_to_build(job.model))
        drew: dict[Data, bool] = {}

        def by_part(which: Data, batch: Any) -> bool:
            if which == "validation" and "training" not in drew:
                drew["training"] = has_drawn()
            return time.monotonic() > deadline or readings[which].add(batch)

        def end_epoch() -> None:
            drew["validation" if drew else "training"] = has_drawn()
            for which, reading in readings.items():
                reading.end_pass(drew.get(which, False))
            drew.clear()

        job.runner.read(setup, 2, by_part, end_epoch)
    if time.monotonic() > deadline:
        raise OutOfTime
    return readings


def _stream(
    job: Job, setup: FitSetup, which: Data, reading: _Reading, is_shortened: bool, is_cut: bool
) -> Stream:
    """Describe what was read, with what the loader's structure tells."""
    loader = job.loader(setup, which)
    is_cut = is_cut or reading.is_cut
    steps: int | None = len(reading.passes[0].batch_sizes)
    if is_shortened or is_cut:
        steps = job.steps(setup, which)
    _, has_processes = setup.workers(which)
    stages = [(stage.kind, stage.parallel_calls) for stage in loader.stages]
    stream = Stream(
        tuple(reading.passes),
        form_of(reading.batches[0]),
        steps,
        is_shortened=is_shortened,
        is_cut=is_cut,
        has_random_stage=any(stage.is_random for stage in loader.stages) or has_processes,
        cached=_cached(loader),
        delivery=repr((stages, setup.workers(which))),
        shuffle_reach=_shuffle_reach(setup, which),
        widths=tuple(map(width_of, reading.batches)),
    )
    return _with_hazards_of_workers(job, setup, which, stream)


def _shuffle_reach(setup: FitSetup, which: Data) -> int | None:
    """Return how many elements are mixed. Two epochs would not show that of arrays, which may
    keep one order on TensorFlow."""
    data, given = setup.data(which), setup.arguments
    if which == "training" and fit_setup.is_arrays(data):
        rows = int(len(next(leaves(data))) * (1 - (given.get("validation_split") or 0.0)))
        return rows if given.get("shuffle", True) else 0
    return shuffle_reach_of(data)


def shuffle_reach_of(data: Any) -> int | None:
    """Return how many elements a pipeline mixes, or None for any other data."""
    if not fit_setup.is_pipeline(data):
        return None
    from keras_gpuwatch.tune.observe.pipelines import shuffle_reach

    return shuffle_reach(data)


def pass_steps(loader: Loader) -> float | None:
    """Return the batches in one pass over its data, for a pipeline that repeats."""
    kinds = [stage.kind for stage in loader.stages]
    if "Repeat" not in kinds:
        return None
    position = kinds.index("Repeat")
    count = loader.stages[position - 1].count or -1
    each = math.prod(stage.size or 1 for stage in loader.stages[position:] if "Batch" in stage.kind)
    return math.ceil(count / each) if count > 0 else math.inf


def _cached(loader: Loader) -> frozenset[str]:
    """Return what a pipeline has before its last cache, as `Stream.cached` names it."""
    caches = [position for position, stage in enumerate(loader.stages) if stage.kind == "Cache"]
    found = set()
    for stage in loader.stages[: max(caches, default=0)]:
        if stage.is_random:
            found.add("random")
        elif stage.calls_python:
            found.add("generator" if stage.kind == "Generator" else "function")
    return frozenset(found)


def _with_hazards_of_workers(job: Job, setup: FitSetup, which: Data, stream: Stream) -> Stream:
    """Make a few batches here, to find shared state that two passes may not show."""
    data = setup.data(which)
    count, processes = setup.workers(which)
    if not count or not fit_setup.is_indexed(data):
        return stream

    def made(index: int, restores: bool = True) -> tuple[Any, list[int]]:
        if restores:
            job.objects.restore()
        rows = sketch(on_host(data[index]))[0]
        return rows, [file.tell() for file in job.objects.files if not file.closed]

    first, places = made(0)
    following, _ = made(0, restores=False)
    again, _ = made(0)
    _, moved = made((fit_setup.length_of(data) or 1) - 1)
    # A batch that is random, and yet the same from the same state, is the same in each fork.
    goes_by_state = np.array_equal(first, again) and not np.array_equal(first, following)
    forks = processes and bool(job.loader(setup, which).forks)
    return replace(
        stream,
        workers_copy_randomness=forks and goes_by_state,
        workers_share_file=places != moved and (processes or not job.objects.has_lock),
    )
