"""`keras-gpuwatch try`: weighs the script's fits, and has the costliest ones searched for fixes."""

import time
from dataclasses import replace

from keras_gpuwatch.console import tell
from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.changes.catalog import propose
from keras_gpuwatch.record.changes import Policy
from keras_gpuwatch.record.trials import Sameness
from keras_gpuwatch.tune.command import Command, CommandFailed, Ending
from keras_gpuwatch.tune.compare import Result, compare, is_decided
from keras_gpuwatch.tune.measurement import Measurement
from keras_gpuwatch.tune.orders import Order
from keras_gpuwatch.tune.plan import Measured, trial_of, with_result
from keras_gpuwatch.tune.progress import BASELINE, SearchProgress, not_measured, sentence
from keras_gpuwatch.tune.script_version import ScriptVersion, precedent_of

_MOST_LINES = 3
_LEAST_SHARE = 0.15  # of the time in fits, for a line to get trials


class Trying:
    """Runs the command for `try`, and again after a trial has brought it down.

    Attributes:
        survey: The calls of the first run.
    """

    def __init__(self, command: Command, order: Order) -> None:
        self.survey = Measurement(())
        self._command, self._order = command, order
        self._progress: dict[int, SearchProgress] = {}
        self._left_s: dict[int, float] = {}  # for the lines that get trials, costliest first
        self._shown = ""

    @property
    def searched(self) -> list[SearchProgress]:
        """The fits that got trials, costliest first. Until that is known, those that were seen."""
        lines = self._left_s or self._progress
        return [self._progress[line] for line in lines if self._progress[line].report]

    def run(self) -> None:
        """Run the command until each chosen fit has had its trials, or raise `CommandFailed`."""
        ending = self._command.run(self._order, self._progress, self._show, shows_output=True)
        if not self.searched:
            raise self._command.failure(ending)
        self.survey = self._command.measurement(ending)
        self._left_s = self._shares()
        while self._has_trials_left(ending):
            shares = {
                line: seconds
                for line, seconds in self._left_s.items()
                if not self._progress[line].finished
            }
            precedent = precedent_of(self.survey)
            order = replace(self._order, shares=shares, precedent=precedent)
            before = dict(self._progress)
            ending = self._command.run(order, self._progress, self._show)
            if all(self._progress[line] is before[line] for line in shares):
                self._give_up(list(shares), self._command.failure(ending))
        for line in self._left_s:
            for trial_id in self._progress[line].pending:
                self._in_new_process(line, trial_id)

    def _shares(self) -> dict[int, float]:
        """Divide the time among the lines whose fits cost most."""
        watched = [line for line, progress in self._progress.items() if progress.report]
        if len(watched) == 1:
            return {watched[0]: self._order.seconds}
        costs = {line.first.line: line.in_calls_s() for line in self.survey.lines()}
        costs = {line: costs.get(line, 0.0) for line in watched}
        costliest, *others = sorted(costs, key=lambda line: -costs[line])[:_MOST_LINES]
        least_s = _LEAST_SHARE * sum(costs.values())
        chosen = [costliest, *(line for line in others if costs[line] > least_s)]
        total_s = sum(costs[line] for line in chosen)
        return {line: self._order.seconds * costs[line] / total_s for line in chosen}

    def _has_trials_left(self, ending: Ending) -> bool:
        """Note what became of each search that the last run left, and say whether any goes on."""
        for line in self._left_s:
            progress = self._progress[line]
            if not progress.finished and (progress.running or progress.left_s is not None):
                progress = _after_ending(progress, ending)
                self._left_s[line] = min(progress.left_s or 0.0, self._left_s[line])
                self._progress[line] = replace(progress, left_s=None)
        return not all(self._progress[line].finished for line in self._left_s)

    def _give_up(self, lines: list[int], failure: CommandFailed) -> None:
        for line in lines:
            self._progress[line] = _without_pending(self._progress[line], sentence(str(failure)))

    def _show(self, progress: SearchProgress) -> None:
        doing = progress.describe()
        if progress.running and doing != self._shown:
            self._shown = doing
            left = "" if progress.left_s is None else f" ({max(progress.left_s, 0):.0f} s left)"
            tell(f"keras-gpuwatch: {doing}{left}")

    def _in_new_process(self, line: int, trial_id: str) -> None:
        """Measure a change that cannot be made to a live model, by running the script with it."""
        progress = self._progress[line]
        if (progress.left_s or 0.0) <= 0:
            self._progress[line] = replace(progress, lacked_time=(*progress.lacked_time, trial_id))
            return
        self._show(replace(progress, running=trial_id))
        try:
            measured = self._measure_script(trial_id, progress)
        except Refused as why:
            self._progress[line] = progress.with_trial(not_measured(trial_id, sentence(str(why))))
        except CommandFailed as why:
            failed = not_measured(trial_id, sentence(str(why)), "failed")
            self._progress[line] = progress.with_trial(failed)
        else:
            self._progress[line] = with_result(progress, trial_of(trial_id, measured), measured)

    def _measure_script(self, trial_id: str, progress: SearchProgress) -> Measured:
        """Time the script with another dtype policy, or with the GPU hidden."""
        assert progress.report is not None
        advice = propose(trial_id, progress.report)[0]
        policies = [change.name for change in advice.changes if isinstance(change, Policy)]
        plain = Order("measure", self._order.seconds)
        if policies:
            changed = replace(plain, policy=policies[0])
            sameness = Sameness("different", "Layers compute in 16 bits.")
        else:
            changed = replace(
                plain, hides_gpu=True, most_s=self.survey.took_s + self._order.seconds
            )
            sameness = Sameness("unknown", "A CPU rounds otherwise, and was not compared.")
        before = ScriptVersion(self._command, "the script", plain)
        after = ScriptVersion(self._command, "the changed script", changed, following=before)
        deadline = time.monotonic() + (progress.left_s or 0.0)
        result = compare(before, after, deadline, Result((), of_epochs=True), is_enough=is_decided)
        if changed.hides_gpu and any(call.on_gpu for call in result.pairs[0][1].calls):
            raise CommandFailed("the script still trained on the GPU, so the CPU was not measured")
        return Measured(advice, result.speedup, sameness)


def _after_ending(progress: SearchProgress, ending: Ending) -> SearchProgress:
    """Account for the end of a process in the middle of a search."""
    running = progress.running
    progress = replace(progress, running=None)
    if ending.how == "refused":
        return _without_pending(progress, f"Stopped, since {ending.value}")
    if ending.how == "late" or (progress.left_s or 0.0) <= 0:
        lacked_time = (*progress.lacked_time, *progress.pending)
        return replace(progress, lacked_time=lacked_time, finished=True)
    why = "It hung." if ending.how == "hung" else f"It crashed{ending.last_words}"
    if running is None or running == BASELINE:
        return _without_pending(progress, why)
    progress = progress.with_trial(not_measured(running, why, "failed"))
    return replace(progress, finished=not progress.pending)


def _without_pending(progress: SearchProgress, why: str) -> SearchProgress:
    """End a search, and give each trial that is left that reason."""
    for trial_id in progress.pending:
        progress = progress.with_trial(not_measured(trial_id, why))
    return replace(progress, finished=True)
