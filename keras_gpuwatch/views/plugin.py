"""The GPUWatch tab in TensorBoard. It reads reports, not event files, whose points are sampled."""

import functools
import hashlib
import os
import re
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlencode

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.store import files
from keras_gpuwatch.store.accounts import account_of, accounts_beside
from keras_gpuwatch.store.reports import read_fit, stamp
from keras_gpuwatch.views import html, overview
from keras_gpuwatch.views.blocks import Row, note
from keras_gpuwatch.views.catalog import Catalog, Entry, is_inside, log_folders, relative
from keras_gpuwatch.views.compare import comparison
from keras_gpuwatch.views.comparing import compare
from keras_gpuwatch.views.conclusions import conclude
from keras_gpuwatch.views.drawing import drawing
from keras_gpuwatch.views.page import message_html, view_html
from keras_gpuwatch.views.state import state_of

_SCRIPTS = ("index.js", "address.js", "overview.js", "update.js")


class GPUWatchPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """Found by TensorBoard through the `tensorboard_plugins` entry point."""

    plugin_name = "gpuwatch"

    def __init__(self, context: Any) -> None:
        spec = getattr(context.flags, "logdir_spec", None)
        self._catalog = Catalog(log_folders(context.logdir or "", spec or ""))
        self._by_spec = not context.logdir

    def is_active(self) -> bool:
        return bool(self._catalog.entries(wait_s=0.5)) or self._catalog.has_fits

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="GPUWatch")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Any] = {"/view": self._view}
        routes["/view.css"] = functools.partial(_static, "view.css", "text/css")
        for name in _SCRIPTS:
            routes[f"/{name}"] = functools.partial(_static, name, "text/javascript")
        return {path: wrappers.Request.application(route) for path, route in routes.items()}

    def _view(self, request: Any) -> Any:
        """Answer with the choices, and with what the parameter `show` names.

        That is nothing for the latest fit, "all", a run's key for its latest fit, a fit's key, or
        two of those with a comma between.
        """
        entries = self._catalog.entries(wait_s=1.0)
        wanted = request.args.get("show", "")
        answer: dict[str, Any] = {"run": "", "fits": [], "fit": "", "searching": entries is None}
        if newest := _find(entries or [], ""):
            answer["newest"] = newest.key, newest.name
        if not entries:
            content: dict[str, Any] = {"html": _nothing_yet(entries is None, wanted)}
        elif wanted == "all":
            content = {"header": overview.HEADER, "rows": [_row(entry) for entry in entries]}
        else:
            chosen = [_find(entries, key) for key in wanted.split(",")[:2]]
            content = {"html": self._html_of(chosen)}
            if len(chosen) == 1 and (shown := chosen[0]):
                of_its_run = (entry for entry in entries if entry.label == shown.label)
                fits = [(entry.key, str(entry.fit.number)) for entry in of_its_run]
                answer.update(run=shown.run_key, fits=fits, fit=shown.key)
        answer["runs"] = list({entry.run_key: entry.label for entry in entries or ()}.items())
        version = hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
        answer["version"] = version
        if version != request.args.get("seen"):
            answer.update(content)
        return http_util.Respond(request, answer, "application/json")

    def _html_of(self, chosen: list[Entry | None]) -> str:
        found = tuple(filter(None, chosen))
        if len(found) < len(chosen):
            return _gone()
        stamps = tuple(stamp(entry.fit) for entry in found)
        phases = tuple(map(_phase, found))
        return _render(found, self._by_spec, _accounts(found[0]), (stamps, phases))


def _find(entries: list[Entry], key: str) -> Entry | None:
    """Return the latest entry that `key` names. A fit comes before any other kind of call."""
    found = [entry for entry in entries if key in ("", entry.key, entry.run_key)]
    fits = (entry for entry in found if entry.listed.report and entry.listed.report.kind == "fit")
    return next(fits, found[0] if found else None)


def _phase(entry: Entry) -> str | None:
    report = entry.listed.report
    return state_of(report, entry.fit.paths).phase if report else None


def _accounts(entry: Entry) -> tuple[str, ...]:
    """Return the account files beside a fit, without any that lie outside its log folder."""
    return tuple(
        path
        for path in accounts_beside(entry.fit.run_dir)
        if path.startswith(files.join(entry.root, ""))
        and is_inside(path, entry.root)
        and is_inside(files.split(path)[0], entry.root)
    )


def _row(entry: Entry) -> dict[str, Any]:
    return {"key": entry.key, "cells": overview.cells(entry.listed, entry.label, entry.turn)}


def _gone() -> str:
    return message_html(
        "This fit is no longer in the log folder",
        "It was deleted or moved, or the link is for another folder. Choose another above.",
    )


def _nothing_yet(searching: bool, wanted: str) -> str:
    if searching:
        return message_html("Searching the log folder for watched fits")
    if wanted not in ("", "all"):
        return _gone()
    return message_html(
        "No watched fit in this log folder yet",
        "Run your script with `KERAS_GPUWATCH=1`, or pass "
        '`callbacks=[keras_gpuwatch.GPUWatch(log_dir="logs")]` to `model.fit`.',
        "Give TensorBoard the same folder: `tensorboard --logdir logs`. "
        "A fit shows here a few seconds after it starts.",
        "For something to look at now, run `keras-gpuwatch demo --log-dir logs`.",
    )


def _static(name: str, content_type: str, request: Any) -> Any:
    return http_util.Respond(request, html.static_text(name), content_type)


@functools.lru_cache(maxsize=8)
def _render(entries: tuple[Entry, ...], by_spec: bool, accounts: tuple[str, ...], _: object) -> str:
    """Return the view of one fit, or the comparison of two. The last argument ages the cache."""
    first = entries[0]
    try:
        with drawing():
            if len(entries) > 1:
                return _comparison(entries)
            report = read_fit(first.fit.paths)
            state = state_of(report, first.fit.paths)
            account = account_of(report.fit_id, list(accounts))
            locate = functools.partial(_locate, first, by_spec)
            return view_html(report, state, locate, first.name, account)
    except ReportError as error:
        problem = str(error).replace(files.join(first.root, ""), "")
    return message_html(
        "This fit's report cannot be shown",
        f"{problem[0].upper()}{problem[1:]}.",
        "Other runs and fits are not affected: choose one above.",
    )


def _comparison(entries: tuple[Entry, ...]) -> str:
    sides = []
    for entry in entries:
        report = read_fit(entry.fit.paths)
        sides.append(conclude(report, state_of(report, entry.fit.paths)))
    before, after = sides
    runs = [entry.label for entry in entries]
    full_names = [entry.name for entry in entries]
    names = overview.pair_names(runs, full_names)
    return html.render(comparison(before, after, names, compare(before.report, after.report)))


def _locate(entry: Entry, by_spec: bool, capture: Capture) -> Row:
    """Link to the capture where it lies now: `capture.path` may be from another machine."""
    folders = [files.split(path)[0] for path in entry.fit.paths]
    *parents, session = re.split(r"[/\\]", capture.path.rstrip("/\\"))
    # Above plugins/profile is the worker's folder, if there are several.
    taken_in = parents[-3] if len(parents) > 2 else None
    folder = next((path for path in folders if files.split(path)[1] == taken_in), folders[0])
    if capture.profiler == "torch":
        return note(f"The Profile tab cannot read torch's captures. See `{capture.path}`.")
    try:
        present = session in files.names_in(files.join(folder, "plugins", "profile"))
    except OSError:
        present = False
    if not present:
        return note("Its files are not in this log folder.")
    if not (find_spec("xprof") or find_spec("tensorboard_plugin_profile")):
        return note('To open it, `pip install "keras-gpuwatch[profile]"` and restart TensorBoard.')
    if by_spec:
        return note("To open it, start TensorBoard with `--logdir`, which the Profile tab needs.")
    name = "/".join(filter(None, [relative(folder, entry.root), session])).replace("/", os.sep)
    if files.is_remote(folder):
        name = name.replace(os.sep, "/")
    query = urlencode({"run": name, "tag": "overview_page"}, errors="replace")
    # The tab's frame is at data/plugin/gpuwatch/ under whatever prefix TensorBoard has.
    return Row("", "Open in the Profile tab", link=f"../../../?{query}#profile")
