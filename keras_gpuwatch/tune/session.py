"""Watches a baseline, and runs the trials that its diagnosis calls for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused
from keras_gpuwatch.diagnosis.changes.catalog import TRIALS, in_running_order, propose, worth_trying
from keras_gpuwatch.diagnosis.facts import is_on_gpu, listed
from keras_gpuwatch.diagnosis.input_stats import input_stats
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.trials import Sameness, Trial
from keras_gpuwatch.tune import baseline, pairs
from keras_gpuwatch.tune.best import plan_of
from keras_gpuwatch.tune.judge.judge import differing_settings, judge
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.fit_runner import FitRunner
from keras_gpuwatch.tune.live.fit_setup import FitSetup
from keras_gpuwatch.tune.live.job import Job, clause_of
from keras_gpuwatch.tune.live.variants import CannotApply
from keras_gpuwatch.tune.observe.observer import Observer, touches_model
from keras_gpuwatch.tune.progress import BEST, NO_TIME, JobSeconds, Measured, Progress
from keras_gpuwatch.tune.results import not_measured
from keras_gpuwatch.tune.timing import Timing, whole_epoch_s

_NOT_WORTH_COMPARING = Sameness("unknown", "It was no faster, so no time was spent on comparing.")
_OF_THE_STEP = ("steps_per_execution", "jit_compile")


def needs_new_process(trial_id: str, report: Report) -> bool:
    """Such a trial runs the script again, as `verify` does, and so is left to the command."""
    return trial_id == "on_cpu" or (
        trial_id == "mixed_precision" and report.environment.settings.keras2
    )


class Session:
    """`progress` may come from an earlier process, which a trial brought down."""

    def __init__(
        self,
        job: Job,
        only: Sequence[str] | None,
        seconds: float,
        tell: Callable[[Progress], None],
        progress: Progress,
    ) -> None:
        self.progress = progress
        self._job, self._only, self._seconds, self._tell = job, only, seconds, tell

    def run(self) -> None:
        job, began = self._job, time.monotonic()
        self._note(running="baseline", sites=job.origin.sites, log_dir=job.log_dir)
        is_first, plain = self.progress.report is None, job.setup()
        report, seconds_of_job = baseline.watch_baseline(job, plain, self._seconds)
        self._deadline = began + seconds_of_job.compile_s + self._seconds
        if is_first:
            self._begin(report, plain, seconds_of_job)
        report = self._report
        reference = Observer.reference_for(
            (report.step_ms.compute or 0.0) / 1000, is_on_gpu(report)
        )
        if (
            (stats := input_stats(report))
            and stats.share > 0.5
            and report.environment.settings.batch_size
        ):
            reference.pace = stats.step_ms / 1000, report.environment.settings.batch_size
        self._observer = Observer(job, reference, whole_epoch_s(self._seconds))
        pending = [one for one in self.progress.pending if not needs_new_process(one, report)]
        fixes = [one for one in pending if TRIALS[one].role == "fix"]
        for trial_id in fixes:
            self._try(trial_id)
        self._combine()
        if not self.progress.slow_lines and self._left_s() > -1:
            seconds = min(self._seconds / 30, 2.0)
            self._optional(
                lambda: self._note(slow_lines=baseline.slow_lines(self._report, job, seconds))
            )
        for trial_id in pending[len(fixes) :]:
            self._try(trial_id)
        if not report.layer_times and self._left_s() > self._seconds / 10 and not self._only:
            self._optional(
                lambda: self._note(report=baseline.with_capture(self._report, job, plain))
            )
        self._note(running=None, finished=True)

    @property
    def _report(self) -> Report:
        assert self.progress.report is not None
        return self.progress.report

    def _begin(self, report: Report, plain: FitSetup, of_job: JobSeconds) -> None:
        job = self._job
        self._note(
            report=report, job=of_job, planned=tuple(in_running_order(list(self._only or ())))
        )
        costly = [one for one in report.inputs.loader.stages if one.ops and one.kind != "Filter"]
        may_wait = self._only or any(one.id == "input_bound" for one in report.findings)
        if may_wait and (
            len(costly) > 1 or any(one.kind == "Filter" for one in report.inputs.loader.stages)
        ):
            self._optional(lambda: self._note(report=baseline.with_capture(report, job, plain)))
        if not self._only:
            self._note(
                planned=tuple(worth_trying(self._report, of_job.validation_s / of_job.epoch_s))
            )

    def _optional(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)

    def _note(self, **changes: object) -> None:
        self.progress = replace(self.progress, notes=self._job.notes(), **changes)  # type: ignore[arg-type]
        self._tell(self.progress)

    def _try(self, trial_id: str) -> None:
        self._note(running=trial_id)
        trial, measured = (
            Trial(trial_id, TRIALS[trial_id].title, "skipped"),
            dict(self.progress.measured),
        )
        try:
            ways = self._possible(propose(trial_id, self._report))
            trial = replace(trial, change=ways[0].text)
            # With the input mended, the step may be what is slow.
            is_stacked = not self._only and trial_id in _OF_THE_STEP
            under = tuple(
                one for one in plan_of(self.progress).ids if is_stacked and TRIALS[one].loss
            )
            others = sum(1 if TRIALS[one].role == "fix" else 0.5 for one in self.progress.pending)
            trial, measured[trial_id] = self._measure(
                trial_id, ways, under, self._left_s() / (others + 0.5)
            )
        except Exception as error:  # noqa: BLE001
            trial = _without_result(trial, error)
        self._note(trials=(*self.progress.trials, trial), measured=measured, running=None)
        if isinstance(runner := self._job.runner, FitRunner) and self._job.weights:
            self._job.weights.restore()  # or weights that it ruined would fail the later trials too
            kept = [
                self._changes([one]) for one in plan_of(self.progress).ids if one in _OF_THE_STEP
            ]
            runner.variants.forget({self._job.variant(changes) for changes in [(), *kept]})

    def _possible(self, ways: list[Advice]) -> list[Advice]:
        loader = self._report.inputs.loader
        spawns = not loader.forks or (
            self._job.adapter.name == "torch"
            and is_on_gpu(self._report)
            and loader.kind != "DataLoader"
        )

        def would_run_the_script(way: Advice) -> bool:
            starts = any(isinstance(one, kinds.Workers) and one.processes for one in way.changes)
            return starts and spawns and not self._job.origin.can_spawn

        if possible := [way for way in ways if not would_run_the_script(way)]:
            return possible
        raise Refused(
            "worker processes are spawned here, and each would run your whole script again. Put "
            'its work under `if __name__ == "__main__":` first'
        )

    def _combine(self) -> None:
        """Gains overlap, so the winners are measured together."""
        ids = plan_of(self.progress).ids
        if len(ids) > 1 and self.progress.together is None:
            text = " ".join(self.progress.measured[one].advice.text for one in ids)
            trial = Trial(BEST, text, "failed", changes_training="They were not compared.")
            self._note(running=BEST, together=(ids, trial))
            share_s = self._left_s() / (1 + len(self.progress.pending) / 2)
            try:
                trial = self._measure(
                    BEST, [Advice(text, changes=self._changes(ids))], (), share_s
                )[0]
                trial = replace(trial, note=f"That is {listed(ids, len(ids))}, measured together.")
            except OutOfTime:
                self._note(together=None)
                return
            except Exception as error:  # noqa: BLE001
                trial = _without_result(trial, error)
            self._note(together=(ids, trial))

    def _changes(self, ids: Sequence[str]) -> tuple[Change, ...]:
        every = (change for one in ids for change in self.progress.measured[one].advice.changes)
        return tuple(dict.fromkeys(every))

    def _measure(
        self, trial_id: str, ways: list[Advice], under: tuple[str, ...], share_s: float
    ) -> tuple[Trial, Measured]:
        if self._left_s() <= 0:
            raise OutOfTime
        job, aim, changes = self._job, time.monotonic() + share_s, self._changes(under)
        every = [*changes, *ways[0].changes]
        timing = Timing(
            job, self._report, self.progress.job, every, self._seconds, share_s, self._deadline
        )
        ready: list[tuple[float, Advice, FitSetup, float]] = []
        errors = []
        for way in ways:
            if ready and time.monotonic() > aim - 0.7 * share_s:
                break
            try:
                setup, first_s = timing.prepare((*changes, *way.changes))
                ready.append((timing.epoch_s(setup) if ways[1:] else 0.0, way, setup, first_s))
            except Exception as error:  # noqa: BLE001
                pass_on_interruption(error)
                errors.append(error)
        if not ready:
            raise errors[0]
        ready.sort(key=lambda one: one[0])
        # Where there is a choice, the fastest way that trains the same is the one to measure.
        judged: dict[int, Sameness] = {}
        for position, (_, way, _, _) in enumerate(
            ready if ready[1:] and TRIALS[trial_id].role == "fix" else ()
        ):
            judged[position] = self._judge(way.changes)
            if judged[position].is_same or time.monotonic() > aim:
                break
        choice = next((position for position, one in judged.items() if one.is_same), 0)
        _, way, after, first_s = ready[choice]
        if job.weights:
            job.weights.restore()
        before = timing.prepare(changes)[0]
        # Time is kept back for the judge, without whom a winner is of no use.
        patience_s = min(share_s, self._left_s() / 2)
        result = pairs.measure(
            lambda: timing.epoch_s(before),
            lambda: timing.epoch_s(after),
            aim - share_s / 3,
            patience_s,
        )
        sameness = judged.get(choice) or _NOT_WORTH_COMPARING
        if choice not in judged and (result.outcome == "faster" or self._only):
            try:
                sameness = self._judge(way.changes)
            except OutOfTime:
                sameness = Sameness("unknown", "The time ran out before they were compared.")
        compiles = after.variant != before.variant
        more_s = max(first_s - self.progress.job.first_step_s, 0.0) if compiles else 0.0
        note = _note_on(way.changes, result, under)
        changes_training = None if sameness.is_same else sameness.why
        trial = Trial(trial_id, way.text, result.outcome, *result, changes_training, note)
        trial = replace(
            trial, training=sameness.training, why=sameness.why, covered=sameness.covered
        )
        return trial, Measured(way, more_s, under)

    def _judge(self, changes: Sequence[Change]) -> Sameness:
        observer = self._observer
        before, after = observer.settings(), observer.settings(changes)
        if any(differing_settings(before, after)):
            return replace(judge(before, after), covered="The fit's settings were compared.")
        try:
            before = observer.original(self._deadline, touches_model(changes))
            return judge(before, observer.changed(changes, self._deadline))
        except OutOfTime:
            raise
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            return Sameness("unknown", f"They could not be compared: {clause_of(error)}.")

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()


def _note_on(
    changes: Sequence[Change], result: pairs.Speedup, under: tuple[str, ...]
) -> str | None:
    notes = [f"It was measured on top of {listed(under)}."] if under else []
    if result.is_hidden:
        notes.append("It looks faster, but its timings varied too much. Allow more seconds.")
    if result.outcome == "faster" and any(isinstance(one, kinds.Cache) for one in changes):
        notes.append("The gain is for the epochs after the first, which fills the cache.")
    if kinds.ReadyBatches() in changes:
        notes.append(
            "This is the ceiling for every fix to training's input, so the true input wait is "
            f"{max(1 - 1 / result.value, 0):.0%} of an epoch."
        )
    return " ".join(notes) or None


def _without_result(trial: Trial, error: Exception) -> Trial:
    pass_on_interruption(error)
    if isinstance(error, OutOfTime):
        return not_measured(trial.id, NO_TIME, change=trial.change)
    is_refusal, why = isinstance(error, (Refused, CannotApply)), clause_of(error)
    outcome = "skipped" if is_refusal else "failed"
    return not_measured(trial.id, f"{why[:1].upper()}{why[1:]}.", outcome, trial.change)  # type: ignore[arg-type]
