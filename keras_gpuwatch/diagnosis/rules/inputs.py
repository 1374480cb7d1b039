"""Input of any kind: the wait itself, full cores, and reading."""

import math
from collections.abc import Iterator
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.changes.model import steps_per_execution
from keras_gpuwatch.diagnosis.changes.stages import parallel_map
from keras_gpuwatch.diagnosis.changes.workers import FEWER_BYTES, more_workers
from keras_gpuwatch.diagnosis.facts import at, is_worth, of_whole, working_s
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats
from keras_gpuwatch.diagnosis.where import costliest_lines, lines_of, trial_tells
from keras_gpuwatch.record.report import Report

_TAKES = {
    "cores": "takes CPU cores from the model",
    "gil": "holds Python's GIL, which the step needs",
}


def input_bound(report: Report) -> Iterator[Cause]:
    """Find a model that waits for input. Other rules find the cause."""
    stats = input_stats(report)
    if stats is None or stats.is_part_of_short_epochs:
        return
    # Starting workers in each epoch has a cost that a short fit may well put up with.
    restarts_much = (
        not stats.starts_once
        and stats.wait_s >= thresholds.INPUT_CRITICAL_SHARE * working_s(report)
    )
    if stats.share < thresholds.STARVED and not stats.competition and not restarts_much:
        return
    evidence = {"input_wait_share": stats.share, "input_wait_ms": stats.wait_ms}
    if stats.waits_only_at_first:
        summary = "Only the first epoch waits for input, as it does while a cache fills."
        yield Cause(
            "input_bound",
            summary,
            Advice("None needed."),
            stats.wait_s,
            Cost.REMARK,
            evidence=evidence,
            lies_in="input_wait",
        )
        return
    waited = of_whole(report, stats.wait_s)
    summary = f"The model waits for input {waited}."
    if stats.takes:
        summary = (
            f"The model waits for input at least {waited}. The input also {_TAKES[stats.takes]}, "
            "and that is counted as compute."
        )
    advice = Advice(_first_aid(stats), "ready_batches")
    cost = Cost.BOUND
    if stats.loader.in_memory and (report.inputs.batch_mib or math.inf) < 1:
        summary += " Keras takes that long to hand over each batch, however small it is."
        cost = Cost.ESTIMATE  # its fix shortens more than the wait
        advice = unless_refused(steps_per_execution, report) or Advice(
            "Use larger batches. In training, the learning rate may then need tuning."
        )
    yield Cause("input_bound", summary, advice, stats.lost_s, cost, Part.INPUT, evidence)


def fewer_bytes(report: Report) -> str | None:
    """Say how a batch of this shape and type could be smaller, if it could."""
    shapes = report.inputs.batch_shapes
    values = [math.prod(filter(None, shape)) for shape in shapes]
    is_wide = len(shapes) > 1 and (shapes[-1][-1] or 0) >= thresholds.MANY_CLASSES
    if is_wide and len(shapes[-1]) > 1 and values[-1] > 2 * sum(values[:-1]):
        return (
            f"Most of a batch is its labels, of the shape {shapes[-1]}. If they are one-hot, pass "
            "class numbers and use the loss `sparse_categorical_crossentropy`."
        )
    is_large = (report.inputs.batch_mib or math.inf) >= 1
    is_table = bool(shapes) and len(shapes[0]) < 3
    if is_large and not is_table and "float" in (report.inputs.batch_dtype or ""):
        return FEWER_BYTES
    return None


def _first_aid(stats: InputStats) -> str:
    """Return the advice for this kind of loader, where no rule has found the wait's cause."""
    loader = stats.loader
    inputs = stats.report.inputs
    bytes_hint = fewer_bytes(stats.report) or "Return fewer bytes."
    if stats.workers_keep_up and loader.kind == "DataLoader":
        return (
            "The workers keep up, but receiving their batches is slow. Put fewer tensors in a "
            "batch, or on a GPU pass `pin_memory=True`, which receives them in the background."
        )
    if stats.workers_keep_up:
        fix = "Put fewer arrays in a batch."
        if (inputs.batch_mib or 0.0) >= 1:
            fix = bytes_hint
        return f"The workers keep up, but passing their batches to TensorFlow is slow. {fix}"
    if loader.kind == "arrays" and not loader.in_memory:
        return "The arrays are read from a file. If they fit, load them first: `x = np.array(x)`."
    if loader.kind == "arrays":
        return f"Keras gathers each batch from the arrays, and that goes by the bytes. {bytes_hint}"
    if loader.kind == "grain":
        return "Raise `ReadOptions.num_threads`, or add `mp_prefetch` for work in Python."
    return less_work(stats)


def less_work(stats: InputStats) -> str:
    """Return the advice for a slow loader, by what its samples were seen to do."""
    report = stats.report
    samples = stats.report.inputs.samples
    each_epoch = samples.each_epoch if samples else None
    if each_epoch == "same":
        return (
            "The second epoch's samples were the first's, so make them once, before training, and "
            "keep them in arrays or a file."
        )
    fix = "Do less work for each batch."
    if lines_of(report, "input"):
        fix = "Make that code cheaper."
    if each_epoch == "fresh":
        fix += (
            " The samples differ from epoch to epoch, so only work before their draws can be kept."
        )
    if report.kind == "fit" and report.environment.settings.loop == "fit":
        fix += f" {trial_tells(report, 'what workers and kept data would gain')}"
    return fix


def slow_line(report: Report) -> Iterator[Cause]:
    """Find the place of a wait that no other rule explains."""
    stats = input_stats(report)
    lines = lines_of(report, "input")
    if stats is None or not stats.is_starved or not is_worth(report, stats.wait_s):
        return
    if costliest_lines(lines, stats.wait_s):
        yield Cause(
            "slow_line",
            f"The input gives a batch only every {stats.batch_ms:.3g} ms.",
            Advice(less_work(stats)),
            stats.lost_s - (report.time_detail.loader_hooks_s or 0.0),
            part=Part.INPUT,
            evidence={"place": lines[0].place},
        )


def cpu_saturated(report: Report) -> Iterator[Cause]:
    """Find a starved model on a machine whose cores are too busy for more workers."""
    stats = input_stats(report)
    if stats is None or stats.load is None or not stats.is_starved or stats.loader.in_memory:
        return
    if stats.is_gil_bound or not (stats.is_saturated or stats.competition == "cores"):
        return
    load = stats.load
    loading = stats.loader_cores or 0.0
    ours = load.process_cores + (loading if stats.loader.processes else 0.0)
    fix = f"{less_work(stats)} More cores would help too."
    if ours < stats.busy_cores / 2:
        fix = f"Other programs keep {stats.busy_cores - ours:.1f} of them busy: stop those first."
    yield Cause(
        "cpu_saturated",
        f"The input needs {loading:.1f} cores, and {stats.busy_cores:.1f} of {load.cores:g} are "
        "busy already, so more workers would not help.",
        Advice(fix),
        stats.lost_s,
        Cost.ESTIMATE,
        Part.INPUT,
        {"busy_cores": stats.busy_cores, "process_cores": load.process_cores, "cores": load.cores},
    )


def reads_per_byte(stats: InputStats) -> float:
    """Return the bytes that the loader reads for each one that it delivers, or 0 if unknown.

    Results from loader processes arrive through pipes, which count as reads too.
    """
    load = stats.load
    batch_mib = stats.report.inputs.batch_mib
    if load is None or not batch_mib or stats.loader.processes:
        return 0.0
    rate = load.file_read_mib_per_s or 0.0
    if rate < thresholds.HEAVY_READ_MIB_PER_S:
        return 0.0
    return rate * stats.step_ms / 1000 / batch_mib


def is_serial_by_lock(stats: InputStats) -> bool:
    """Whether it reads files while h5py, which has one lock for all threads, has a dataset open."""
    if stats.loader.processes or stats.load is None:
        return False
    reads = (stats.load.file_read_mib_per_s or 0.0) >= thresholds.HEAVY_READ_MIB_PER_S
    return stats.loader.uses_hdf5 and reads


def wasted_reads(report: Report) -> Iterator[Cause]:
    """Find a loader that reads far more than it delivers, or reads under h5py's lock."""
    stats = input_stats(report)
    if stats is None or not stats.is_starved or stats.loader.kind in ("tf.data", "arrays"):
        return
    loader = stats.loader
    ratio = reads_per_byte(stats)
    locked = is_serial_by_lock(stats)
    # A loader that only waits for its files is told of their storage instead.
    is_wasteful = ratio >= thresholds.WASTED_READS and (locked or not stats.loader_sleeps)
    if not is_wasteful and not locked:
        return
    subject = f"The {loader.kind} `{loader.name}`{at(loader.place)}"
    summary = f"{subject} reads {ratio:.0f} times as many bytes as it delivers."
    fix = (
        "Load the data into memory once if it fits, or store it as it is read: one row per chunk, "
        "and images at the size that the model takes. Reading consecutive rows would help too, but "
        "then the same samples always share a batch."
    )
    if not is_wasteful:
        summary = f"{subject} reads files while an HDF5 dataset is open."
        fix = "Load the data into memory once if it fits, or open the file in each worker process."
    if locked:
        summary += " Threads cannot help: h5py has one lock for all of them."
    evidence = {"bytes_read_per_byte": ratio or None, "locked": locked}
    advice = Advice(fix)
    yield Cause("wasted_reads", summary, advice, stats.lost_s, part=Part.INPUT, evidence=evidence)


def slow_storage(report: Report) -> Iterator[Cause]:
    """Find a loader that mostly sleeps while files are read."""
    stats = input_stats(report)
    if stats is None or stats.load is None or not stats.is_starved:
        return
    load = stats.load
    from_files = 0.0 if stats.loader.processes else load.file_read_mib_per_s or 0.0
    rate = max(load.disk_read_mib_per_s or 0.0, from_files)
    if rate < thresholds.HEAVY_READ_MIB_PER_S or not stats.loader_sleeps or stats.workers_keep_up:
        return
    # Reading several files at once hides the wait, where moving the data may not be possible.
    advice = more_workers(stats) or unless_refused(parallel_map, stats) or Advice("")
    move = "copy the data to a local SSD, or keep the files' bytes in memory once read."
    text = f"If so, {move}"
    if advice.text:
        text = f"{advice.text} If that is not enough, {move}"
    yield Cause(
        "slow_storage",
        f"The loader mostly sleeps while files are read at {rate:.3g} MiB/s, which points to slow "
        "storage.",
        replace(advice, text=text),
        stats.lost_s,
        part=Part.INPUT,
        evidence={"read_mib_per_s": rate, "disk_read_mib_per_s": load.disk_read_mib_per_s},
    )
