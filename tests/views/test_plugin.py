"""The tab's server side, without a browser."""

import json
import os
import re
import subprocess
import sys
import time
from datetime import datetime, timezone
from html import unescape
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from werkzeug.test import Client
from werkzeug.wrappers import Response

from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.views import plugin
from tests.support.viewing import made_report, store
from tests.support.waiting import within


class Tab:
    def __init__(self, logdir="logs", spec=""):
        context = SimpleNamespace(logdir=logdir, flags=SimpleNamespace(logdir_spec=spec))
        self.plugin = plugin.GPUWatchPlugin(context)

    def view(self, **query):
        client = Client(self.plugin.get_plugin_apps()["/view"], Response)
        return json.loads(client.get(query_string=query).get_data())

    def labels(self):
        return [label for _, label in self.view()["runs"]]


def test_loading_the_plugin_loads_no_framework_and_no_chart_library():
    code = "import sys, keras_gpuwatch.views.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "keras", "pygal", "tensorflow", "torch"} & set(loaded)


def test_the_tab_is_inactive_and_helpful_until_a_report_appears():
    tab = Tab()
    assert "KERAS_GPUWATCH=1" in tab.view()["html"]
    assert not tab.plugin.is_active()
    store("logs/gpuwatch/1-a", made_report())
    assert within(5, tab.plugin.is_active)


def on_day(day, **changes):
    return made_report(started_at=f"2025-01-{day:02}T12:00:00+00:00", **changes)


def test_the_newest_fit_is_shown_whatever_its_folder_is_called():
    store("logs/1-a", on_day(1, model_name="first"))
    store("logs/2-b", on_day(2, model_name="other"))
    store("logs/1-a", on_day(3, model_name="newest"), number=2)
    store("logs/1-a", on_day(4, model_name="later", kind="predict"), number=3)
    tab = Tab()
    answer = tab.view()
    assert tab.labels() == ["1-a", "2-b"]
    assert "newest" in answer["html"]
    assert "first" in tab.view(show=answer["fits"][-1][0])["html"]
    assert "other" in tab.view(show=answer["runs"][1][0])["html"]


def test_a_fit_that_is_deleted_while_shown_leaves_a_notice():
    store("logs/1-a", on_day(1))
    newest = store("logs/2-b", on_day(2))
    tab = Tab()
    key = tab.view()["fit"]
    newest.unlink()
    assert within(5, lambda: "no longer in the log folder" in tab.view(show=key)["html"])


def test_a_view_is_sent_again_only_when_it_changed():
    store("logs/run", made_report(complete=False))
    tab = Tab()
    version = tab.view()["version"]
    assert "html" not in tab.view(seen=version)
    store("logs/run", made_report(complete=False, steps=101))
    assert "101 steps" in tab.view(seen=version)["html"]


def test_the_files_age_tells_running_from_ended_early():
    path = store(
        "logs/run", made_report(complete=False, started_at=datetime.now(timezone.utc).isoformat())
    )
    tab = Tab()
    assert ">Running<" in tab.view()["html"]
    os.utime(path, (time.time() - 600,) * 2)
    assert ">Ended early" in tab.view()["html"]


def test_a_fit_that_raised_has_ended_early_at_once():
    now = datetime.now(timezone.utc).isoformat()
    changes = {"verdict": "compute_bound", "findings": (), "ended_by": "KeyError"}
    store("logs/run", made_report(complete=False, ended_early=True, started_at=now, **changes))
    html = Tab().view()["html"]
    assert ">Ended early" in html
    assert "with KeyError" in html
    assert "Nothing stands out" not in html


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(made_report().to_dict())[:500], "truncated"),
        ('{"accuracy": 0.9}', "not a keras-gpuwatch report"),
        ('{"format_version": 99}', "upgrade keras-gpuwatch"),
        ('{"format_version": 1, "steps": "<b>"}', "&lt;b&gt;"),
        (json.dumps(made_report(steps=10**400).to_dict()), "report.steps"),
    ],
    ids=["truncated", "foreign", "newer", "mistyped", "absurd"],
)
def test_a_bad_report_takes_no_other_run_down(content, message):
    store("logs/1-good", made_report())
    store("logs/2-bad", made_report()).write_text(content)
    tab = Tab()
    good, bad = tab.view(show="all")["rows"]
    assert "unreadable" in [text for text, *_ in bad["cells"]]
    html = tab.view(show=bad["key"])["html"]
    assert message in html
    assert os.getcwd() not in html
    assert "starved for input" in tab.view(show=good["key"])["html"]


def test_nothing_outside_the_log_folder_is_served():
    secret = store("private", made_report(model_name="secret")).resolve()
    store("logs/run", made_report())
    try:
        Path("logs/run/report-0002.json").symlink_to(secret)
        Path("logs/linked").symlink_to(secret.parent, target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot make links")
    tab = Tab()
    assert tab.labels() == ["run"]
    for show in ("", "../private", str(secret), "linked", tab.view()["run"] + ".2"):
        assert "secret" not in tab.view(show=show)["html"]


def test_workers_are_one_run():
    for worker in (0, 1):
        store(f"logs/run/worker-{worker}", made_report(worker=worker))
    assert Tab().labels() == ["run"]
    assert ">Workers</h2>" in Tab().view()["html"]
    assert Tab("logs/run/worker-1").labels() == ["run"]


def test_logdir_spec():
    store("one/1-a", made_report())
    store("two/2-b", made_report())
    assert Tab("", "named:one,two").labels() == ["named/1-a", "two/2-b"]


@pytest.mark.parametrize(
    ("logdir", "expected"),
    [("logs", Path("é &#", "worker-0", "session")), ("logs/é &#/worker-0", "session")],
)
def test_a_capture_is_linked_where_it_lies_now(logdir, expected, monkeypatch):
    monkeypatch.setattr(plugin, "find_spec", lambda name: True)
    capture = Capture(10, 14, r"C:\elsewhere\plugins\profile\session")
    path = store("logs/é &#/worker-0", made_report(captures=(capture,)))
    (path.parent / "plugins/profile/session").mkdir(parents=True)
    (link,) = re.findall(r'href="([^"]*)"', Tab(logdir).view()["html"])
    assert parse_qs(urlsplit(unescape(link)).query)["run"] == [str(expected)]


def test_each_workers_capture_is_linked_in_its_own_folder(monkeypatch):
    monkeypatch.setattr(plugin, "find_spec", lambda name: True)
    for worker in (0, 1):
        capture = Capture(10, 14, f"/elsewhere/run/worker-{worker}/plugins/profile/session")
        path = store(f"logs/run/worker-{worker}", made_report(captures=(capture,), worker=worker))
        (path.parent / "plugins/profile/session").mkdir(parents=True)
    links = re.findall(r'href="([^"]*)"', Tab().view()["html"])
    runs = [Path(parse_qs(urlsplit(unescape(link)).query)["run"][0]) for link in links]
    assert runs == [Path("run/worker-0/session"), Path("run/worker-1/session")]


def test_a_capture_that_cannot_be_opened_says_why(monkeypatch):
    monkeypatch.setattr(plugin, "find_spec", lambda name: None)
    captures = (Capture(1, 2, "here"), Capture(3, 4, "deleted"), Capture(5, 6, "here", "torch"))
    path = store("logs/run", made_report(captures=captures))
    (path.parent / "plugins/profile/here").mkdir(parents=True)
    html = Tab().view()["html"]
    assert "href" not in html
    for reason in ("keras-gpuwatch[profile]", "not in this log folder", "cannot read torch"):
        assert reason in html
