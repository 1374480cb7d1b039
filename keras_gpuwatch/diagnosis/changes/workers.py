"""Workers for a loader written in Python."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.changes.advice import (
    Advice,
    Refused,
    before_fit,
    require_arguments_of_fit,
    the_call,
    unless_refused,
    variable_of,
)
from keras_gpuwatch.diagnosis.changes.rewrite import slow_indexing
from keras_gpuwatch.diagnosis.facts import at, is_on_cpu
from keras_gpuwatch.diagnosis.input_stats import InputStats, input_stats
from keras_gpuwatch.record.changes import Workers

FEWER_BYTES = (
    "If the values were 8-bit, as images are, keep them `uint8` and begin the model with "
    "`keras.layers.Rescaling(1 / 255)`, which then takes raw values wherever the model is used."
)
_OWN_RANDOMNESS = (
    "Draw random numbers from an `np.random.default_rng()` made inside {}: forked workers all "
    "start from the same `np.random` seed."
)
_SPLIT_STREAM = (
    "Each worker runs all of `__iter__`, so split the stream there, before the costly work: "
    "`info = torch.utils.data.get_worker_info()`, then `itertools.islice(items, info.id, None, "
    "info.num_workers)`. Each worker ends with a partial batch of its own."
)
_GUARD = (
    'Where workers are spawned, the script needs `if __name__ == "__main__":`, and the class must '
    "be importable."
)
_CUT_EPOCHS = (
    "With `steps_per_epoch` below its length, workers start over in each epoch and so change "
    "which batches are seen: remove that argument first."
)


def more_workers(stats: InputStats) -> Advice | None:
    """Advise workers for a finding, unless the loader has as many as are likely to help.

    Where the time goes to a line that needs rewriting, that is the advice in their place.
    """
    if rewrite := slow_indexing(stats):
        return rewrite
    needs_processes = stats.is_gil_bound and not stats.loader.processes
    if needs_processes and stats.cores <= 1:
        return None
    if not needs_processes and _needed(stats) <= (stats.loader.workers or 0):
        return None
    return unless_refused(loader_workers, stats)


def loader_workers(stats: InputStats) -> list[Advice]:
    """Propose workers, the likeliest count first. They are processes if it holds the GIL."""
    loader, training = stats.loader, input_stats(stats.report)
    if loader.workers is None or loader.kind not in ("PyDataset", "generator", "DataLoader"):
        raise Refused("only a `PyDataset` or a `DataLoader` has workers")
    is_same_class = stats.data == "validation" and loader.name == stats.report.inputs.loader.name
    if training and is_same_class and training.is_starved:  # one class gets one setting
        return [_advice(stats, *_ways(training)[0])]
    ways = [way for way in _ways(stats) if way != (loader.workers, loader.processes)]
    if not ways:
        raise Refused("the loader has as many workers as could help")
    return [_advice(stats, *way) for way in ways]


def _needed(stats: InputStats) -> int:
    """Return how many workers would keep up with the model."""
    has = stats.loader.workers or 0
    if stats.is_gil_bound and not stats.loader.processes:  # threads may be hiding waits for files
        return min(max(stats.workers_for(stats.batch_ms), has), thresholds.MAX_WORKERS)
    return stats.workers_for(stats.batch_ms * max(has, 1))


def _ways(stats: InputStats) -> list[tuple[int, bool]]:
    """Return each count that is worth a trial, and whether its workers are processes."""
    loader, count = stats.loader, _needed(stats)
    processes = stats.is_gil_bound or loader.processes or loader.kind == "DataLoader"
    is_unknown = stats.load is None or stats.load.loader_cores is None  # as it is off Linux
    most = thresholds.MAX_WORKERS if stats.loader_sleeps or is_unknown else stats.cores
    ways = [(count, processes), (max(min(2 * count, most), count), processes)]
    if not stats.loader_sleeps:
        ways.append((min(count, max(stats.cores, 2)), loader.kind == "DataLoader" or not processes))
    return list(dict.fromkeys(ways))


def _advice(stats: InputStats, count: int, processes: bool) -> Advice:
    queue = _queue_for(stats, count)
    change = _change(stats, count, processes, queue)
    parts, can_be_tried = _instructions(stats, change)
    if processes and not stats.loader.processes and _may_spawn(stats):
        parts.append(_GUARD)
    if threads := change.torch_threads:
        parts.append(f"Call `torch.set_num_threads({threads})` too, to leave the workers cores.")
    held_mib = queue * (stats.report.inputs.batch_mib or 0.0)
    if held_mib > thresholds.QUEUE_MIB:
        parts.append(f"The queued batches take {held_mib / 1024:.1f} GiB of RAM.")
    settings = {
        "workers": count,
        "max_queue_size": queue,
        "use_multiprocessing": processes,
        "torch_threads": threads,
    }
    if not can_be_tried:
        return Advice(" ".join(parts), None, settings)
    return Advice(" ".join(parts), "loader_workers", settings, (change,))


def _change(stats: InputStats, count: int, processes: bool, queue: int) -> Workers:
    loader, settings = stats.loader, stats.report.environment.settings
    is_keras_loader = loader.kind != "DataLoader"
    reads_ahead = settings.backend != "tensorflow" and stats.report.kind != "predict"
    return Workers(
        stats.data,
        count,
        processes,
        queue=queue if is_keras_loader and queue > thresholds.QUEUE_BATCHES else None,
        torch_threads=_torch_threads(stats, count),
        builds_first=_trains_with_keras3_workers(stats) and reads_ahead and not loader.workers,
        of_fit=settings.keras2 and is_keras_loader,
    )


def _trains_with_keras3_workers(stats: InputStats) -> bool:
    settings = stats.report.environment.settings
    is_keras3_fit = not settings.keras2 and settings.loop == "fit"
    return is_keras3_fit and stats.data == "training" and stats.loader.kind != "DataLoader"


def _instructions(stats: InputStats, change: Workers) -> tuple[list[str], bool]:
    """Return the sentences that say how to make the change, and whether `try` can make it."""
    loader, settings = stats.loader, stats.report.environment.settings
    if loader.kind == "DataLoader":
        parts = [f"Create the `DataLoader` for {stats.data} with `num_workers={change.count}`."]
        if loader.is_stream and not loader.workers:
            parts.append(_SPLIT_STREAM)
        return parts, not loader.is_stream
    if settings.loop == "custom":
        return [_for_own_loop(stats, change.count, change.processes)], False
    parts = _for_keras(stats, change)
    steps = settings.steps_per_epoch
    if _trains_with_keras3_workers(stats) and steps and steps < (loader.batches or 0):
        return [*parts, _CUT_EPOCHS], False
    return parts, loader.kind != "generator"


def keras_arguments(change: Workers) -> dict[str, int | bool]:
    """Return the arguments for a `PyDataset`, or Keras 2's `fit`, that are no defaults."""
    given = {"use_multiprocessing": change.processes, "max_queue_size": change.queue}
    return {"workers": change.count, **{name: value for name, value in given.items() if value}}


def _for_keras(stats: InputStats, change: Workers) -> list[str]:
    loader, report = stats.loader, stats.report
    name = variable_of(stats)
    values = keras_arguments(change)
    keras2 = report.environment.settings.keras2
    arguments = ", ".join(f"{key}={value}" for key, value in values.items())
    how = f"call `super().__init__({arguments})` in its constructor"
    if keras2:
        require_arguments_of_fit(report)
        how = f"pass `{arguments}` to {the_call(report)}"
    if loader.kind == "generator":
        base = "Sequence" if keras2 else "PyDataset"
        parts = [f"Make the generator{at(loader.place)} a `keras.utils.{base}`, and {how}."]
        if report.kind == "fit":
            parts.append("Keras shuffles the order of such batches, unless `shuffle=False`.")
    elif name and not keras2:
        code = "; ".join(f"{name}.{key} = {value}" for key, value in values.items())
        parts = [f"Give `{loader.name}`{at(loader.place)} `{arguments}`.", before_fit(stats, code)]
    else:
        parts = [f"For `{loader.name}`{at(loader.place)}, {how}."]
    if change.builds_first:
        call = "`test_on_batch` on its first batch"
        if name:
            call = f"`{report.source.model or 'model'}.test_on_batch(*{name}[0])`"
        parts.append(
            f"Call {call} before `{report.kind}` too, or Keras reads ahead to build the model, "
            "and epochs then skip batches."
        )
    if not loader.workers:
        parts.append("`__getitem__` must go by its index alone, and be safe for several workers.")
    if change.processes and not loader.processes:
        parts.append(_OWN_RANDOMNESS.format("`__getitem__`"))
    return parts


def _for_own_loop(stats: InputStats, workers: int, processes: bool) -> str:
    pool = "ProcessPoolExecutor" if processes else "ThreadPoolExecutor"
    text = (
        f"Make the batches of `{stats.loader.name}`{at(stats.loader.place)} ahead of the loop, "
        f"and in order: `pool = concurrent.futures.{pool}({workers})`, keep {2 * workers} calls of "
        "`pool.submit(load_batch, index)` pending, and take the oldest one's `result()`."
    )
    return f"{text} {_OWN_RANDOMNESS.format('it')}" if processes else text


def _queue_for(stats: InputStats, workers: int) -> int:
    """Return a queue's length: two batches for each worker, as far as memory allows."""
    batch_mib = stats.report.inputs.batch_mib
    fits = int(thresholds.QUEUE_MIB / batch_mib) if batch_mib else 2 * workers
    return max(min(2 * workers, fits), workers, thresholds.QUEUE_BATCHES)


def _torch_threads(stats: InputStats, workers: int) -> int | None:
    """Return how many threads torch should keep, where it shares the CPU with the workers.

    It has one for each core, and all spin while one of them waits for its core.
    """
    on_torch = stats.report.environment.settings.backend == "torch"
    if not on_torch or not is_on_cpu(stats.report) or stats.loader_sleeps or not stats.load:
        return None
    return max(stats.cores - workers, 1)


def _may_spawn(stats: InputStats) -> bool:
    """Whether workers are spawned: on torch beside CUDA or other ranks, and off Linux."""
    settings = stats.report.environment.settings
    beside_cuda = not is_on_cpu(stats.report) or settings.workers > 1
    on_torch = settings.backend == "torch" and stats.loader.kind != "DataLoader"
    return (on_torch and beside_cuda) or not stats.loader.forks
