"""The search for one fit's plan: keep each fix that pays on top of it, and trains the same."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from keras_gpuwatch.console import ignoring, pass_on_interruption
from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused
from keras_gpuwatch.diagnosis.changes.catalog import (
    TRIALS,
    in_running_order,
    most_saved,
    propose,
    worth_trying,
)
from keras_gpuwatch.diagnosis.facts import is_on_gpu
from keras_gpuwatch.diagnosis.input_stats import input_stats
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.trials import Outcome, Sameness, Trial
from keras_gpuwatch.tune import baseline
from keras_gpuwatch.tune.compare import compare, is_decided
from keras_gpuwatch.tune.live.clock import OutOfTime
from keras_gpuwatch.tune.live.job import Job, clause_of
from keras_gpuwatch.tune.live.variants import CannotApply
from keras_gpuwatch.tune.live.version import Live, Window
from keras_gpuwatch.tune.observe.observer import Observer
from keras_gpuwatch.tune.plan import WORTHWHILE_SHARE, Measured, trial_of, with_result
from keras_gpuwatch.tune.progress import BASELINE, SearchProgress, not_measured, sentence

_NOT_WORTH_COMPARING = Sameness("unknown", "No gain was shown, so no time was spent on comparing.")
_ONLY_A_QUESTION = Sameness("unknown", "It is no edit to make, so it was not compared.")
_MOST_PASS_S = 1.5  # for the judge's look at one pass over the data
_CHOOSING_SHARE = 0.15  # of the time that is left, for choosing among a fix's ways
# A trial warms both versions up, times two pairs, and reads the data four times for the judge.
_RUNS_IN_A_TRIAL, _STEPS_IN_A_RUN = 10, 8


def needs_new_process(trial_id: str, report: Report) -> bool:
    """Say whether a trial must run the script again, and so is left to the command."""
    is_keras2 = report.environment.settings.keras2
    return trial_id == "on_cpu" or (trial_id == "mixed_precision" and is_keras2)


class Search:
    """Watches a fit as it is, and runs the trials that its diagnosis calls for.

    Args:
        only: The trials to run in place of those. Each is then timed by itself as well.
        tell: Is given the progress whenever that changes.
        progress: From an earlier process, which only watched the fit or was brought down.
        wants_patch: Whether the trials that only answer a question end once a fix is found.
    """

    def __init__(
        self,
        job: Job,
        only: Sequence[str] | None,
        tell: Callable[[SearchProgress], None],
        progress: SearchProgress,
        wants_patch: bool = False,
    ) -> None:
        self.progress = progress
        self._wants_patch = wants_patch and not only
        self._job, self._only, self._tell = job, only, tell
        self._seconds, self._deadline = 0.0, math.inf

    def watch(self, seconds: float) -> None:
        """Take the baseline, and choose the trials."""
        self._note(running=BASELINE)
        self.progress = baseline.watch(self._job, seconds)
        self._note(running=BASELINE)
        report = baseline.looked_closer(self._job, self._report, bool(self._only))
        if self._only:
            planned = in_running_order(list(self._only))
        else:
            planned = worth_trying(report, self.progress.validation_share)
        self._note(report=report, planned=_filling_first(planned, report), running=None)

    def run(self, seconds: float) -> None:
        """Run the trials that are left. The seconds count from the end of the first step."""
        began = time.monotonic()
        if self.progress.report is None:
            self.watch(seconds)
        assert self.progress.time is not None
        self._seconds = seconds
        self._deadline = began + self.progress.time.start_s + seconds
        self._observer = self._new_observer()
        self._note(needs_s=max(seconds - self._left_s() + self._trial_s(), 2 * seconds))
        for trial_id in self.progress.pending:
            if self._is_no_longer_wanted(trial_id):
                planned = tuple(other for other in self.progress.planned if other != trial_id)
                self._note(planned=planned)
            elif not needs_new_process(trial_id, self._report):
                self._note(running=trial_id)
                self._try(trial_id)
                self._note(running=None)
        if not self._report.layer_times and not self._only and self._left_s() > seconds / 10:
            with ignoring(Exception):
                self._note(report=baseline.with_capture(self._report, self._job))
        self._note(finished=True)

    @property
    def _report(self) -> Report:
        assert self.progress.report is not None
        return self.progress.report

    def _is_no_longer_wanted(self, trial_id: str) -> bool:
        has_patch = self._wants_patch and bool(self.progress.plan)
        return has_patch and TRIALS[trial_id].role == "question"

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _trial_s(self) -> float:
        """Return about how long one trial takes at the least."""
        run_s = _STEPS_IN_A_RUN * (self._report.step_ms.total or 0.0) / 1000
        return self.progress.first_steps_s + _RUNS_IN_A_TRIAL * max(run_s, 0.3)

    def _note(self, **fields: Any) -> None:
        """Change those fields of the progress, and tell of it."""
        left_s = self._left_s() if self._deadline < math.inf else None
        self.progress = replace(self.progress, notes=self._job.notes(), left_s=left_s, **fields)
        self._tell(self.progress)

    def _new_observer(self) -> Observer:
        report = self._report
        compute_s = (report.step_ms.compute or 0.0) / 1000
        reference = Observer.reference_for(compute_s, is_on_gpu(report))
        stats, batch_size = input_stats(report), report.environment.settings.batch_size
        if stats and stats.share > 0.5 and batch_size:
            reference.pace = stats.step_ms / 1000, batch_size
        return Observer(self._job, reference, min(_MOST_PASS_S, self._seconds / 40))

    def _try(self, trial_id: str) -> None:
        """Run one trial, and note its result or why it has none."""
        change = ""
        try:
            ways = self._ways(trial_id)
            change = ways[0].text
            if self._left_s() <= 0:
                raise OutOfTime
            self._measure_and_keep(trial_id, ways)
        except OutOfTime:
            self._note(lacked_time=(*self.progress.lacked_time, trial_id))
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
            self.progress = self.progress.with_trial(_without_result(trial_id, change, error))
        self._job.put_back(keeping=self.progress.changes)

    def _ways(self, trial_id: str) -> list[Advice]:
        """Return the ways to make a change that could run here, and could matter."""
        ways = propose(trial_id, self._report)
        share = most_saved(trial_id, self._report, self.progress.validation_share)
        if not self._only and share * self.progress.gain.value < WORTHWHILE_SHARE:
            raise Refused(f"it could save at most {share:.1%} of the fit")
        if possible := [way for way in ways if not self._would_run_the_script(way)]:
            return possible
        raise Refused(
            "worker processes are spawned here, and each would run your whole script again. Put "
            'its work under `if __name__ == "__main__":` first'
        )

    def _would_run_the_script(self, way: Advice) -> bool:
        """Say whether it spawns workers in a script that has no main guard."""
        loader = self._report.inputs.loader
        holds_cuda = self._job.adapter.name == "torch" and is_on_gpu(self._report)
        spawns = not loader.forks or (holds_cuda and loader.kind != "DataLoader")
        starts_processes = any(
            isinstance(change, kinds.Workers) and change.processes for change in way.changes
        )
        return starts_processes and spawns and not self._job.origin.can_spawn

    def _measure_and_keep(self, trial_id: str, ways: list[Advice]) -> None:
        """Time a trial on top of the plan, and add it to that if it pays.

        Questions, and trials that were asked for by name, are timed against the fit as it is.
        """
        plan = [kept.trial.id for kept in self.progress.plan]
        is_question = TRIALS[trial_id].role == "question"
        alone = bool(self._only) or is_question or not plan
        measured = self._measure(trial_id, ways, on_plan=not alone)
        trial = trial_of(trial_id, measured, under=() if alone else plan)
        if alone and plan and not is_question and trial.outcome == "faster":
            measured = self._on_top(trial_id, measured)
        self.progress = with_result(self.progress, trial, measured)

    def _on_top(self, trial_id: str, alone: Measured) -> Measured:
        """Measure a winner again on top of the plan. One that shows no gain there has none."""
        with ignoring(Exception):
            if alone.sameness.is_same or TRIALS[trial_id].role == "unsafe":
                on_top = self._measure(trial_id, [alone.advice], on_plan=True)
                if on_top.speedup.outcome == "faster":
                    return on_top
        return alone._replace(speedup=alone.speedup._replace(value=1.0))

    def _measure(self, trial_id: str, ways: list[Advice], on_plan: bool) -> Measured:
        """Of several ways to make a change, return the fastest that trains the same."""
        plan = self.progress.changes if on_plan else ()
        while_filling = _acts_before_a_cache(ways[0].changes, plan)
        under = tuple(change for change in plan if not (while_filling and change.fills))
        every = (*under, *(change for way in ways for change in way.changes))
        window = Window.of(
            self._report, self.progress.parts_s, every, self._seconds, self._deadline
        )
        fastest = None
        for way, after in self._by_speed(ways, under, window):
            try:
                measured = self._against_plan(trial_id, way, after, under, plan, window)
            except OutOfTime:
                if fastest is None:
                    raise
                break
            measured = measured._replace(while_filling=while_filling)
            if measured.sameness.is_same and measured.speedup.outcome == "faster":
                return measured
            fastest = fastest or measured
            if measured.speedup.outcome != "faster" or TRIALS[trial_id].role != "fix":
                break
        assert fastest is not None
        return fastest

    def _against_plan(
        self,
        trial_id: str,
        way: Advice,
        after: Live,
        under: tuple[Change, ...],
        plan: tuple[Change, ...],
        window: Window,
    ) -> Measured:
        """Time one way, and judge it with the whole plan. Half of the time left is kept back."""
        aim = time.monotonic() + self._left_s() / 2
        self._job.restore_weights()
        before = Live(self._job, under, window)
        speedup = compare(before, after, aim, is_enough=is_decided).speedup
        sameness = _NOT_WORTH_COMPARING
        if TRIALS[trial_id].role == "question":
            sameness = _ONLY_A_QUESTION
        elif speedup.outcome == "faster" or self._only:
            sameness = self._judge((*plan, *way.changes))
        more_compile_s = 0.0
        if any(change.touches_model for change in way.changes):
            more_compile_s = max(after.first_steps_s - self.progress.first_steps_s, 0.0)
        return Measured(way, speedup, sameness, more_compile_s)

    def _by_speed(
        self, ways: list[Advice], under: tuple[Change, ...], window: Window
    ) -> list[tuple[Advice, Live]]:
        """Time each way once, within a share of the time. If all fail, the last error is raised."""
        if len(ways) == 1:
            return [(ways[0], Live(self._job, (*under, *ways[0].changes), window))]
        aim = time.monotonic() + self._left_s() * _CHOOSING_SHARE
        timed: list[tuple[float, Advice, Live]] = []
        for way in ways:
            if timed and time.monotonic() > aim:
                break
            try:
                version = Live(self._job, (*under, *way.changes), window)
                timed.append((version.measure().seconds(), way, version))
                continue
            except Exception as error:
                pass_on_interruption(error)
                if way is ways[-1] and not timed:
                    raise
            # After running out of memory, the error held the step's tensors until here.
            gc.collect()
            self._job.restore_weights()
        return [(way, version) for _, way, version in sorted(timed, key=lambda row: row[0])]

    def _judge(self, changes: Sequence[Change]) -> Sameness:
        try:
            return self._observer.judge(changes, self._deadline)
        except OutOfTime:
            return Sameness("unknown", "The time ran out before they were compared.")


def _filling_first(planned: list[str], report: Report) -> tuple[str, ...]:
    """Put first the trials that keep data. They spare all of the work, and others go on top."""

    def fills(trial_id: str) -> bool:
        with ignoring(Refused):
            changes = propose(trial_id, report)[0].changes
            is_of_training = any(change.touches != "validation" for change in changes)
            return is_of_training and any(change.fills for change in changes)
        return False

    return tuple(sorted(planned, key=lambda trial_id: not fills(trial_id)))


def _acts_before_a_cache(changes: Sequence[Change], plan: Sequence[Change]) -> bool:
    """Say whether the changes speed up a stage that the plan runs only in the first epoch."""
    filled = {change.touches for change in plan if change.fills}
    return all(
        isinstance(change, (kinds.ParallelMap, kinds.Move)) and change.touches in filled
        for change in changes
    )


def _without_result(trial_id: str, change: str, error: Exception) -> Trial:
    """Return the trial that an error ended."""
    is_refusal = isinstance(error, (Refused, CannotApply))
    outcome: Outcome = "skipped" if is_refusal else "failed"
    return not_measured(trial_id, sentence(clause_of(error)), outcome, change)
