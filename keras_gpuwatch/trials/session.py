"""Watches a baseline, and runs the trials that its diagnosis calls for."""

import functools
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from keras_gpuwatch.callbacks.gpu_watch import GPUWatch
from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.trials import Trial
from keras_gpuwatch.trials import pairs
from keras_gpuwatch.trials.guard import WouldWrite
from keras_gpuwatch.trials.job import Candidate, Failed, Job, Known, Setup, Skip
from keras_gpuwatch.trials.kinds import KINDS, chosen
from keras_gpuwatch.trials.progress import BEST, NO_TIME, Progress

_WHOLE_EPOCH_S = 2.5  # up to this, epochs are timed whole, with what starting them costs
_RUNS_FOR_A_RESULT = 15  # the baseline, the warm-ups and the fewest pairs
_WINDOW_S = (0.2, 1.0)
_CAPTURED_STEPS = (6, 11)


class _OutOfTime(Exception):
    pass


@dataclass
class Session:
    """`progress` may come from an earlier process, which a trial brought down."""

    job: Job
    only: Sequence[str] | None
    seconds: float
    tell: Callable[[Progress], None]
    progress: Progress = field(default_factory=Progress)

    def run(self) -> None:
        self._is_warm = False
        self._deadline = time.monotonic() + self.seconds
        if self.progress.report is None:
            report = self._baseline()
            ids = self.only or chosen(report, bool(self.job.unrun_callbacks))
            self._note(report=report, planned=tuple(ids))
        assert self.progress.report is not None
        report = self.progress.report
        self._known = Known(self.job, report, _whole_epoch_steps(report, self.seconds))
        for trial_id in self.progress.pending:
            self._try(trial_id)
        if self.progress.best is None:
            self._combine()
        self._note(running=None, finished=True)

    def _note(self, **changes: object) -> None:
        self.progress = replace(self.progress, **changes)  # type: ignore[arg-type]
        self.tell(self.progress)

    def _baseline(self) -> Report:
        job, watch = self.job, GPUWatch(self.job.log_dir, profile_steps=_CAPTURED_STEPS, verbose=0)
        self._note(running="baseline")
        try:
            job.runner.watch(job.base, watch, self.seconds / 8)
        except (Exception, WouldWrite) as error:
            pass_on_interruption(error)
            if not job.base.callbacks:
                raise
            # A callback would write, or needs validation's figures.
            unrun = (*job.unrun_callbacks, *job.base.callbacks)
            self.job = replace(job, base=replace(job.base, callbacks=()), unrun_callbacks=unrun)
            self._note(without_callbacks=True)
            return self._baseline()
        assert watch.report is not None
        return watch.report

    def _try(self, trial_id: str) -> None:
        kind, choice = KINDS[trial_id], None
        self._note(running=trial_id)
        trial = Trial(trial_id, kind.line, "skipped")
        try:
            candidates = kind.candidates(self._known)
            trial = replace(trial, change=candidates[0].line)
            share_s = self._left_s() / (len(self.progress.pending) + 0.5)
            choice, result = self._measure(candidates, share_s)
            trial = _as_trial(trial_id, candidates[choice], result)
            notes = trial.note, kind.afterwards(self._known, result.value)
            trial = replace(trial, note=" ".join(filter(None, notes)) or None)
        except (Exception, WouldWrite) as error:  # noqa: BLE001
            trial = _not_measured(trial, error)
        choices = {**self.progress.choices, trial_id: choice or 0}
        self._note(trials=(*self.progress.trials, trial), choices=choices)
        self.job.runner.forget_variants()
        gc.collect()

    def _combine(self) -> None:
        """Gains overlap, so the winners are measured together. The fastest alone may beat that."""
        winners: dict[str, Trial] = {}
        for trial in sorted(self.progress.trials, key=lambda trial: trial.speedup or 0.0):
            kind = KINDS[trial.id]
            if trial.outcome == "faster" and kind.is_advice and not trial.changes_training:
                winners[kind.group or trial.id] = trial
        if not winners:
            return
        fastest = max(winners.values(), key=lambda trial: trial.speedup or 0.0)
        alone = replace(fastest, id=BEST, note=f"That is `{fastest.id}` alone.")
        self._note(running=BEST, best=alone)
        if len(winners) > 1:
            ids = [one for one in KINDS if any(trial.id == one for trial in winners.values())]
            try:
                parts = [
                    KINDS[one].candidates(self._known)[self.progress.choices[one]] for one in ids
                ]
                together = Candidate(
                    " ".join(part.line for part in parts),
                    lambda base: functools.reduce(lambda s, part: part.apply(s), parts, base),
                    note=f"That is {' and '.join(f'`{one}`' for one in ids)}, measured together.",
                )
                best = _as_trial(BEST, together, self._measure([together], self._left_s())[1])
            except (Exception, WouldWrite) as error:  # noqa: BLE001
                pass_on_interruption(error)
                return
            if (best.high or 0.0) >= (alone.low or 0.0):
                self._note(best=best)

    def _measure(self, candidates: list[Candidate], share_s: float) -> tuple[int, pairs.Speedup]:
        aim, base = time.monotonic() + share_s, self.job.base
        window_s = min(max(share_s / 30, _WINDOW_S[0]), _WINDOW_S[1])
        step_s = functools.partial(self._step_s, window_s=window_s)
        setups, error = [one.apply(base) for one in candidates], None
        times: dict[int, float] = {}
        for position, setup in enumerate(setups):
            if times and time.monotonic() > aim - share_s / 2:
                break
            try:
                times[position] = self._step_s(setup, 0.0)  # compiles, and fills any cache
                if len(setups) > 1:
                    times[position] = step_s(setup)
            except Exception as failure:  # noqa: BLE001
                pass_on_interruption(failure)
                error = error or _not_measured(Trial("", "", "failed"), failure)
        if not times:
            assert error is not None
            raise (Skip if error.outcome == "skipped" else Failed)(error.note)
        choice = min(times, key=times.__getitem__)
        self._warm_up_baseline()
        result = pairs.measure(
            lambda: step_s(base), lambda: step_s(setups[choice]), aim, self._deadline
        )
        if result is None:
            raise _OutOfTime
        return choice, result

    def _warm_up_baseline(self) -> None:
        """Once: the watched baseline may have met no whole epoch, or ran in another process."""
        if not self._is_warm:
            self._step_s(self.job.base, 0.0)
            self._is_warm = True

    def _step_s(self, setup: Setup, window_s: float) -> float:
        if self._left_s() <= 0:
            raise _OutOfTime
        # Or the last run's iterator is freed inside this one, where TensorFlow may stall over it.
        gc.collect()
        return self.job.runner.step_s(setup, window_s, self._known.epoch_steps)

    def _left_s(self) -> float:
        return self._deadline - time.monotonic()


def _whole_epoch_steps(report: Report, seconds: float) -> int | None:
    steps, step_ms = report.time_detail.first_epoch_steps, report.step_ms.total or 0.0
    most_s = min(_WHOLE_EPOCH_S, seconds / _RUNS_FOR_A_RESULT)
    return steps if steps and steps * step_ms / 1000 <= most_s else None


def _as_trial(trial_id: str, candidate: Candidate, result: pairs.Speedup) -> Trial:
    texts = candidate.changes_training, candidate.note
    return Trial(trial_id, candidate.line, result.outcome, *result, *texts)


def _not_measured(trial: Trial, error: BaseException) -> Trial:
    pass_on_interruption(error)
    why = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, _OutOfTime):
        return replace(trial, note=NO_TIME, outcome="skipped")
    if not isinstance(error, (Skip, Failed)):
        why = f"{type(error).__name__}: {why:.300}"
    outcome = "skipped" if isinstance(error, Skip) else "failed"
    return replace(trial, outcome=outcome, note=f"{why[:1].upper()}{why[1:]}.")  # type: ignore[arg-type]
