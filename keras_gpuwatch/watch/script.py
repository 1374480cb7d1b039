"""The account that a script under the flag ends with."""

import atexit
import os
import sys
import time
from datetime import datetime, timedelta, timezone

from keras_gpuwatch import options
from keras_gpuwatch.console import LOADED_AT, Console, notebook
from keras_gpuwatch.record.account import Account
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.store.accounts import write_account
from keras_gpuwatch.system.background import in_forked_child
from keras_gpuwatch.views import account as account_words
from keras_gpuwatch.views import terminal
from keras_gpuwatch.watch.call_sites import CallSite, by_line, sites
from keras_gpuwatch.watch.summaries import summaries

_MOST_FIT_IDS = 10_000


class ScriptClock:
    """Times the calls that are made from call sites, and the time that is in none of them."""

    def __init__(self, started: float) -> None:
        self.restart(started)

    def restart(self, started: float) -> None:
        self._started = self._idle_since = started
        self._before_s: float | None = None
        self._between_s = 0.0
        self._open: list[None] = []  # an item for each call in progress
        self._fit_ids: list[str] = []
        self._log_dir: str | None = None
        self._verbose = False

    def begin_call(self, site: CallSite) -> float:
        """Count a call, and return the time for `end_call`."""
        now = time.perf_counter()
        if self._before_s is None:
            self._before_s = now - self._started
        elif not self._open:
            self._between_s += now - self._idle_since
        self._open.append(None)
        site.ledger.add(count=1)
        return now

    def end_call(self, site: CallSite, began: float) -> float:
        """Add a call's time to its site's, and return that time."""
        now = self._idle_since = time.perf_counter()
        del self._open[-1:]
        site.ledger.add(total_s=now - began)
        return now - began

    def add_report(self, report: Report, verbose: bool) -> None:
        self._log_dir = self._log_dir or report.environment.settings.log_dir
        self._verbose |= verbose
        if report.run_dir is not None and len(self._fit_ids) < _MOST_FIT_IDS:
            self._fit_ids.append(report.fit_id)

    def account(self) -> Account:
        now = time.perf_counter()
        started_at = datetime.now(timezone.utc) - timedelta(seconds=now - self._started)
        return Account(
            script=os.path.basename(sys.argv[0] if sys.argv else "") or "python",
            started_at=started_at.isoformat(timespec="microseconds"),
            total_s=now - self._started,
            before_s=self._before_s or 0.0,
            between_s=self._between_s,
            after_s=0.0 if self._open else now - self._idle_since,
            calls=by_line([site.totals() for site in sites()]),
            fit_ids=tuple(self._fit_ids),
        )

    def end(self) -> None:
        """Print and write the account.

        Calls too small to leave a report leave no account either, unless it has a finding.
        """
        console = Console(self._verbose)
        with console.guard("The script's account"):
            if not options.flag() or self._log_dir is None or notebook() is not None:
                return
            account = self.account()
            if account.fit_ids or account_words.findings(account):
                console.print("\n" + terminal.script_account(account, summaries.shown_findings))
                write_account(self._log_dir, account)


script = ScriptClock(LOADED_AT)
in_forked_child(lambda: script.restart(time.perf_counter()))


@atexit.register
def _end_script() -> None:
    summaries.close()
    script.end()
