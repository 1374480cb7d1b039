"""`verify`: is an edited script the same training, and how much sooner does it end?"""

import bisect
import functools
import time
from collections.abc import Collection, Sequence

from keras_gpuwatch.diagnosis.facts import listed
from keras_gpuwatch.record.trials import FitVerification, Verification
from keras_gpuwatch.tune.command import Command
from keras_gpuwatch.tune.compare import Result, compare
from keras_gpuwatch.tune.judge.script import Judgement, judge_script
from keras_gpuwatch.tune.measurement import LineCalls, Measurement
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.orders import Order
from keras_gpuwatch.tune.script_version import ScriptVersion


class Verifier:
    """Runs a script as it was and as edited. `judge` comes first, and then `time`.

    Args:
        seconds: After which no further run is begun. Each version runs once in any case.
        announced: The ids of the trials whose differences the user has accepted.
        is_warm: Whether the command has been run before this verification.
    """

    def __init__(
        self,
        command: Command,
        edit: Sequence[ChangedFile],
        seconds: float,
        announced: Collection[str] = (),
        is_warm: bool = False,
    ) -> None:
        self._command, self._edit, self._announced = command, tuple(edit), tuple(announced)
        self._deadline = time.monotonic() + seconds
        as_it_was = Order("measure", seconds, edit=self._edit, side="before")
        edited = Order("measure", seconds, edit=self._edit, side="after")
        self._before = ScriptVersion(command, "the script as it was", as_it_was)
        self._after = ScriptVersion(command, "the edited script", edited, following=self._before)
        self._is_warm = is_warm

    def judge(self) -> Judgement:
        """Observe each version once, which also gives the first pair of timings."""
        old, new = self._before.measure(observes=True), self._after.measure(observes=True)
        unreached = tuple(dict.fromkeys((*new.not_reached, *old.not_reached)))
        arguments = (self._edit, old.trace, new.trace, unreached, self._announced)
        self._judgement = judge_script(*arguments)
        after_led = False
        if self._judgement.may_be_chance:
            # The script may make other data or another model each time, whatever its seeds.
            old = self._before.measure(observes=True)
            self._judgement = judge_script(*arguments, again=old.trace)
            self._is_warm = after_led = True
        self._result = Result(()).with_pair(old, new, after_led)
        return self._judgement

    def time(self, least_pairs: int = 1) -> None:
        """Time more pairs, until the answer is clear or the time is up.

        The very first run may have read Python's files and the data from a cold disk. So it is
        timed again, always if it would make the edit look faster, and otherwise if there is time.
        """
        old, new = self._result.pairs[0]
        has_time = time.monotonic() + old.again_s < self._deadline
        looks_faster = self._result.speedup.outcome == "faster"
        if not self._is_warm and (has_time or looks_faster):
            self._result = Result(()).with_pair(self._before.measure(), new, after_led=True)
        self._result = compare(self._before, self._after, self._deadline, self._result, least_pairs)

    def verification(self) -> Verification:
        """Put the judgement and the timings so far into one record."""
        result, judgement = self._result, self._judgement
        old, new = result.pairs[0]
        before_s = after_s = None
        if result.is_of_whole_job:
            before_s, after_s = result.means(Measurement.seconds)
        notes = [note for call in (*old.calls, *new.calls) for note in call.notes]
        notes += filter(None, (not_reached_note(new) or not_reached_note(old),))
        return Verification(
            judgement.training,
            judgement.why,
            judgement.covered,
            before_s,
            after_s,
            *result.speedup,
            assumed=_assumed(result),
            notes=tuple(dict.fromkeys([*notes, *self._command.guard.notes()])),
            place=new.calls[0].place,
            fits=_fits(result, judgement),
            not_covered=judgement.not_covered,
            pays_from_epoch=_pays_from_epoch(result),
        )


def verify(command: Command, edit: Sequence[ChangedFile], seconds: float) -> Verification:
    """Judge an edit, and time it."""
    verifier = Verifier(command, edit, seconds)
    verifier.judge()
    verifier.time()
    return verifier.verification()


def not_reached_note(measurement: Measurement) -> str | None:
    """Name the Keras calls that a run did not get to, if there are any."""
    if not measurement.not_reached:
        return None
    places = listed(list(measurement.not_reached), len(measurement.not_reached))
    return (
        f"Further Keras calls at {places} were not reached, and may be missing from the times, "
        f"since {measurement.stopped_by}."
    )


def _fit_lines(measurement: Measurement) -> list[list[LineCalls]]:
    """Group the lines that fit by their place, which a helper's callers share."""
    by_place: dict[str, list[LineCalls]] = {}
    for line in measurement.lines():
        if line.first.kind == "fit":
            by_place.setdefault(line.first.place, []).append(line)
    return list(by_place.values())


def _in_fit_s(index: int, measurement: Measurement) -> float:
    """Return the time in the calls of a version's `index`th place that fits."""
    groups = _fit_lines(measurement)
    if index >= len(groups):
        return 0.0
    return sum(line.in_calls_s() for line in groups[index])


def _fits(result: Result, judgement: Judgement) -> tuple[FitVerification, ...]:
    """Give each place that fits its own result. Two versions' places are matched by their order."""
    fits = []
    for index, lines in enumerate(_fit_lines(result.pairs[0][1])):
        before_s = after_s = 0.0
        if result.is_of_whole_job:
            before_s, after_s = result.means(functools.partial(_in_fit_s, index))
        training = judgement.by_fit[index] if index < len(judgement.by_fit) else "unknown"
        place, calls = lines[0].first.place, sum(line.count for line in lines)
        fits.append(FitVerification(place, calls, before_s or None, after_s or None, training))
    return tuple(fits)


def _pays_from_epoch(result: Result) -> int | None:
    """Return the first epoch at which the fits may stop, and the edited job still end sooner."""
    epochs = [call.epochs for call in result.pairs[0][1].fits if call.may_stop_early]
    if not epochs or not result.is_of_whole_job or result.speedup.outcome != "faster":
        return None

    def pays(epoch: int) -> bool:
        before_s, after_s = result.means(lambda measurement: measurement.seconds(epoch))
        return after_s < before_s

    first = 1 + bisect.bisect_left(range(1, max(epochs) + 1), True, key=pays)
    return first if first <= max(epochs) else None


def _assumed(result: Result) -> tuple[str, ...]:
    """Say what the whole job's time takes for granted."""
    if not result.is_of_whole_job:
        return ("An epoch's length is not known, so the speed-up is that of the steps alone.",)
    calls = [call for measurement in result.pairs[0] for call in measurement.calls]
    assumed = []
    if any(call.watched_epochs not in (None, call.epochs) for call in calls):
        assumed.append("Each fit stops as early as it did in the last watched run.")
    elif not all(call.watched_epochs for call in calls if call.kind == "fit"):
        assumed.append("Each fit runs all of its planned epochs, with no early stopping.")
    if not all(call.time.ran_all for call in calls if call.time):
        assumed.append("The steps and epochs that were not run take as long as those that were.")
    if not all(call.time for call in calls):
        assumed.append("The later calls from one line take as long as those that were timed.")
    if len(result.pairs) == 1:
        assumed.append(
            "A run is good to about 5%, since there was time to measure each version only once."
        )
    return tuple(assumed)
