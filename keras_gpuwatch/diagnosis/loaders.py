"""Findings about input in general, and about loaders written in Python."""

import math
from dataclasses import replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import costed
from keras_gpuwatch.diagnosis.slowdown import slowdown
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.report import Finding, Report

_FIRST_AID = {
    "tf.data": "Speed up the pipeline's slowest stage, or `cache()` its output.",
    "arrays": "Use a larger `batch_size`, and arrays that are in memory and already float32.",
    "grain": "Raise `worker_count`, or use `mp_prefetch` or more `ReadOptions.num_threads`.",
}
_RECEIVE_FASTER = (
    "The workers keep up, but receiving their batches is slow. Put fewer or smaller tensors in a "
    "batch, or on a GPU pass `pin_memory=True`, which receives them in the background."
)
_FEWER_BYTES = "return fewer bytes, such as uint8 images that a `Rescaling` layer converts"


def input_bound(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.share < thresholds.INPUT_WARNING:
        return None
    crowds = " The loader also takes cores from compute." * supply.is_worth(supply.crowding_s)
    fix = _FIRST_AID.get(
        supply.loader.kind, "Make batches faster, or prepare the data once beforehand."
    )
    if supply.workers_keep_up:
        fix = _pass_faster(supply) if supply.loader.kind == "PyDataset" else _RECEIVE_FASTER
    finding = costed(
        report,
        "input_bound",
        lost_s=supply.ceiling_s,
        summary=(
            f"The model waits for input {supply.share:.0%} of each step "
            f"({supply.wait_ms:.3g} of {supply.step_ms:.3g} ms).{crowds}"
        ),
        fix=fix,
        input_wait_share=supply.share,
        input_wait_ms=supply.wait_ms,
    )
    if supply.waits_only_at_first:
        summary = "Only the first epoch waits for input, as it does while a cache fills."
        return replace(finding, severity="info", summary=summary, fix="None needed.", speedup=None)
    critical = supply.share >= thresholds.INPUT_CRITICAL
    return replace(finding, severity="critical" if critical else "warning")


def _pass_faster(supply: Supply) -> str:
    mib = supply.report.inputs.batch_mib or 0.0
    cause = "The workers keep up, but passing their batches to TensorFlow is slow"
    if mib >= thresholds.LARGE_BATCH_MIB:
        return f"{cause} at {mib:.3g} MiB each, so {_FEWER_BYTES}."
    fix = f"{cause}. Use a larger batch size, or fewer arrays in a batch."
    if not supply.loader.processes:
        fix += " If `__getitem__` loops in pure Python, try `use_multiprocessing=True`."
    return fix


def cpu_saturated(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_saturated:
        return None
    if supply.loader.kind == "arrays":  # there is no loader to blame
        return None
    subject, lost_s = "Input is slow and", supply.ceiling_s
    if not supply.is_starved:
        if not supply.loader_crowds_model:
            return None
        wanted = supply.load.loader_cores or 0.0
        subject = "The loader takes cores from the model, and"
        lost_s = (report.time_s.compute or 0.0) * wanted / (wanted + supply.load.cores)
    finding = costed(
        report,
        "cpu_saturated",
        lost_s=lost_s,
        predicts=False,
        summary=(
            f"{subject} the CPU is already full ({supply.busy_cores:.1f} of "
            f"{supply.load.cores:g} cores busy), so more workers would not help."
        ),
        fix=(
            "Do less work per batch: cache the prepared data, or decode and resize it once "
            "beforehand. Otherwise get more cores, or stop what else is using them."
        ),
        busy_cores=supply.busy_cores,
        process_cores=supply.load.process_cores,
        cores=supply.load.cores,
    )
    # Where a stage that the user never made parallel fills the cores, that stage is the news.
    slow, ours = report.inputs.slow_stage, supply.load.process_cores / (supply.busy_cores or 1.0)
    if slow and slow.stage.parallel_calls is None and ours >= thresholds.CPU_SATURATED:
        return replace(finding, severity="info", time_lost_s=None)
    return finding


def python_loader(report: Report) -> Finding | None:
    """`serial_loader` where threads would help, `gil_bound_loader` where only processes would."""
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_starved or supply.is_saturated:
        return None
    loader = supply.loader
    if loader.workers is None or loader.kind not in ("PyDataset", "generator", "DataLoader"):
        return None
    gil_bound = supply.is_gil_bound
    if (supply.workers_keep_up and not gil_bound) or _wait_mostly_grew(supply):
        return None
    work_ms, gil_share = _work_ms(supply), supply.load.loader_gil_share
    # Worker threads that hold the GIL lengthen the handover, and processes would not.
    passing_ms = 0.0 if gil_bound and loader.workers else supply.passing_ms
    pickling_ms = thresholds.PICKLING_MS_PER_MIB * (report.inputs.batch_mib or 0.0) * gil_bound
    supply = supply.with_costs(passing_ms, 2 * pickling_ms)
    workers = supply.workers_for(work_ms + pickling_ms)
    threads = None
    if gil_bound or not supply.is_idle:
        workers = min(workers, max(supply.cores, 2))  # the work needs a core each
        threads = _torch_threads(supply, workers, work_ms)
    if workers <= loader.workers and not gil_bound:
        return None
    # Batches leave the queue in order, so it needs room for the workers to pass a slow one.
    queue = max(thresholds.QUEUE_BATCHES, thresholds.PREFETCH_FACTOR * workers)
    batch_ms = max((work_ms + pickling_ms) / workers, pickling_ms)  # one thread unpickles them all
    saved_s = supply.saved_s(
        batch_ms,
        first_batch_ms=work_ms * supply.batches_to_restart + 2 * pickling_ms,
        queue=queue,
        cpu_ms=work_ms + threads * supply.busy_ms if threads else math.inf,
    )
    saved_s -= _cost_of_workers_s(supply, batch_ms)
    if not supply.is_worth(saved_s):
        return None
    subject = f"The {loader.kind} `{loader.name}` takes {work_ms:.3g} ms per batch"
    if gil_bound:
        summary = f"{subject}, in Python code that holds the GIL, so threads cannot share the work."
    elif loader.workers > 1:
        summary = f"{subject}, and its {loader.workers} workers cannot keep up."
    else:
        summary = f"{subject} and makes them one at a time."
    fix = _more_workers(supply, workers, queue, gil_bound or loader.processes)
    if threads:
        fix += f" Call `torch.set_num_threads({threads})` too, to leave the workers their cores."
    mib = report.inputs.batch_mib or 0.0
    if (
        mib >= thresholds.LARGE_BATCH_MIB
        and passing_ms + pickling_ms >= thresholds.MOVING_LIMITS_GAIN * supply.busy_ms
    ):
        fix += f" Moving batches of {mib:.3g} MiB limits the gain, so also {_FEWER_BYTES}."
    return costed(
        report,
        "gil_bound_loader" if gil_bound else "serial_loader",
        lost_s=saved_s,
        summary=summary,
        fix=fix,
        workers=workers,
        max_queue_size=queue,
        torch_threads=threads,
        use_multiprocessing=gil_bound or loader.processes,
        batch_ms=work_ms,
        gil_share=gil_share,
    )


def _work_ms(supply: Supply) -> float:
    """What making one batch takes."""
    report, workers = supply.report, supply.loader.workers
    if not workers:
        return supply.batch_ms - supply.passing_ms
    if supply.workers_keep_up and supply.load:  # they rest, yet stall the fit on the GIL
        return supply.batch_ms * (supply.load.loader_gil_share or 1.0)
    # Keras's pool makes some of an epoch's batches while the last one stops.
    between_ms = supply.batch_ms + 1000 * supply.drain_s / report.steps
    return between_ms * (1 if supply.is_gil_bound else workers)


def _torch_threads(supply: Supply, workers: int, work_ms: float) -> int | None:
    """On a CPU torch has a thread per core, and all spin while one of them waits for its core."""
    if supply.report.environment.settings.backend != "torch" or not supply.model_is_on_cpu:
        return None
    to_keep_up = math.ceil(supply.cores * supply.busy_ms / (work_ms / workers))
    threads = max(supply.cores - workers, to_keep_up)
    return threads if threads < supply.cores else None


def _cost_of_workers_s(supply: Supply, batch_ms: float) -> float:
    """What a loader that has no workers yet pays for having any."""
    report = supply.report
    if supply.loader.workers:
        return 0.0
    if supply.loader.kind == "DataLoader":
        on_training_thread = report.environment.settings.backend == "torch"
        return on_training_thread * thresholds.HANDOVER_MS * report.steps / 1000
    # While the pool stops, a device that runs behind works off the lead that the input has built.
    lead_s = supply.device_runs_behind * max(supply.busy_ms - batch_ms, 0.0) * report.steps / 1000
    return max(report.time_detail.epochs * thresholds.STOP_POOL_S - lead_s, 0.0)


def _wait_mostly_grew(supply: Supply) -> bool:
    decay = slowdown(supply.report)
    if decay is None or decay.evidence["part"] != "input_wait":
        return False
    return (decay.time_lost_s or 0.0) >= thresholds.GROWTH_OF_WAIT * supply.wait_s


def _more_workers(supply: Supply, workers: int, queue: int, processes: bool) -> str:
    environment = supply.report.environment
    if supply.loader.kind == "DataLoader":
        return f"Create it with `num_workers={workers}, persistent_workers=True`."
    if environment.settings.loop == "custom":
        pool = "processes" if processes else "threads"
        return f"Make batches ahead of the loop in {workers} {pool}, as tf.data or a DataLoader do."
    arguments = f"workers={workers}" + (", use_multiprocessing=True" if processes else "")
    if queue > thresholds.QUEUE_BATCHES:
        arguments += f", max_queue_size={queue}"
    keras2 = environment.settings.keras2
    where = f"pass `{arguments}` to `fit`" if keras2 else f"call `super().__init__({arguments})`"
    if supply.loader.kind == "generator":
        base = "Sequence" if keras2 else "PyDataset"
        return f"A generator cannot run in parallel: make it a `keras.utils.{base}` and {where}."
    return f"Load in parallel: {where}{'' if keras2 else ' in its constructor'}."


def slow_storage(report: Report) -> Finding | None:
    supply = supply_of(report)
    if supply is None or supply.load is None or not supply.is_starved:
        return None
    load = supply.load
    # Results from loader processes arrive through pipes, which count as file reads too.
    from_files = 0.0 if supply.loader.processes else load.file_read_mib_per_s or 0.0
    rate = max(load.disk_read_mib_per_s or 0.0, from_files)
    if rate < thresholds.HEAVY_READ_MIB_PER_S or not supply.is_idle or supply.workers_keep_up:
        return None
    return costed(
        report,
        "slow_storage",
        lost_s=supply.wait_s + supply.drain_s,
        predicts=False,
        summary=(
            f"The fit waits for input while the CPU is mostly idle and files are read at "
            f"{rate:.3g} MiB/s, which points to slow storage."
        ),
        fix=(
            "Copy the data to a local SSD, pack small files into a few large ones, or cache it "
            "in memory after the first epoch."
        ),
        read_mib_per_s=rate,
        disk_read_mib_per_s=load.disk_read_mib_per_s,
        busy_cores=supply.busy_cores,
    )
