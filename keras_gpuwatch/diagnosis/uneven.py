"""Batches leave a loader's workers in order, so one slow batch holds up those behind it."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.supply import Supply


class Pool(NamedTuple):
    held_ms: float  # what slow batches would cost each step
    workers: int
    queue: int


def pool_for(supply: Supply, work_ms: float, step_ms: float, workers: int, queue: int = 0) -> Pool:
    """The queue has `queue` batches, as far as memory allows, or two small ones per worker."""
    longest = thresholds.PREFETCH_FACTOR * thresholds.MAX_WORKERS
    if supply.batch_mib:
        longest = min(int(thresholds.QUEUE_MIB / supply.queued_mib), thresholds.LONGEST_QUEUE)
    if workers * supply.queued_mib <= thresholds.SPARE_MIB:
        queue = max(queue, thresholds.PREFETCH_FACTOR * workers)
    queue = max(min(queue, longest), workers, thresholds.QUEUE_BATCHES)
    in_turn = supply.loader.kind == "DataLoader"
    ahead = thresholds.PREFETCH_FACTOR * workers if in_turn else queue + 1
    return Pool(held_ms(supply, work_ms, step_ms, workers, ahead, in_turn), workers, queue)


def with_room(
    supply: Supply, work_ms: float, step_ms: float, pool: Pool, most_workers: int
) -> Pool:
    """Double the queue, the workers or both, for as long as that is worth it."""
    worth_ms = thresholds.MENTION_SHARE * (step_ms + pool.held_ms)
    more, longer = min(2 * pool.workers, most_workers), 2 * pool.queue
    if pool.held_ms >= worth_ms:
        for workers, queue in ((pool.workers, longer), (more, pool.queue), (more, longer)):
            larger = pool_for(supply, work_ms, step_ms, workers, queue)
            if larger.held_ms <= pool.held_ms - worth_ms:
                return with_room(supply, work_ms, step_ms, larger, most_workers)
    return pool


def batches_ms(supply: Supply, work_ms: float) -> list[float]:
    """What the latest batches took: `work_ms` on average, and as uneven as their fetches."""
    fetches = supply.report.time_detail.latest_fetches_ms or (0.0,)
    unseen_ms = work_ms - statistics.fmean(fetches)
    return [max(ms + unseen_ms, 0.0) for ms in fetches]


def held_ms(
    supply: Supply,
    work_ms: float,
    step_ms: float,
    workers: int,
    ahead: int,
    in_turn: bool = False,
    buffered: int = 0,
) -> float:
    """Replay the batches through the workers, epoch by epoch, and then as many equal ones.

    Up to `ahead` are ordered before they leave the workers, for the model or for a prefetch that
    holds `buffered`. Each goes to the first worker that is free, unless dealt out `in_turn`.
    """
    report, batches = supply.report, itertools.cycle(batches_ms(supply, work_ms))
    epochs = max(report.time_detail.epochs, 1)
    length = min(max(report.steps // epochs, 1), thresholds.REPLAYED_STEPS)
    epochs = min(epochs, thresholds.REPLAYED_STEPS // length)

    def epoch_ms(epoch: Sequence[float]) -> float:
        free, left, taken, now = [0.0] * workers, [0.0] * ahead, [0.0] * buffered, 0.0
        for number, ms in enumerate(epoch):
            worker = number % workers if in_turn else free.index(min(free))
            free[worker] = max(free[worker], left[-ahead]) + ms
            taken.append(max(now, free[worker]))
            left.append(max(left[-1], free[worker], taken[number]))
            now = taken[-1] + step_ms
        return now

    replays = [list(itertools.islice(batches, length)) for _ in range(epochs)]
    lost_ms = sum(epoch_ms(ms) - epoch_ms([statistics.fmean(ms)] * length) for ms in replays)
    return max(lost_ms / (epochs * length), 0.0)
