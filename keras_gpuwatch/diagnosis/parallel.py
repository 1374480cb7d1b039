"""Findings that advise workers for a loader written in Python: how many, and of which kind."""

import math

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import costed
from keras_gpuwatch.diagnosis.slowdown import slowdown
from keras_gpuwatch.diagnosis.supply import Supply, supply_of
from keras_gpuwatch.record.report import Finding, Report

FEWER_BYTES = "return fewer bytes, such as uint8 images that a `Rescaling` layer converts"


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
        fix += f" Moving batches of {mib:.3g} MiB limits the gain, so also {FEWER_BYTES}."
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


def stalled_by_threads(report: Report) -> Finding | None:
    """torch takes the GIL back after every op, so its stalls can be too many to size."""
    supply = supply_of(report)
    if supply is None or supply.load is None or supply.is_starved or not supply.is_gil_bound:
        return None
    loader, share = supply.loader, supply.load.loader_gil_share or 0.0
    if report.environment.settings.backend != "torch" or not loader.workers or supply.cores < 2:
        return None
    workers = max(min(loader.workers, supply.cores), 2)
    return costed(
        report,
        "gil_bound_loader",
        lost_s=share * (report.time_s.compute or 0.0),
        predicts=False,
        summary=(
            f"The threads of the {loader.kind} `{loader.name}` hold the GIL {share:.0%} of the "
            "time. That stalls the model's own Python, and the stalls are counted as compute."
        ),
        fix=_more_workers(supply, workers, thresholds.QUEUE_BATCHES, processes=True),
        workers=workers,
        max_queue_size=thresholds.QUEUE_BATCHES,
        use_multiprocessing=True,
        gil_share=share,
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
