"""A small model of a fit's input: what a batch costs, and what a faster supply would save."""

import math
from dataclasses import dataclass, replace

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.cold import cold_ms
from keras_gpuwatch.diagnosis.common import epoch_steps, model_is_on_cpu, working_s
from keras_gpuwatch.record.inputs import Load, Loader, Stage
from keras_gpuwatch.record.report import Report


@dataclass(frozen=True)
class Supply:
    """Milliseconds are per batch, and seconds are for the whole fit."""

    report: Report
    loader: Loader
    load: Load | None
    share: float
    step_ms: float
    wait_ms: float
    wait_s: float  # in steps
    added_cpu_ms: float = 0.0  # by the fix that is being weighed
    starts_ms: float = 0.0  # of `wait_ms`: slow starts, which that fix leaves

    @property
    def busy_ms(self) -> float:
        """The step if its batch were ready."""
        return max(self.step_ms - self.wait_ms - self.cold_ms, 0.01)

    @property
    def cold_ms(self) -> float:
        """What the wait adds to compute."""
        return cold_ms(self.report, self.wait_ms)

    @property
    def wait_cost_s(self) -> float:
        """The wait in steps, and what it adds to compute."""
        return self.wait_s + self.cold_ms * self.report.steps / 1000

    @property
    def batch_ms(self) -> float:
        """The time between batches. A loader in the background of a starved fit never rests."""
        fetch_ms = self.report.time_detail.fetch_ms or self.wait_ms
        steady_ms = self.step_ms if self.loader.overlapped else fetch_ms
        return max(steady_ms + self._captured_ms - self.starts_ms, 0.01)

    @property
    def _captured_ms(self) -> float:
        """What the batches under automatic captures add to the mean. `wait_s` holds them too.

        A requested capture traces more, and can slow the loader itself.
        """
        detail = self.report.time_detail
        requested = any(capture.reason == "requested" for capture in self.report.captures)
        if requested or detail.fetch_with_profiled_ms is None or detail.fetch_ms is None:
            return 0.0
        return detail.fetch_with_profiled_ms - detail.fetch_ms

    @property
    def busy_cores(self) -> float | None:
        if self.load is None:
            return None
        return max(self.load.process_cores, self.load.busy_cores or 0.0)

    @property
    def cores(self) -> int:
        return max(int(self.load.cores), 1) if self.load else 1

    @property
    def is_saturated(self) -> bool:
        busy = self.busy_cores or 0.0
        return self.load is not None and busy >= thresholds.CPU_SATURATED * self.load.cores

    @property
    def is_idle(self) -> bool:
        """Whether the CPU rests while the fit waits, allowing a core for compute."""
        busy = self.busy_cores
        rests = busy is not None and busy - (1 - self.share) < thresholds.CPU_IDLE_CORES
        return rests or self.loader_sleeps

    @property
    def loader_sleeps(self) -> bool:
        """Whether the loader's threads were seen to wait far more than they compute."""
        if self.is_gil_bound:  # what they wait for is each other
            return False
        cores = self.load.loader_cores if self.load else None
        at_work = self.loader.workers or self.share  # a starved fit's workers never rest
        return cores is not None and cores < thresholds.LOADER_SLEEPS * at_work

    @property
    def loader_crowds_model(self) -> bool:
        """Whether a model on the CPU shares the cores with a loader that wants many of them."""
        if self.load is None or not model_is_on_cpu(self.report):
            return False
        return (self.load.loader_cores or 0.0) > thresholds.LOADER_CROWDS * self.load.cores

    @property
    def gil_share(self) -> float:
        return (self.load.loader_gil_share if self.load else None) or 0.0

    @property
    def is_gil_bound(self) -> bool:
        return self.gil_share >= thresholds.GIL_BOUND

    @property
    def gil_ms(self) -> float:
        """The part of a batch that threads cannot share, since it holds the GIL."""
        taken = (self.load.gil_taken_share if self.load else None) or 0.0
        return max(taken, self.gil_share) * self.step_ms

    @property
    def batch_mib(self) -> float:
        return self.report.inputs.batch_mib or 0.0

    @property
    def keeps_surplus(self) -> bool:
        """On JAX and torch, Keras reads a batch to build the model and keeps the workers' queue."""
        settings = self.report.environment.settings
        in_keras_pool = self.loader.kind != "DataLoader" and settings.loop == "fit"
        return in_keras_pool and settings.backend in ("jax", "torch")

    @property
    def queued_mib(self) -> float:
        """The memory for one place in the queue, which fills again beside such a surplus."""
        return self.batch_mib * (1 + self.keeps_surplus)

    @property
    def workers_end_stalls(self) -> bool:
        """Keras 3 turns tf.data's autotuner off for a PyDataset with workers."""
        keras2 = self.report.environment.settings.keras2
        return self.loader.kind in ("PyDataset", "generator") and not keras2

    @property
    def device_runs_behind(self) -> bool:
        """Whether the device has queued steps to work on while the host is busy with input."""
        settings = self.report.environment.settings
        return settings.backend == "jax" and not settings.sync_forced_by

    @property
    def workers_keep_up(self) -> bool:
        """Whether the wait is for receiving batches from workers, not for making them."""
        detail = self.report.time_detail
        if detail.handover_ms is None or detail.fetch_ms is None:
            return False
        return detail.fetch_ms - detail.handover_ms < self.wait_ms / 2

    @property
    def passing_ms(self) -> float:
        """What receiving a batch would add to `busy_ms` with any number of workers."""
        detail = self.report.time_detail
        if detail.handover_ms is None or detail.fetch_ms is None:
            return detail.passing_ms or 0.0
        return max(self.wait_ms - (detail.fetch_ms - detail.handover_ms), 0.0)

    def with_costs(self, step_ms: float, cpu_ms: float = 0.0) -> "Supply":
        """The supply for a fix that leaves `step_ms` of the wait, and adds `cpu_ms` of work."""
        wait_s = self.wait_s - step_ms * self.report.steps / 1000
        added_ms = self.added_cpu_ms + cpu_ms
        return replace(self, wait_ms=self.wait_ms - step_ms, wait_s=wait_s, added_cpu_ms=added_ms)

    def without_slow_starts(self, at_once: float = 1) -> "Supply":
        """The supply for a fix that leaves an epoch's set-up, such as opening files, as it is.

        The loader now makes `at_once` batches at a time, so each takes that much longer.
        """
        detail, later = self.report.time_detail, self.report.time_detail.epochs - 1
        batches = self.report.environment.settings.steps_per_execution * self.batches_to_restart
        usual_s = batches * at_once * self.batch_ms / 1000
        first_s = (detail.first_step_wait_s or 0.0) - usual_s
        later_s = (detail.epoch_start_wait_s or 0.0) - later * usual_s
        if first_s < thresholds.SLOW_START_S:
            first_s = 0.0
        # Workers finish their queue between epochs, and that cannot be told from set-up.
        if self.loader.workers or later_s < later * thresholds.SLOW_START_S:
            later_s = 0.0
        wait_s = max(self.wait_s - first_s - later_s, 0.0)
        return replace(self, wait_s=wait_s, starts_ms=1000 * later_s / self.report.steps)

    @property
    def buffered_batches(self) -> float | None:
        """The batches' worth of data that the pipeline's last shuffle holds, if that is several."""
        per_batch, steps = 1, epoch_steps(self.report)
        for stage in reversed(self.loader.stages):
            if stage.kind in ("Batch", "PaddedBatch"):
                per_batch *= stage.size or 1
            elif stage.kind == "Shuffle" and stage.size:
                held = min(stage.size / per_batch, steps) if stage.size > 0 else steps
                return held if held >= 2 else None
        return None

    @property
    def refill_s(self) -> float:
        """The wait that each epoch's first step has beyond the other steps', over all epochs."""
        detail, steps = self.report.time_detail, self.report.steps
        if detail.epochs < 2 or not detail.epoch_start_wait_s:
            return 0.0
        if self.report.inputs.slow_stage and self.buffered_batches is None:
            return 0.0  # a slow pipeline is slow to restart too, and the stage is the cause
        batches = self.report.environment.settings.steps_per_execution
        start_s = detail.epoch_start_wait_s / (detail.epochs - 1)
        later_steps = max(steps - detail.epochs * batches, 1)
        usual_s = batches * max(self.wait_s - start_s * detail.epochs, 0.0) / later_steps
        if start_s < thresholds.REFILL_STEPS * (usual_s + batches * self.busy_ms / 1000):
            return 0.0
        return min((start_s - usual_s) * detail.epochs, self.wait_s)

    @property
    def batches_to_restart(self) -> int:
        """How many batches a worker makes in a row before an epoch gets its first."""
        settings = self.report.environment.settings
        twice = (self.loader.kind, settings.backend, settings.loop) == (
            "DataLoader",
            "torch",
            "fit",
        )
        # There Keras starts the loader twice, and each worker first finishes what it had queued.
        return 1 + twice * thresholds.PREFETCH_FACTOR

    @property
    def is_starved(self) -> bool:
        """Whether the supply is too slow throughout, and not only as an epoch starts."""
        mostly_refill = self.refill_s >= thresholds.REFILL_OF_WAIT * self.wait_s
        passing = mostly_refill or self.waits_only_at_first
        return self.share >= thresholds.INPUT_WARNING and not passing

    @property
    def waits_only_at_first(self) -> bool:
        """Whether the wait ends with the first epoch, as it does while a cache fills."""
        detail = self.report.time_detail
        if detail.epochs < 2:
            slow = self.report.inputs.slow_stage
            later = (slow.stage, *self.stages_after(slow.stage)) if slow else ()
            return not self.report.complete and any(stage.kind == "Cache" for stage in later)
        per_epoch_s = self.later_epochs_wait_s / (detail.epochs - 1)
        return per_epoch_s < thresholds.LATER_EPOCHS_WAIT * (detail.first_epoch_wait_s or 0.0)

    @property
    def later_epochs_wait_s(self) -> float:
        return max(self.wait_s - (self.report.time_detail.first_epoch_wait_s or 0.0), 0.0)

    @property
    def crowding_s(self) -> float:
        """What compute loses to a loader that competes with it for the cores."""
        alone_ms = self.report.time_detail.epoch_end_compute_ms
        if alone_ms is None or not self.loader.overlapped or self.is_idle:
            return 0.0
        return max((self.report.step_ms.compute or 0.0) - alone_ms, 0.0) * self.report.steps / 1000

    @property
    def drain_s(self) -> float:
        """The part of stopping each epoch's input that goes on batches still being made."""
        detail = self.report.time_detail
        if not self.loader.overlapped:
            return 0.0
        fixed_s = thresholds.STOP_POOL_S if self.loader.workers else thresholds.STOP_ITERATOR_S
        in_flight = max(self.buffered_batches or 0.0, thresholds.BATCHES_IN_FLIGHT)
        if self.loader.workers:
            # The next epoch starts with these ready, so its steps understate what a batch takes.
            in_flight /= max(1 - in_flight * detail.epochs / self.report.steps, 0.5)
        stopping_s = (detail.input_restart_s or 0.0) - (detail.loader_hooks_s or 0.0)
        each_s = stopping_s / detail.epochs - fixed_s
        return detail.epochs * min(max(each_s, 0.0), in_flight * self.batch_ms / 1000)

    @property
    def ceiling_s(self) -> float:
        """What a perfect loader would save."""
        return self.wait_cost_s + self.crowding_s + self.drain_s

    @property
    def cache_saves_s(self) -> float:
        epochs = max(self.report.time_detail.epochs, 1)
        return self.later_epochs_wait_s + (self.ceiling_s - self.wait_s) * (epochs - 1) / epochs

    def stages_after(self, stage: Stage) -> tuple[Stage, ...]:
        stages = self.loader.stages
        return stages[stages.index(stage) + 1 :] if stage in stages else ()

    def workers_for(self, work_ms: float) -> int:
        """How many workers keep up with the model, if one needs `work_ms` for a batch."""
        needed = math.ceil(thresholds.WORKER_HEADROOM * work_ms / self.busy_ms)
        return min(max(needed, 2), thresholds.MAX_WORKERS)

    def saved_s(
        self, batch_ms: float, first_batch_ms: float, queue: int = 0, cpu_ms: float = math.inf
    ) -> float:
        """The gain if batches came in the background, one every `batch_ms`.

        Each epoch still waits `first_batch_ms` for its first batch, and up to `queue` are made
        while the step compiles. `cpu_ms` is a step's CPU time, where the fix lowers it.
        """
        batch_ms = max(batch_ms, self._cpu_floor_ms(cpu_ms))
        step_ms = max(batch_ms, self.busy_ms)
        beside_compiler_ms = max(step_ms, self._cpu_floor_ms(cpu_ms, cores_taken=1))
        ready = min(queue, 1000 * (self.report.time_s.compile or 0.0) / beside_compiler_ms)
        epochs = self.report.time_detail.epochs
        left_ms = max((step_ms - self.busy_ms) * self.report.steps - step_ms * ready, 0.0)
        left_s = (left_ms + first_batch_ms * epochs) / 1000
        drained_s = self.drain_s * max(1 - batch_ms / self.batch_ms, 0.0)
        if self.loader.workers and batch_ms <= self.busy_ms:
            drained_s = self.drain_s  # workers that keep up have finished what is queued
        return max(self.wait_cost_s + drained_s - left_s, 0.0)

    def _cpu_floor_ms(self, cpu_ms: float, cores_taken: int = 0) -> float:
        """Parallel work takes no less CPU time, and has only the cores that others leave free."""
        load = self.load
        if load is None:
            return 0.0
        busy = self.busy_cores or 0.0
        ours = busy if self.loader.processes else load.process_cores
        free = max(load.cores * thresholds.CPU_USABLE - (busy - ours) - cores_taken, ours, 0.01)
        if self.loader_sleeps:  # the busy cores are the model's, or its thread pool spinning
            ours = load.loader_cores or 0.0
        return (min(self.step_ms * ours, cpu_ms) + self.added_cpu_ms) / free

    def is_worth(self, saved_s: float) -> bool:
        return saved_s >= thresholds.MENTION_SHARE * working_s(self.report)


def supply_of(report: Report) -> Supply | None:
    """None where input wait was not measured."""
    step, detail = report.step_ms, report.time_detail
    if step.total is None or step.input_wait is None or report.input_wait_share is None:
        return None
    if detail.steady_steps < thresholds.LEAST_STEADY_STEPS:
        return None
    return Supply(
        report=report,
        loader=report.inputs.loader,
        load=report.inputs.load,
        share=report.input_wait_share,
        step_ms=step.total,
        wait_ms=step.input_wait,
        wait_s=max((report.time_s.input_wait or 0.0) - (detail.input_restart_s or 0.0), 0.0),
    )
