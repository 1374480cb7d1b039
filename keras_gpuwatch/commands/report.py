"""`keras-gpuwatch report`."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from keras_gpuwatch.commands.cli import Refusal
from keras_gpuwatch.console import printable, show
from keras_gpuwatch.store import files
from keras_gpuwatch.store.accounts import account_of, accounts_beside
from keras_gpuwatch.store.reports import Listed, fits_under, list_fits, open_latest
from keras_gpuwatch.views import overview, terminal, text
from keras_gpuwatch.views.account import keys
from keras_gpuwatch.views.catalog import relative
from keras_gpuwatch.views.conclusions import conclude
from keras_gpuwatch.views.drawing import drawing
from keras_gpuwatch.views.page import page_html
from keras_gpuwatch.views.state import state_of


def run(arguments: Namespace) -> int:
    """Show the latest fit, or list them all."""
    with drawing():
        if arguments.all:
            _list_all(arguments)
        else:
            _show_latest(arguments)
    return 0


def write_page(file: str, page: str) -> None:
    Path(file).expanduser().write_text(page, encoding="utf-8", errors="replace")


def _show_latest(arguments: Namespace) -> None:
    fit, report = open_latest(arguments.dir)
    state = state_of(report, fit.paths)
    account = account_of(report.fit_id, accounts_beside(fit.run_dir))
    if arguments.html:
        write_page(arguments.html, page_html(report, fit.name, state, account))
    if arguments.json:
        show(json.dumps(report.to_dict(), indent=2))
    elif arguments.html:
        show(printable(f"Wrote {arguments.html}: {fit.name}"))
    else:
        # The logs may have moved since the fit.
        folder = files.resolve(arguments.dir)
        if folder.endswith(".json"):
            folder = files.split(folder)[0]
        settings = replace(report.environment.settings, log_dir=folder)
        report = replace(report, environment=replace(report.environment, settings=settings))
        show(terminal.summary(report, every_finding=True, state=state))
        if account:
            show("\n" + terminal.script_account(account, keys(report.findings)))


def _list_all(arguments: Namespace) -> None:
    if arguments.html:
        raise Refusal("--html writes one fit, so it does not go with --all.")
    root = files.resolve(arguments.dir)
    rows = list_fits(fits_under(arguments.dir))
    runs = [relative(row.fit.run_dir, root) or files.split(row.fit.run_dir)[1] for row in rows]
    if arguments.json:
        show(json.dumps(list(map(_as_json, rows, runs)), indent=2))
    else:
        show(text.render([overview.table(rows, runs)]))


def _as_json(row: Listed, run: str) -> dict[str, object]:
    """Return one fit's entry in `report --all --json`."""
    named = {"run": run, "fit": row.fit.number}
    report = row.report
    if report is None:
        return {**named, "problem": row.problem}
    found = conclude(report, state_of(report, row.fit.paths))
    return {
        **named,
        **{key: getattr(report, key) for key in ("kind", "started_at", "complete", "verdict")},
        "device": report.devices.summary,
        "first_finding": found.first.id if found.first else None,
        "state": found.state.phase.lower().replace(" ", "_"),
        "last_step_at": report.last_step_at,
        "samples_per_s": report.samples_per_s,
        "duration_s": report.time_s.total,
    }
