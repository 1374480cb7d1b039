"""`keras-gpuwatch try`: runs the command, and again after a trial has brought it down."""

import time
from dataclasses import replace

from keras_gpuwatch.console import tell
from keras_gpuwatch.diagnosis.changes.advice import Refused
from keras_gpuwatch.diagnosis.changes.catalog import propose
from keras_gpuwatch.record.changes import Policy
from keras_gpuwatch.record.trials import Trial
from keras_gpuwatch.tune.command import Command, CommandFailed
from keras_gpuwatch.tune.orders import Order
from keras_gpuwatch.tune.progress import NO_TIME, Measured, Progress
from keras_gpuwatch.tune.results import not_measured
from keras_gpuwatch.tune.verify import speedup_of_epochs, time_side

_GRACE_S = 5.0  # past the time allowed


class Parent:
    """Attributes:
    why_not_run: What to say of the trials that are still pending at the end.
    """

    def __init__(self, command: Command, only: tuple[str, ...] | None, seconds: float) -> None:
        self.progress, self.why_not_run = Progress(), NO_TIME
        self._command, self._only, self._seconds, self._left_s = command, only, seconds, seconds
        self._shown, self._since, self._deadline = "", 0.0, float("inf")

    def run(self) -> None:
        while self._once():
            pass
        for trial_id in self.progress.pending if self.progress.finished else ():
            self._note(replace(self.progress, running=trial_id))
            self.progress = self._in_new_process(trial_id)

    def _once(self) -> bool:
        """Return whether trials are left for another run."""
        self._since, self._deadline = 0.0, float("inf")
        ending = self._command.run(
            Order("try", self._left_s, self._only),
            progress=self.progress,
            on_news=self._note,
            should_stop=lambda: time.monotonic() > self._deadline + _GRACE_S,
            shows_output=self.progress.report is None,
        )
        progress, self._left_s = self.progress, self._deadline - time.monotonic()
        if progress.report is None:
            raise self._command.failure(ending)
        if ending.how == "refused":
            self.why_not_run = f"Stopped, since {ending.value}"
        if ending.how not in ("failed", "crashed", "hung") or progress.running == "baseline":
            return False
        if progress.running in progress.pending:
            why = "It hung." if ending.how == "hung" else f"It crashed{ending.last_words}"
            failed = not_measured(progress.running or "", why, "failed")
            self.progress = replace(progress, trials=(*progress.trials, failed), running=None)
        has_more = self.progress.pending or (len(progress.measured) > 1 and not progress.together)
        return bool(has_more) and progress.running is not None and self._left_s > 0

    def _note(self, progress: Progress | None) -> None:
        self._since = self._since or time.monotonic()
        if progress is None:
            return
        self.progress = progress
        if (
            progress.report is not None
            and self._deadline == float("inf")
            and progress.running != "baseline"
        ):
            self._deadline = self._since + progress.job.compile_s + self._left_s
        if progress.running and (doing := progress.describe()) != self._shown:
            self._shown, left_s = doing, min(self._deadline - time.monotonic(), self._left_s)
            tell(f"keras-gpuwatch: {doing} ({max(left_s, 0):.0f} s left)")

    def _in_new_process(self, trial_id: str) -> Progress:
        """It cannot be done to a live model, so the script is run again as its line says."""
        progress, measured = self.progress, dict(self.progress.measured)
        assert progress.report is not None
        try:
            advice = propose(trial_id, progress.report)[0]
            policy = next((one.name for one in advice.changes if isinstance(one, Policy)), None)
            order = Order("verify", max(self._left_s, self._seconds / 4))
            hidden = {} if policy else {"CUDA_VISIBLE_DEVICES": "-1"}
            before = time_side(self._command, order, "the script")
            after = time_side(
                self._command, replace(order, policy=policy), "the changed script", hidden
            )
            result = speedup_of_epochs(before, after)
            why = (
                "Layers compute in 16 bits."
                if policy
                else "A CPU rounds otherwise, and was not compared."
            )
            note = (
                None
                if policy
                else f"So the GPU trains this {1 / result.value:.2g} times as fast as the CPU."
            )
            training = "different" if policy else "unknown"
            trial = Trial(trial_id, advice.text, result.outcome, *result, why, note, training, why)  # type: ignore[arg-type]
            measured[trial_id] = Measured(advice)
        except (Refused, CommandFailed) as why:
            text = str(why).rstrip(".")
            outcome = "skipped" if isinstance(why, Refused) else "failed"
            trial = not_measured(trial_id, f"{text[0].upper()}{text[1:]}.", outcome)  # type: ignore[arg-type]
        return replace(progress, trials=(*progress.trials, trial), measured=measured, running=None)
