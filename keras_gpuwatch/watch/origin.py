"""One watched call among the process's others: where it comes from, and what they add to it."""

from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from keras_gpuwatch.backends.keras.call import weight_shapes
from keras_gpuwatch.backends.places import users_frame
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.per_model import weakly
from keras_gpuwatch.record.account import CallTotals
from keras_gpuwatch.record.report import CallKind, Report
from keras_gpuwatch.store.folder import ReportFile
from keras_gpuwatch.watch.call_sites import CallSite, by_line, site_of, sites
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.recorder import Recorder
from keras_gpuwatch.watch.script import script
from keras_gpuwatch.watch.short_calls import SHORT_S, ShortCalls, short_calls_of
from keras_gpuwatch.watch.summaries import summaries


class CallOrigin:
    """Adds a call to its site's and its script's sums, and tells its report of the other calls.

    Made on the training thread, while the call is on its stack.

    Args:
        kind: None for a hand-written loop.
        model: The model, where the call is Keras's own and so may be one of many short ones.
        called: The site and the time, where the flag saw the call and times it.
    """

    def __init__(
        self,
        kind: CallKind | None,
        frame: FrameType,
        model: Any = None,
        called: tuple[CallSite, float] | None = None,
    ) -> None:
        frame = users_frame(frame)
        self.site = called[0] if called else site_of(kind or "loop", frame)
        self._short: ShortCalls | None = None
        if kind and model is not None:
            self._short = short_calls_of(model, kind, frame)
        self._is_timed = called is not None
        self._began = 0.0
        self._is_short = False  # known at its end
        self._earlier = {inner: replace(inner.ledger) for inner in self._inner_sites()}
        self._model: Callable[[], Any] = lambda: None
        self._shapes: int | None = None
        self._compiled_again: CallTotals | None = None

    def begin(self) -> None:
        if not self._is_timed:
            self._began = script.begin_call(self.site)

    def end(self) -> None:
        if not self._is_timed:
            script.end_call(self.site, self._began)

    def note_model(self, model: Any) -> None:
        """Note the shapes of the model's weights, once it is built."""
        if self.site.kind != "loop":
            self._model = weakly(model)
            self._shapes = weight_shapes(model)

    def may_be_folded(self, age_s: float) -> bool:
        """Whether a call of this age may yet prove one of many that leave no report each."""
        return self._short is not None and self._short.is_folded and age_s < SHORT_S

    def follows_short_calls(self) -> bool:
        """Whether this is a later call of a loop whose calls have been short so far."""
        earlier = self.site.ledger.count - 1
        return earlier > 0 and self.site.ledger.total_s / earlier < SHORT_S

    def of_calls(self) -> dict[str, Any]:
        """The fields of the call's report that tell of other calls."""
        inner = [site.totals(self._earlier.get(site)) for site in self._inner_sites()]
        return {
            "calls": self._short.figures() if self._short and self._is_short else (),
            "call_site": self._compiled_again,
            "inner_calls": by_line([totals for totals in inner if totals.count]),
        }

    def add_report(self, report: Report, plan: Plan, console: Console, recorder: Recorder) -> bool:
        """Add the finished call to the others. Return whether `of_calls` now has more to tell."""
        site = self.site
        shapes = self._shapes if recorder.began_by_compiling else None
        script.add_report(report, console.verbose and plan.summary)
        compiled_again = site.add_report(report, self._model(), shapes)
        # A callback may be meant for one call, which a library such as a test runner repeats.
        if compiled_again and (plan.implicit or site.is_in_loop()):
            self._compiled_again = site.totals()
        if report.complete and self._short is not None:
            self._is_short = self._short.add_watched(report, recorder.steps_s)
        return bool(self._compiled_again or self.of_calls()["calls"])

    def announce(
        self, report: Report, plan: Plan, console: Console, files: list[ReportFile]
    ) -> None:
        short = self._short if self._is_short else None
        summaries.announce(report, plan, console, self.site, short, files)

    def _inner_sites(self) -> list[CallSite]:
        return [site for site in sites() if site.inside is self.site]
