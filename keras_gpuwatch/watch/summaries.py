"""Decides which calls get a summary, and when.

A call with a callback of ours gets one at once. Under the flag, only the first call from a site
does. If that is a short one in a loop, its summary is held back until it is known whether the calls
are many, in which case they get a summary together.
"""

import functools
from collections.abc import Callable

from keras_gpuwatch.console import Console, notebook
from keras_gpuwatch.diagnosis.thresholds import MANY_CALLS, WARNING_SHARE
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store.folder import ReportFile
from keras_gpuwatch.system.background import in_forked_child
from keras_gpuwatch.views import terminal
from keras_gpuwatch.watch import short_calls
from keras_gpuwatch.watch.call_sites import CallSite, sites
from keras_gpuwatch.watch.plan import Plan
from keras_gpuwatch.watch.short_calls import ShortCalls
from keras_gpuwatch.watch.short_calls_report import ShortCallsReport


class Summaries:
    def __init__(self) -> None:
        self._follows_cells = False
        self.restart()

    def restart(self) -> None:
        self.shown_findings: set[tuple[str, object]] = set()  # by id and place
        self._short_calls = ShortCallsReport()
        # Each loop whose first summary is held back, with the function that prints that.
        self._held: list[tuple[ShortCalls, Callable[[], None]]] = []
        self._has_shown_fit = False

    def announce(
        self,
        report: Report,
        plan: Plan,
        console: Console,
        site: CallSite,
        short: ShortCalls | None,
        files: list[ReportFile],
    ) -> None:
        """Print a completed call's summary now, later or not at all.

        Args:
            short: The short calls that this one has joined.
            files: Its report files.
        """
        many = short.figures() if short else ()
        if short and plan.implicit and not short.is_folded:
            short.files += files
            if many:
                self._fold(short, site, report, plan)
        if not plan.summary or (many and (plan.implicit or many[0].count > MANY_CALLS)):
            return
        if plan.implicit and (site.has_summary or console.is_held):
            return
        site.has_summary = True
        site.alerts.update(finding.id for finding in report.findings)
        show = functools.partial(self._show, report, console, site, plan.implicit)
        if short and plan.implicit and site.is_in_loop():
            self._held.append((short, show))
            self._follow_cells()
        else:
            self._show_held()
            show()

    def close(self, *_: object) -> None:
        """Print what is owed."""
        with Console().guard("The summary"):
            self._show_held()
            self._short_calls.close()

    def end(self) -> None:
        """Print and write what is owed, and treat every later call as the first of its kind."""
        self.close()
        self._short_calls.stop()
        self.restart()
        short_calls.forget_all()
        for site in sites():
            site.has_summary = False
            site.alerts.clear()

    def _fold(self, short: ShortCalls, site: CallSite, last: Report, plan: Plan) -> None:
        """Move a loop's calls into the shared report, and drop the summary of its first."""
        self._held = [(loop, show) for loop, show in self._held if loop is not short]
        self._short_calls.add(short, last, plan)
        short.fold(site, self._short_calls.note_news)
        self._follow_cells()

    def _show(self, report: Report, console: Console, site: CallSite, implicit: bool) -> None:
        """Print a summary, or at most one line for an unasked call that follows a fit."""
        if implicit and report.kind != "fit" and self._has_shown_fit:  # a summary would bury that
            all_s = sum(other.ledger.total_s for other in sites())
            is_much = max(site.ledger.total_s, report.time_s.total) >= WARNING_SHARE * all_s
            if is_much and (line := terminal.one_line(report)):
                console.print(line)
            return
        console.print("\n" + terminal.summary(report))
        self._has_shown_fit |= report.kind == "fit"
        shown = terminal.findings_shown(report)
        self.shown_findings.update((finding.id, finding.evidence.get("place")) for finding in shown)

    def _show_held(self) -> None:
        while self._held:
            _, show = self._held.pop(0)
            show()

    def _follow_cells(self) -> None:
        """In a notebook, print what is owed after each cell."""
        if not self._follows_cells and (shell := notebook()) is not None:
            self._follows_cells = True
            shell.events.register("post_run_cell", self.close)


summaries = Summaries()
in_forked_child(summaries.restart)
