"""Observes the samples that a fit consumes, over two epochs."""

import contextlib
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
from keras_gpuwatch.tune.observe.sketch import form_of, on_host, sketch, width_of

_LEAST_BATCHES, _MOST_SAMPLES = 6, 100_000
_KEPT_BATCHES, _KEPT_BYTES = 16, 2**27
_LEAST_CHANGES = 8

# For data that takes too long to read whole: how many samples to read, and how many a batch has.
Extents = dict[Data, tuple[int, int]]


@dataclass(frozen=True)
class Seen:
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
        batch = on_host(batch)
        kept = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(self.batches))
        if not self.passes and len(self.batches) < (_KEPT_BATCHES if kept < _KEPT_BYTES else 2):
            self.batches.append(batch)
        self.rows.append(sketch(batch))
        self.samples += len(self.rows[-1][0])
        count, now = len(self.rows), time.monotonic()
        self.began = now if count == 1 else self.began
        if not self.passes and count > 3:
            self.batch_s = (now - self.began) / (count - 1)
            steps = max(self.steps or 0, count)
            self.is_cut |= steps > _LEAST_BATCHES and steps * self.batch_s > self.seconds
        self.is_cut |= self.samples > self.most_samples and count > _LEAST_BATCHES
        return self.is_cut

    def end_pass(self, drew_random: bool) -> None:
        if self.rows:
            inputs, labels = map(np.concatenate, zip(*self.rows, strict=True))
            self.passes.append(
                Pass(inputs, labels, tuple(len(x) for x, _ in self.rows), drew_random)
            )
        self.rows, self.samples = [], 0


def observe_original(
    job: Job, seconds: float, deadline: float, pace: tuple[float, int] | None
) -> tuple[dict[Data, Seen], Extents]:
    """Read the data whole if each pass takes under `seconds`, and otherwise shorten its source.

    Args:
        pace: The time and the size of a training batch, where those are known beforehand.
    """

    def extent(batch_s: float, size: int, most: float | None) -> tuple[int, int]:
        batches = min(0.8 * seconds / (batch_s or 1e-9), _MOST_SAMPLES / size)
        return int(min(max(batches, _LEAST_BATCHES), most or math.inf)) * size, size

    users, extents = job.users, Extents()
    repeats = {
        one: users.step_limit(one) and pass_steps(job.loader(users, one)) for one in users.parts
    }
    if pace and max(seconds / pace[0], _LEAST_BATCHES) < (job.steps(users, "training") or 0):
        extents["training"] = extent(*pace, repeats["training"])
    seen, readings = _observe(job, (), extents, seconds, deadline)
    more = {
        which: extent(one.batch_s, max(one.passes[0].batch_sizes), repeats[which])
        for which, one in readings.items()
        if one.passes and which not in extents and (one.is_cut or repeats[which])
    }
    return (observe(job, (), extents | more, deadline) if more else seen), extents | more


def observe(
    job: Job, changes: Sequence[Change], extents: Extents, deadline: float
) -> dict[Data, Seen]:
    return _observe(job, changes, extents, math.inf, deadline)[0]


def with_remade_batch(job: Job, stream: Stream, deadline: float) -> Stream:
    """Where the training data is random, add the variants that its augmentation makes."""
    if not stream.is_random:
        return stream
    with ignoring(Exception):  # a loader need not be able to make one batch twice
        reading = _Reading(None, math.inf, math.inf)
        batches, elements = fit_setup.remade(_fresh(job, ()).data("training"), REMAKES)
        for batch in itertools.takewhile(lambda _: time.monotonic() < deadline, batches):
            reading.add(batch)
        origin = sketch((on_host(elements),))[0] if elements else _telling(reading.rows[0][1])
        reading.end_pass(True)
        return replace(stream, remade=reading.passes[0], remade_from=origin)
    return stream


def with_replay(
    job: Job, changes: Sequence[Change], which: Data, stream: Stream, count: int, deadline: float
) -> Stream:
    """Add `count` batches that are made one by one, from draws that every version gets."""
    data = _fresh(job, changes).data(which)
    return replace(stream, replay=replayed(data, count, job.epochs or 1, deadline))


def _telling(labels: Any) -> Any:
    """A batch's labels, if they are mixed enough to tell it from another batch."""
    return labels if (labels[1:] != labels[:-1]).any(axis=1).sum() >= _LEAST_CHANGES else None


def _observe(
    job: Job, changes: Sequence[Change], extents: Extents, seconds: float, deadline: float
) -> tuple[dict[Data, Seen], dict[Data, _Reading]]:
    setup = short = _fresh(job, changes)
    codes = {which: Reach(sources_of(setup, which), [job.model]).code for which in setup.parts}
    uncut: set[Data] = set()
    for which, (samples, size) in extents.items():
        if which in setup.parts and (
            shorter := fit_setup.shortened(short, which, job.model, samples, size)
        ):
            short = shorter
            uncut.add(which)
        elif setup.data(which) is not None:
            steps = math.ceil(samples / size)
            short = short.with_step_limit(which, min(steps, job.steps(setup, which) or steps))
    readings = _read(job, short, extents, seconds, deadline)
    seen = _seen(job, setup, readings, extents, uncut)
    for which, part in seen.items():
        seen[which] = replace(part, stream=replace(part.stream, code=codes[which]))
    return seen, readings


def _fresh(job: Job, changes: Sequence[Change]) -> FitSetup:
    job.objects.restore()
    seed_globally()
    return job.setup(changes)


def _read(
    job: Job, setup: FitSetup, extents: Extents, seconds: float, deadline: float
) -> dict[Data, _Reading]:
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
            for which, one in readings.items():
                one.end_pass(drew.get(which, False))
            drew.clear()

        job.runner.read(setup, 2, by_part, end_epoch)
    if time.monotonic() > deadline:
        raise OutOfTime
    return readings


def _seen(
    job: Job, setup: FitSetup, readings: dict[Data, _Reading], extents: Extents, uncut: set[Data]
) -> dict[Data, Seen]:
    found = {}
    for which, one in ((which, one) for which, one in readings.items() if one.passes):
        loader, is_short = job.loader(setup, which), which in extents
        is_cut = one.is_cut or (is_short and which not in uncut)
        stream = Stream(
            tuple(one.passes),
            form_of(one.batches[0]),
            job.steps(setup, which) if is_short or is_cut else len(one.passes[0].batch_sizes),
            is_shortened=is_short,
            is_cut=is_cut,
            has_random_stage=any(s.is_random for s in loader.stages) or setup.workers(which)[1],
            cached=_cached(loader),
            delivery=repr(
                ([(s.kind, s.parallel_calls) for s in loader.stages], setup.workers(which))
            ),
            shuffle_reach=_shuffle_reach(setup, which),
            widths=tuple(map(width_of, one.batches)),
        )
        stream = _with_hazards_of_workers(job, setup, which, stream)
        found[which] = Seen(stream, one.batches, one.batch_s * max(setup.workers(which)[0], 1))
    return found


def _shuffle_reach(setup: FitSetup, which: Data) -> int | None:
    """On TensorFlow, shuffled arrays may keep one order, so two epochs would not show this."""
    data, given = setup.data(which), setup.arguments
    if which == "training" and fit_setup.is_arrays(data):
        rows = int(len(next(leaves(data))) * (1 - (given.get("validation_split") or 0.0)))
        return rows if given.get("shuffle", True) else 0
    return shuffle_reach_of(data)


def shuffle_reach_of(data: Any) -> int | None:
    if not fit_setup.is_pipeline(data):
        return None
    from keras_gpuwatch.tune.observe.pipelines import shuffle_reach

    return shuffle_reach(data)


def pass_steps(loader: Loader) -> float | None:
    """For a pipeline that repeats, the batches in one pass over its data."""
    kinds = [stage.kind for stage in loader.stages]
    if "Repeat" not in kinds:
        return None
    position = kinds.index("Repeat")
    count = loader.stages[position - 1].count or -1
    each = math.prod(one.size or 1 for one in loader.stages[position:] if "Batch" in one.kind)
    return math.ceil(count / each) if count > 0 else math.inf


def _cached(loader: Loader) -> frozenset[str]:
    last = max((n for n, stage in enumerate(loader.stages) if stage.kind == "Cache"), default=0)
    return frozenset(
        "random" if stage.is_random else "generator" if stage.kind == "Generator" else "function"
        for stage in loader.stages[:last]
        if stage.is_random or stage.calls_python
    )


def _with_hazards_of_workers(job: Job, setup: FitSetup, which: Data, stream: Stream) -> Stream:
    """What two passes may not show: make one batch here, and see what that touches."""
    data, (count, processes) = setup.data(which), setup.workers(which)
    if not count or not fit_setup.is_indexed(data):
        return stream

    def made(index: int, restores: bool = True) -> tuple[Any, list[int]]:
        if restores:
            job.objects.restore()
        rows = sketch(on_host(data[index]))[0]
        return rows, [file.tell() for file in job.objects.files if not file.closed]

    (first, places), (following, _), (again, _) = made(0), made(0, restores=False), made(0)
    moved = made((fit_setup.length_of(data) or 1) - 1)[1]
    # A batch that is random, and yet the same from the same state, is the same in each fork.
    goes_by_state = np.array_equal(first, again) and not np.array_equal(first, following)
    return replace(
        stream,
        workers_copy_randomness=processes
        and goes_by_state
        and bool(job.loader(setup, which).forks),
        workers_share_file=places != moved and (processes or not job.objects.has_lock),
    )
