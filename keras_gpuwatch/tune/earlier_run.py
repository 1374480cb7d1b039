"""What an earlier watched run of the script showed: the calls of each line, and their epochs."""

import contextlib
import os
import statistics
import sys
from collections.abc import Collection

from keras_gpuwatch import options
from keras_gpuwatch.record.account import Account
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store import files
from keras_gpuwatch.store.accounts import find_accounts, read_account
from keras_gpuwatch.store.reports import find_fits, list_fits, read_fit

_MOST_ACCOUNTS = _MOST_REPORTS = 50


class EarlierRun:
    """The latest run of this process's script under the flag. With none, it knows nothing."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}  # by place
        self._reports: list[Report] = []
        log_dir = options.resolve(options.Options()).log_dir or ""
        if files.is_remote(log_dir):  # the network is closed
            return
        with contextlib.suppress(OSError, ReportError):
            if account := _latest_account(log_dir):
                self.counts = {call.place: call.count for call in account.calls if not call.inside}
                listed = list_fits(find_fits(log_dir))
                ours = [
                    row for row in listed if row.report and row.report.fit_id in account.fit_ids
                ]
                self._reports = [read_fit(row.fit.paths) for row in ours[:_MOST_REPORTS]]

    def lines_after(self, reached: Collection[str]) -> tuple[str, ...]:
        """Return the lines that it first reached after all of these, if it had all of these."""
        places = list(self.counts)
        if not reached or any(place not in places for place in reached):
            return ()
        return tuple(places[max(map(places.index, reached)) + 1 :])

    def epochs(self, place: str, planned: int) -> int | None:
        """Return how many epochs the fits of that line ran, if they had planned as many."""
        ran = [
            report.time_detail.epochs
            for report in self._reports
            if report.complete
            and report.source.place == place
            and report.environment.settings.epochs == planned
        ]
        return round(statistics.fmean(ran)) if ran else None


def _latest_account(log_dir: str) -> Account | None:
    script = os.path.basename(sys.argv[0])
    accounts = map(read_account, find_accounts(log_dir)[:_MOST_ACCOUNTS])
    return next((account for account in accounts if account.script == script), None)
