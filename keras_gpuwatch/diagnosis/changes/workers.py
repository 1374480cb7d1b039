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
    """For a finding. None where the loader has as many as are likely to help.

    Where the time goes to a line that needs rewriting, that is the advice in their place.
    """
    if rewrite := slow_indexing(stats):
        return rewrite
    needs_processes = stats.is_gil_bound and not stats.loader.processes
    helps = stats.cores > 1 if needs_processes else _needed(stats) > (stats.loader.workers or 0)
    return unless_refused(loader_workers, stats) if helps else None


def loader_workers(stats: InputStats) -> list[Advice]:
    """The likeliest count first. They are processes if the loader holds the GIL."""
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
    has = stats.loader.workers or 0
    if stats.is_gil_bound and not stats.loader.processes:  # threads may be hiding waits for files
        return min(max(stats.workers_for(stats.batch_ms), has), thresholds.MAX_WORKERS)
    return stats.workers_for(stats.batch_ms * max(has, 1))


def _ways(stats: InputStats) -> list[tuple[int, bool]]:
    loader, count = stats.loader, _needed(stats)
    processes = stats.is_gil_bound or loader.processes or loader.kind == "DataLoader"
    is_unknown = stats.load is None or stats.load.loader_cores is None  # as it is off Linux
    most = thresholds.MAX_WORKERS if stats.loader_sleeps or is_unknown else stats.cores
    ways = [(count, processes), (max(min(2 * count, most), count), processes)]
    if not stats.loader_sleeps:
        ways.append((min(count, max(stats.cores, 2)), loader.kind == "DataLoader" or not processes))
    return list(dict.fromkeys(ways))


def _advice(stats: InputStats, count: int, processes: bool) -> Advice:
    loader, report = stats.loader, stats.report
    settings, queue = report.environment.settings, _queue_for(stats, count)
    steps, is_training = settings.steps_per_epoch, stats.data == "training"
    in_keras3 = loader.kind != "DataLoader" and not settings.keras2 and settings.loop == "fit"
    reads_ahead = settings.backend != "tensorflow" and report.kind != "predict"
    change = Workers(
        stats.data,
        count,
        processes,
        queue if queue > thresholds.QUEUE_BATCHES and loader.kind != "DataLoader" else None,
        _torch_threads(stats, count),
        builds_first=in_keras3 and is_training and reads_ahead and not loader.workers,
        of_fit=settings.keras2 and loader.kind != "DataLoader",
    )
    parts, can_be_tried = [], loader.kind != "generator"
    if loader.kind == "DataLoader":
        parts.append(f"Create the `DataLoader` for {stats.data} with `num_workers={count}`.")
        parts += [_SPLIT_STREAM] if loader.is_stream and not loader.workers else []
        can_be_tried = not loader.is_stream
    elif settings.loop == "custom":
        parts, can_be_tried = [_for_own_loop(stats, count, processes)], False
    else:
        parts = _for_keras(stats, change)
        if in_keras3 and is_training and steps and steps < (loader.batches or 0):
            parts, can_be_tried = [*parts, _CUT_EPOCHS], False
    if processes and not loader.processes and _may_spawn(stats):
        parts.append(_GUARD)
    if threads := change.torch_threads:
        parts.append(f"Call `torch.set_num_threads({threads})` too, to leave the workers cores.")
    held_mib = queue * (report.inputs.batch_mib or 0.0)
    if held_mib > thresholds.QUEUE_MIB:
        parts.append(f"The queued batches take {held_mib / 1024:.1f} GiB of RAM.")
    chosen = {"workers": count, "max_queue_size": queue, "use_multiprocessing": processes}
    values = {**chosen, "torch_threads": threads}
    if not can_be_tried:
        return Advice(" ".join(parts), None, values)
    return Advice(" ".join(parts), "loader_workers", values, (change,))


def keras_arguments(change: Workers) -> dict[str, int | bool]:
    """Those of a `PyDataset`, or in Keras 2 those of `fit`, that differ from the defaults."""
    given = {"use_multiprocessing": change.processes, "max_queue_size": change.queue}
    return {"workers": change.count, **{name: value for name, value in given.items() if value}}


def _for_keras(stats: InputStats, change: Workers) -> list[str]:
    loader, report, name = stats.loader, stats.report, variable_of(stats)
    values, keras2 = keras_arguments(change), report.environment.settings.keras2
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
        first = f"`{name}[0]`" if name else "its first batch"
        call = f"{report.source.model or 'model'}.test_on_batch(*{name}[0])" if name else None
        parts.append(
            f"Call {f'`{call}`' if call else f'`test_on_batch` on {first}'} before `{report.kind}` "
            "too, or Keras reads ahead to build the model, and epochs then skip batches."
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
    """Two batches per worker, as far as memory allows."""
    batch_mib = stats.report.inputs.batch_mib
    fits = int(thresholds.QUEUE_MIB / batch_mib) if batch_mib else 2 * workers
    return max(min(2 * workers, fits), workers, thresholds.QUEUE_BATCHES)


def _torch_threads(stats: InputStats, workers: int) -> int | None:
    """On a CPU torch has a thread per core, and all spin while one of them waits for its core."""
    on_torch = stats.report.environment.settings.backend == "torch"
    if not on_torch or not is_on_cpu(stats.report) or stats.loader_sleeps or not stats.load:
        return None
    return max(stats.cores - workers, 1)


def _may_spawn(stats: InputStats) -> bool:
    """Keras spawns on torch beside CUDA or `torch.distributed`, and Python does off Linux."""
    settings = stats.report.environment.settings
    beside_cuda = not is_on_cpu(stats.report) or settings.workers > 1
    on_torch = settings.backend == "torch" and stats.loader.kind != "DataLoader"
    return (on_torch and beside_cuda) or not stats.loader.forks
