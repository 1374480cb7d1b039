"""What was seen of a fit's input: how long the model waited, and what the loader was doing."""

import math
from dataclasses import dataclass
from typing import Literal

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.facts import (
    epoch_steps,
    gpu_busy_pct,
    is_on_cpu,
    is_on_gpu,
    is_worth,
    working_s,
)
from keras_gpuwatch.record.changes import Data
from keras_gpuwatch.record.inputs import ENDLESS, Load, Loader, Stage
from keras_gpuwatch.record.report import Report

Competition = Literal["cores", "gil"]

_HOST_CORES = 2  # about the most that a model on a GPU keeps busy


def competition(loader: Loader, load: Load | None, on_gpu: bool) -> Competition | None:
    """Return what a loader that works beside the step visibly takes from it.

    That slows compute, and no fetch waits for it, so the measured wait is then a lower bound.
    """
    if load is None or loader.in_memory or not loader.overlapped:
        return None
    if not loader.processes and (load.loader_gil_share or 0.0) >= thresholds.GIL_COMPETES:
        return "gil"
    busy = max(load.process_cores, load.busy_cores or 0.0)
    loading = _loader_cores(load, on_gpu)
    in_use = thresholds.CPU_SATURATED if on_gpu else thresholds.CORES_IN_USE
    shares = loading >= thresholds.SHARES_CORES * busy and busy >= in_use * load.cores
    return "cores" if shares else None


def _loader_cores(load: Load, on_gpu: bool) -> float:
    """Return the cores that the loader keeps busy: beside a GPU, all that the model does not."""
    left_over = load.process_cores - _HOST_CORES if on_gpu else 0.0
    return max(load.loader_cores or 0.0, left_over)


@dataclass(frozen=True)
class InputStats:
    """A loader's figures, and what follows from them.

    Milliseconds are per batch, and seconds are for the whole fit.
    """

    report: Report
    loader: Loader
    load: Load | None
    step_ms: float
    wait_ms: float
    fetch_ms: float
    wait_s: float  # with restarting the loader between epochs
    batches: float  # in an epoch
    data: Data = "training"

    @property
    def share(self) -> float:
        return self.wait_ms / self.step_ms

    @property
    def busy_ms(self) -> float:
        """The step if its batch were ready."""
        return max(self.step_ms - self.wait_ms, 0.01)

    @property
    def batch_ms(self) -> float:
        """The time between batches. A loader in the background of a starved fit never rests."""
        if self.loader.overlapped:
            return self.step_ms
        return max(self.fetch_ms, 0.01)

    @property
    def cores(self) -> int:
        return max(int(self.load.cores), 1) if self.load else 1

    @property
    def busy_cores(self) -> float:
        if not self.load:
            return 0.0
        return max(self.load.process_cores, self.load.busy_cores or 0.0)

    @property
    def loader_cores(self) -> float | None:
        load = self.load
        if load is None:
            return None
        if load.loader_cores is None or self.report.environment.settings.backend == "tensorflow":
            # An old TensorFlow loads on the model's own threads, so go by what that leaves over.
            most = _HOST_CORES if is_on_gpu(self.report) else load.cores
            return max(load.loader_cores or 0.0, load.process_cores - (1 - self.share) * most)
        return load.loader_cores

    @property
    def loader_sleeps(self) -> bool:
        """Whether it waits, as for files or a network, far more than it computes."""
        if self.load is None or self.load.loader_cores is None:  # only Linux tells
            return False
        at_work = self.loader.workers or self.batch_ms / self.step_ms
        cores = self.loader_cores
        sleeps = cores is not None and cores < thresholds.LOADER_SLEEPS * at_work
        return sleeps and not self.is_gil_bound

    @property
    def is_gil_bound(self) -> bool:
        if self.load is None:
            return False
        share = self.load.loader_gil_share or 0.0
        at_work = 1.0 if self.loader.overlapped else self.batch_ms / self.step_ms
        return share >= max(thresholds.GIL_BOUND * at_work, thresholds.STARVED)

    @property
    def is_saturated(self) -> bool:
        """Whether the cores are full, and the loader needs them."""
        if self.load is None or self.loader_sleeps:
            return False
        return self.busy_cores >= thresholds.CPU_SATURATED * self.load.cores

    @property
    def competition(self) -> Competition | None:
        if (gpu_busy_pct(self.report) or 0.0) >= thresholds.BUSY_PCT:
            return None  # whatever the loader takes, the GPU has enough to do
        return competition(self.loader, self.load, is_on_gpu(self.report))

    @property
    def takes(self) -> Competition | None:
        """What the loader takes from the steps.

        A starved model on a CPU rests so much that the mean has cores to spare, and yet they may
        be full whenever it works.
        """
        load, loader = self.load, self.loader
        if self.competition or load is None or loader.in_memory or not loader.overlapped:
            return self.competition
        starting_ms = thresholds.DISPATCH_MS.get(self.report.environment.settings.backend or "")
        if not is_on_cpu(self.report) or starting_ms is None or self.share < thresholds.STARVED:
            return None
        loading = load.loader_cores or 0.0
        in_steps = loading + (self.busy_cores - loading) * self.step_ms / self.busy_ms
        is_full = in_steps >= thresholds.CPU_SATURATED * load.cores
        is_parallel = self.busy_ms >= thresholds.DISPATCH_EXPLAINS * starting_ms[0]
        shares = loading >= thresholds.SHARES_CORES * load.cores
        return "cores" if is_full and is_parallel and shares else None

    @property
    def lost_s(self) -> float:
        """The wait. Where that is a lower bound, a rough share of compute is added, for ranking."""
        share = 0.0
        if self.load and self.competition == "gil":
            share = self.load.loader_gil_share or 0.0
        elif self.load and self.competition:
            share = _loader_cores(self.load, is_on_gpu(self.report)) / self.busy_cores
        return self.wait_s + min(share, 0.9) * (self.report.time_s.compute or 0.0)

    @property
    def is_starved(self) -> bool:
        """Whether the input is too slow throughout, and not only as an epoch starts."""
        # A refill that is too short for a finding of its own explains nothing.
        refills = self.refill_s >= self.wait_s / 2 > 0 and is_worth(self.report, self.refill_s)
        passes = refills or self.waits_only_at_first or self.is_part_of_short_epochs
        return (self.share >= thresholds.STARVED or self.competition is not None) and not passes

    @property
    def is_part_of_short_epochs(self) -> bool:
        """Whether the wait is no more than what any iterator needs for its first batch."""
        detail = self.report.time_detail
        are_short = (
            detail.epochs >= thresholds.MANY_EPOCHS and self.batches < thresholds.LEAST_STEPS
        )
        if self.stage_that_fills and not self.loader.only_passes_on:
            return False  # a whole buffer's worth of work comes before that batch
        return are_short and self.wait_s <= (detail.between_epochs_s or 0.0)

    @property
    def waits_only_at_first(self) -> bool:
        """Whether the wait ends with the first epoch, as it does while a cache fills."""
        detail = self.report.time_detail
        slow = self.report.inputs.slow_stage
        if detail.epochs < 2:
            later = self.loader.stages
            if slow:
                later = (slow.stage, *self.stages_after(slow.stage))
            return not self.report.complete and any(stage.kind == "Cache" for stage in later)
        first_s = detail.first_epoch_wait_s or 0.0
        # The last epoch may have only just begun.
        later_epochs = self.report.steps / (detail.first_epoch_steps or self.batches) - 1
        later_s = self.wait_s - (detail.input_restart_s or 0.0) - first_s
        later_s /= max(later_epochs, 1 / self.batches)
        if any(stage.kind == "Cache" for stage in self.loader.stages):
            return later_s < thresholds.LATER_EPOCHS_WAIT * first_s
        return later_s < thresholds.LATER_EPOCHS_WAIT * first_s and self.share >= thresholds.STARVED

    @property
    def workers_keep_up(self) -> bool:
        """Whether the wait is for receiving batches from workers, not for making them."""
        receiving_ms = self.report.time_detail.handover_ms
        return receiving_ms is not None and self.fetch_ms - receiving_ms < self.wait_ms / 2

    @property
    def start_s(self) -> float:
        """What an epoch waits for its first batch."""
        detail = self.report.time_detail
        if detail.epochs > 1:
            return (detail.epoch_start_wait_s or 0.0) / (detail.epochs - 1)
        if self.loader.stages and not self.starts_once:
            return detail.first_step_wait_s or 0.0
        return 0.0

    @property
    def starts_once(self) -> bool:
        """Whether one iterator serves all epochs, so that a buffer fills only at the very start."""
        last = self.loader.stages[-1:]
        return self.loader.continues and any(stage.count == ENDLESS for stage in last)

    @property
    def refill_s(self) -> float:
        """The wait that each epoch's first step has beyond the other steps', over all epochs."""
        report = self.report
        epochs = self.report.time_detail.epochs
        batches = report.environment.settings.steps_per_execution
        in_steps_s = self.wait_s - (report.time_detail.input_restart_s or 0.0)
        later_steps = max(report.steps - epochs * batches, 1)
        usual_s = batches * max(in_steps_s - self.start_s * epochs, 0.0) / later_steps
        usual_step_s = usual_s + batches * self.busy_ms / 1000
        if self.start_s < thresholds.REFILL_STEPS * usual_step_s:
            return 0.0
        if report.inputs.slow_stage and not self.stage_that_fills:
            return 0.0  # a slow pipeline is slow to start too, and its stage is the cause
        return min((self.start_s - usual_s) * epochs, self.wait_s)

    @property
    def stage_that_fills(self) -> Stage | None:
        """The last `shuffle` or `skip` that needs several batches' worth before it gives any."""
        per_batch = 1
        for stage in reversed(self.loader.stages):
            if stage.kind in ("Batch", "PaddedBatch"):
                per_batch *= stage.size or 1
            elif stage.kind in ("Shuffle", "Skip") and not 0 <= (stage.size or 0) < 2 * per_batch:
                return stage
        return None

    def stages_after(self, stage: Stage) -> tuple[Stage, ...]:
        """Return those that its output passes through, and none of a branch beside it."""
        stages = self.loader.stages
        position = self.position(stage)
        later: list[Stage] = []
        while position + 1 < len(stages):
            position = max(stages[position].feeds or 0, position + 1)
            later += stages[position : position + 1]
        return tuple(later)

    def stages_up_to(self, stage: Stage) -> tuple[Stage, ...]:
        return self.loader.stages[: self.position(stage) + 1]

    def comes_out(self, stage: Stage) -> Literal["same", "fresh"] | None:
        """Whether a stage was seen to make the same samples in every epoch, or new ones.

        Fingerprints show the pipeline's end. Without them, a graph shows all that it draws, and
        Python shows nothing.
        """
        samples = self.report.inputs.samples if self.data == "training" else None
        at_the_end = samples.each_epoch if samples else None
        before, later = self.stages_up_to(stage), self.stages_after(stage)
        if at_the_end == "same":
            return "same"
        if any(other.is_random for other in before):
            return "fresh"
        if not any(other.calls_python for other in before):
            return "same"
        may_be_later = any(other.is_random or other.calls_python for other in later)
        return None if may_be_later else at_the_end

    def position(self, stage: Stage) -> int:
        stages = self.loader.stages
        return stages.index(stage) if stage in stages else len(stages) - 1

    def workers_for(self, work_ms: float) -> int:
        """Return how many workers keep up with the model, if one needs `work_ms` for a batch.

        Those that compute are held to the cores.
        """
        needed = math.ceil(thresholds.WORKER_HEADROOM * work_ms / self.busy_ms)
        at_work = self.loader.workers or self.batch_ms / self.step_ms
        on_core = 1.0  # the share of its working time in which a worker computes
        if not self.is_gil_bound:
            on_core = min((self.loader_cores or 0.0) / at_work, 1.0)
        fill_the_cores = round(self.cores / on_core) if on_core else needed
        return max(min(needed, fill_the_cores, thresholds.MAX_WORKERS), 2)


def input_stats(report: Report) -> InputStats | None:
    """Return the figures of the training input, or None where its wait was not measured."""
    step = report.step_ms
    detail = report.time_detail
    inputs = report.inputs
    if not step.total or step.input_wait is None:
        return None
    if detail.steady_steps < thresholds.LEAST_STEADY_STEPS:
        return None
    return InputStats(
        report,
        inputs.loader,
        inputs.load,
        step_ms=step.total,
        wait_ms=step.input_wait,
        fetch_ms=detail.fetch_ms or step.input_wait,
        wait_s=report.time_s.input_wait or 0.0,
        batches=epoch_steps(report),
    )


def validating_s(report: Report) -> float:
    """Return validation's own time, without compiling again and stalls, which less data keeps."""
    validation = report.time_detail.validation
    apart_s = 0.0
    if validation:
        apart_s = (validation.recompile_s or 0.0) + (validation.stalls_s or 0.0)
    return max((report.time_s.validation or 0.0) - apart_s, 0.0)


def validation_stats(report: Report) -> InputStats | None:
    """Return the figures of validation's input. The host's load is not sampled there."""
    validation = report.time_detail.validation
    loader = report.inputs.validation_loader
    spent_s = validating_s(report)
    if not (validation and validation.steps and validation.input_wait_s and loader and spent_s):
        return None
    wait_s = min(validation.input_wait_s, spent_s)
    wait_ms = 1000 * wait_s / validation.steps
    return InputStats(
        report,
        loader,
        load=None,
        step_ms=1000 * spent_s / validation.steps,
        wait_ms=wait_ms,
        fetch_ms=wait_ms,
        wait_s=wait_s,
        batches=validation.steps / validation.runs,
        data="validation",
    )


def input_loss_s(report: Report) -> float:
    """Return what the input costs in the long run."""
    stats = input_stats(report)
    if stats is None:
        return 0.0
    if stats.waits_only_at_first and report.time_detail.epochs > 1:
        return max(stats.wait_s - (report.time_detail.first_epoch_wait_s or 0.0), 0.0)
    if stats.starts_once:
        return max(stats.lost_s - (report.time_detail.first_step_wait_s or 0.0), 0.0)
    return stats.lost_s


def input_comes_first(report: Report) -> bool:
    """Whether a loader in the background sets the pace, so that a faster step would only wait."""
    stats = input_stats(report)
    if stats is None or not stats.loader.overlapped or stats.loader.in_memory:
        return False
    if stats.loader.only_passes_on:
        return False  # that wait is the hand-over of each batch, and a part of starting a step
    matters = stats.wait_s >= thresholds.MENTION_SHARE * working_s(report)
    return stats.is_starved and stats.share >= thresholds.STARVED and matters
