"""How many workers a loader written in Python needs, and what they would save."""

import math
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.common import epoch_steps, model_is_on_cpu
from keras_gpuwatch.diagnosis.crowding import crowding_ms, torch_threads
from keras_gpuwatch.diagnosis.supply import Supply
from keras_gpuwatch.diagnosis.uneven import batches_ms, pool_for, with_room


class WorkerPlan(NamedTuple):
    workers: int
    queue: int
    torch_threads: int | None
    work_ms: float  # making one batch
    moving_ms: float  # getting it from a worker to the model
    gil_limits: bool  # whether worker threads would mostly queue for the GIL
    saved_s: float
    slowest_ms: float | None  # of the batches, where slow ones decide the workers or the queue


def plan_workers(supply: Supply) -> WorkerPlan:
    """The workers are processes if the loader holds the GIL."""
    supply = supply.without_slow_starts(supply.loader.workers or 1)
    gil_bound = supply.is_gil_bound
    work_ms, cpu_ms = _work_and_cpu_ms(supply)
    # Worker threads that hold the GIL lengthen the handover, and processes would not.
    passing_ms = 0.0 if gil_bound and supply.loader.workers else supply.passing_ms
    pickling_ms = thresholds.PICKLING_MS_PER_MIB * supply.batch_mib * gil_bound
    supply = supply.with_costs(passing_ms, 2 * pickling_ms)
    workers, threads = supply.workers_for(work_ms + pickling_ms), None
    most = thresholds.MAX_WORKERS
    if gil_bound or not supply.is_idle:
        most = min(most, max(round(supply.cores * work_ms / cpu_ms), 2))  # to fill the cores
        workers = min(workers, most)
        threads = torch_threads(supply, max(round(workers * cpu_ms / work_ms), 1), cpu_ms)
    if gil_bound:
        workers = max(workers, processes_for_threads(supply))
    supply = supply.with_costs(crowding_ms(supply, threads))
    gil_floor_ms = _gil_floor_ms(supply)
    step_ms = max(supply.busy_ms, gil_floor_ms)
    usual = pool_for(supply, work_ms, step_ms, workers)
    pool = with_room(supply, work_ms, step_ms, usual, max(most, workers))
    held_ms, workers, queue = pool
    batch_ms = max((work_ms + pickling_ms) / workers, pickling_ms)  # one thread unpickles them all
    gil_limits = gil_floor_ms > thresholds.GIL_LIMITS_GAIN * max(batch_ms, supply.busy_ms)
    batch_ms = max(batch_ms, gil_floor_ms)
    first_batch_ms, last_batch_ms = _epoch_waits_ms(supply, work_ms, pickling_ms, queue)
    saved_s = supply.saved_s(
        batch_ms,
        first_batch_ms=first_batch_ms,
        queue=queue,
        cpu_ms=cpu_ms + threads * supply.busy_ms if threads else math.inf,
    )
    saved_s -= _cost_of_workers_s(supply, workers, batch_ms, last_batch_ms)
    saved_s -= _first_filling_s(supply, workers, queue, batch_ms)
    saved_s -= held_ms * supply.report.steps / 1000
    moving_ms = passing_ms + pickling_ms
    slowest_ms = None if pool == usual else max(batches_ms(supply, work_ms))
    return WorkerPlan(workers, queue, threads, work_ms, moving_ms, gil_limits, saved_s, slowest_ms)


def processes_for_threads(supply: Supply) -> int:
    """No fewer than the threads, which may be hiding waits that cannot be told from the GIL's."""
    return min(max(supply.loader.workers or 0, 2), thresholds.MAX_WORKERS)


def _work_and_cpu_ms(supply: Supply) -> tuple[float, float]:
    """What one worker needs for a batch, and at most how much of that on a core."""
    workers, load = supply.loader.workers, supply.load
    blocked = (load.loader_blocked or 0.0) if load and supply.is_gil_bound else 0.0
    if not workers:
        work_ms = max(supply.batch_ms - supply.passing_ms, 0.01)
        return work_ms, max(work_ms - blocked * supply.step_ms, supply.gil_share * work_ms)
    # Workers make some batches before the first step ends, and some while the pool stops.
    between_ms = supply.batch_ms + 1000 * (_lead_s(supply) + supply.drain_s) / supply.report.steps
    if not supply.is_gil_bound:
        return between_ms * workers, between_ms * workers
    # The other threads are queuing for the GIL, which is no work.
    running = _running_threads(supply)
    return between_ms * min(running + blocked, workers), between_ms * min(running, workers)


def _running_threads(supply: Supply) -> float:
    """Probes count a loader that holds the GIL as one thread, whatever native code runs beside."""
    load = supply.load
    if load is None:
        return supply.gil_share
    on_cpu = model_is_on_cpu(supply.report)
    beyond_model = 0.0 if on_cpu else load.process_cores - (1 - supply.share)
    # A thread also holds the GIL while it waits for a core, which only its clock leaves out.
    own = load.worker_cores or max(supply.gil_share, load.loader_cores or 0.0)
    return max(own, beyond_model)


def _gil_floor_ms(supply: Supply) -> float:
    """Worker threads take turns at the GIL, with each other and with the training thread."""
    if supply.is_gil_bound or supply.loader.processes or supply.loader.kind == "DataLoader":
        return 0.0
    return supply.gil_ms + min(supply.busy_ms, thresholds.GIL_TURN_MS)


def _lead_s(supply: Supply) -> float:
    """How long the workers were busy while the first step compiled or stalled."""
    queued = thresholds.QUEUE_BATCHES
    if supply.loader.kind == "DataLoader":
        queued = thresholds.PREFETCH_FACTOR * (supply.loader.workers or 0)
    report = supply.report
    first_s = (report.time_s.compile or 0.0) + (report.time_detail.first_step_stall_s or 0.0)
    return min(first_s, queued * supply.batch_ms / 1000)


def _epoch_waits_ms(
    supply: Supply, work_ms: float, pickling_ms: float, queue: int
) -> tuple[float, float]:
    """What each epoch would wait for the workers' first batch, and for their last."""
    report = supply.report
    one_ms = work_ms * supply.batches_to_restart + 2 * pickling_ms
    if not supply.keeps_surplus:
        return one_ms, 0.0
    # Each epoch starts on that surplus, and its last step orders the last of the next.
    all_ordered_at_once = report.steps <= queue * report.time_detail.epochs
    return 0.0, 0.0 if all_ordered_at_once else max(one_ms - supply.busy_ms, 0.0)


def _first_filling_s(supply: Supply, workers: int, queue: int, batch_ms: float) -> float:
    """What the queue's memory costs once. A GPU waits at most for each worker's first batch."""
    report = supply.report
    if model_is_on_cpu(report):
        # Later batches fill it as far as they outrun the model. Beside the compiler, that is free.
        steps = epoch_steps(report)
        gained = steps * max(1 - batch_ms / supply.busy_ms, 0.0)
        beside_compiler = 1000 * (report.time_s.compile or 0.0) / batch_ms
        room = max(min(queue, steps) - workers - beside_compiler, 0.0)
        batches = min(workers, steps) + min(gained, room)
    else:
        batches = min(workers * (not supply.keeps_surplus), report.steps)
    batches -= supply.loader.workers or 1
    fresh_mib = max(batches, 0) * supply.batch_mib
    return thresholds.FRESH_MS_PER_MIB * fresh_mib / min(workers, supply.cores) / 1000


def _cost_of_workers_s(
    supply: Supply, workers: int, batch_ms: float, last_batch_ms: float
) -> float:
    """What starting and stopping the workers, or receiving from them, would add to the fit."""
    report, are_new = supply.report, not supply.loader.workers
    if supply.loader.kind == "DataLoader":
        on_training_thread = report.environment.settings.backend == "torch"
        return are_new * on_training_thread * thresholds.HANDOVER_MS * report.steps / 1000
    stop_s = are_new * thresholds.STOP_POOL_S + last_batch_ms / 1000
    if supply.loader.processes:
        stop_s += thresholds.PROCESS_S * (workers - (supply.loader.workers or 0))
    elif supply.is_gil_bound:
        stop_s += thresholds.PROCESS_S * workers
    # While the pool stops, a device that runs behind works off the lead that the input has built.
    lead_s = supply.device_runs_behind * max(supply.busy_ms - batch_ms, 0.0) * report.steps / 1000
    return max(report.time_detail.epochs * stop_s - lead_s, 0.0)
