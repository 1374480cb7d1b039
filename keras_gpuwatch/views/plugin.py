"""The GPUWatch tab in TensorBoard. It reads reports, not event files, whose points are sampled."""

import functools
import hashlib
import os
import re
import time
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlencode

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from keras_gpuwatch.console import logger
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.store import files
from keras_gpuwatch.store.reports import StoredFit, read_fit
from keras_gpuwatch.views.catalog import Catalog, Run, log_folders, relative
from keras_gpuwatch.views.markup import prose, tag

RUNNING_WITHIN_S = 60  # a running fit replaces its report every few seconds
REMOTE_REREAD_S = 10


class GPUWatchPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """Found by TensorBoard through the `tensorboard_plugins` entry point."""

    plugin_name = "gpuwatch"

    def __init__(self, context: Any) -> None:
        spec = getattr(context.flags, "logdir_spec", None)
        self._catalog = Catalog(log_folders(context.logdir or "", spec or ""))
        self._by_spec = not context.logdir

    def is_active(self) -> bool:
        return bool(self._catalog.runs(wait_s=0.5))

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="GPUWatch")

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {
            "/index.js": functools.partial(_static, "index.js", "text/javascript"),
            "/view.css": functools.partial(_static, "view.css", "text/css"),
            "/view": self._view,
        }
        return {path: wrappers.Request.application(route) for path, route in routes.items()}

    def _view(self, request: Any) -> Any:
        """Answer with the choices and the chosen fit. An empty or unknown choice is the latest."""
        # Every TensorBoard loads this module at its start, so the renderer waits for a first use.
        from keras_gpuwatch.views.html import message_html

        runs = self._catalog.runs(wait_s=1.0)
        answer: dict[str, Any] = {"runs": [], "run": None, "fits": [], "fit": None}
        if runs is None:
            html: str = message_html("Searching the log folder for watched fits")
        elif not runs:
            html = message_html(
                "No watched fit in this log folder yet",
                "Run your script with `KERAS_GPUWATCH=1`, or pass "
                '`callbacks=[keras_gpuwatch.GPUWatch(log_dir="logs")]` to `model.fit`.',
                "Give TensorBoard the same folder: `tensorboard --logdir logs`. "
                "A fit shows here a few seconds after it starts.",
                "For something to look at now, run `keras-gpuwatch demo --log-dir logs`.",
            )
        else:
            run = next((run for run in runs if run.key == request.args.get("run")), runs[0])
            fits = {str(fit.number): fit for fit in reversed(run.fits)}
            fit = fits.get(request.args.get("fit"), run.fits[-1])
            answer = {
                "runs": [(run.key, run.label) for run in runs],
                "run": run.key,
                "fits": [(number, number) for number in fits],
                "fit": str(fit.number),
            }
            html = _render(run, fit, self._by_spec, *_freshness(fit))
        version = hashlib.sha256(html.encode()).hexdigest()[:16]
        unchanged = version == request.args.get("seen")
        answer.update(version=version, html=None if unchanged else str(html))
        return http_util.Respond(request, answer, "application/json")


def _static(name: str, content_type: str, request: Any) -> Any:
    from keras_gpuwatch.views.html import static_text

    return http_util.Respond(request, static_text(name), content_type)


def _freshness(fit: StoredFit) -> tuple[str, object]:
    """Return what to call the fit if it is incomplete, and a stamp that changes with its files."""
    if not files.is_remote(fit.run_dir):
        try:
            stats = [os.stat(path) for path in fit.paths]
        except OSError:
            pass
        else:
            recent = time.time() - max(stat.st_mtime for stat in stats) < RUNNING_WITHIN_S
            stamp = tuple((stat.st_mtime_ns, stat.st_size, stat.st_ino) for stat in stats)
            return "Running" if recent else "Ended early", stamp
    return "Incomplete: still running, or ended early", time.monotonic() // REMOTE_REREAD_S


@functools.lru_cache(maxsize=8)
def _render(run: Run, fit: StoredFit, by_spec: bool, incomplete: str, stamp: object) -> str:
    """`stamp` is only a key of the cache."""
    from keras_gpuwatch.views.html import message_html, view_html

    try:
        report = read_fit(fit.paths)
        return view_html(report, incomplete, functools.partial(_locate, run, fit, by_spec))
    except ReportError as error:
        problem = str(error).replace(files.join(run.root, ""), "")
    except (ArithmeticError, ValueError) as error:
        logger.debug("cannot draw %s", fit.paths, exc_info=error)
        problem = "it holds figures that no fit could have"
    return message_html(
        "This fit's report cannot be shown",
        f"{problem[0].upper()}{problem[1:]}.",
        "Other runs and fits are not affected: choose one above.",
    )


def _locate(run: Run, fit: StoredFit, by_spec: bool, capture: Capture) -> str:
    """Link to the capture where it lies now: `capture.path` may be from another machine."""
    folders = [files.split(path)[0] for path in fit.paths]
    *parents, session = re.split(r"[/\\]", capture.path.rstrip("/\\"))
    # Above plugins/profile is the worker's folder, if there are several.
    taken_in = parents[-3] if len(parents) > 2 else None
    folder = next((f for f in folders if files.split(f)[1] == taken_in), folders[0])
    if capture.profiler == "torch":
        return prose(f"The Profile tab cannot read torch's captures. See `{capture.path}`.")
    try:
        present = session in files.names_in(files.join(folder, "plugins", "profile"))
    except OSError:
        present = False
    if not present:
        return "Its files are not in this log folder."
    if not (find_spec("xprof") or find_spec("tensorboard_plugin_profile")):
        return prose('To open it, `pip install "keras-gpuwatch[profile]"` and restart TensorBoard.')
    if by_spec:
        return prose("To open it, start TensorBoard with `--logdir`, which the Profile tab needs.")
    name = "/".join(filter(None, [relative(folder, run.root), session])).replace("/", os.sep)
    if files.is_remote(folder):
        name = name.replace(os.sep, "/")
    query = urlencode({"run": name, "tag": "overview_page"}, errors="replace")
    # The tab's frame is at data/plugin/gpuwatch/ under whatever prefix TensorBoard has.
    return tag("a", "Open in the Profile tab", href=f"../../../?{query}#profile", target="_blank")
