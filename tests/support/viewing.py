"""Constructed reports, a real TensorBoard on loopback, and a browser that can reach only that."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urljoin

import psutil

from keras_gpuwatch.record.devices import Devices, Gpu, LayerPlacement, Placement, Stat
from keras_gpuwatch.record.report import Environment, Finding, Report, Settings
from keras_gpuwatch.record.timing import FitSeconds, StepMs, StepSpan, TimeDetail
from keras_gpuwatch.record.trials import Baseline, SlowLine, Trial, Trials, Verification
from keras_gpuwatch.store.reports import report_name

HOSTILE = '<img src="/planted" onerror="document.title=1">&amp;</svg>\x1b[2J'
STEP = StepMs(40.0, 30.0, 9.0, 1.0)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def windows(count=20, size=5, readings=lambda index: {}):
    return tuple(
        StepSpan(
            first_step=index * size + 1,
            last_step=(index + 1) * size,
            steps=size,
            start_s=index * size * 0.04,
            mean_ms=STEP,
            max_ms=STEP,
            slowest_step=index * size + 1,
            readings=readings(index),
        )
        for index in range(count)
    )


def made_report(**changes):
    """An input-bound fit of 100 steps on the CPU."""
    report = Report(
        fit_id="20250101-120000-made/1",
        started_at="2025-01-01T12:00:00+00:00",
        model_name="made",
        complete=True,
        verdict="input_bound",
        steps=100,
        samples_per_s=800.0,
        step_ms=STEP,
        input_wait_share=0.75,
        time_s=FitSeconds(5.0, 0.8, 0.0, 3.0, 0.9, 0.05, 0.0, 0.05, 0.2),
        time_detail=TimeDetail(epochs=2, between_epochs_s=0.15),
        timeline=windows(),
        findings=(
            Finding(
                "input_bound",
                "critical",
                "Steps wait.",
                "See `serial_loader`.",
                {"share": 0.75, "explained_by": "serial_loader"},
                4.0,
            ),
            Finding("serial_loader", "critical", "One at a time.", "Pass `workers=4`.", {}, 2.5),
        ),
        devices=Devices(
            summary="Training on CPU",
            placement=Placement(False, 0.0, (LayerPlacement("dense", "Dense", 40, ("CPU:0",)),)),
            nvml_problem="no NVIDIA driver",
        ),
        environment=Environment({"keras": "3.12.0"}, Settings("tensorflow", batch_size=32)),
    )
    return replace(report, **changes)


def made_gpu_report():
    """Two cards, sampled in every other window. Neither reports its temperature."""

    def readings(index):
        card = {
            "utilization_pct": 20 + index % 7,
            "memory_used_mib": 5000,
            "allocator_used_mib": 900 + 10 * index,
            "power_w": 60 + index,
            "throttled": float(index > 12),
        }
        both = {f"gpu{n}/{key}": value / (n + 1) for n in (0, 1) for key, value in card.items()}
        return {} if index % 2 else both

    stats = {"utilization_pct": Stat(23.0, 26.0, 21.0, 10), "power_w": Stat(69, 78, 78, 10)}
    gpus = tuple(Gpu(n, "Made-up card", None, n == 0, 6144.0, stats) for n in (0, 1))
    devices = Devices("Training on GPU 0, Made-up card", Placement(True, 100.0), gpus)
    return made_report(timeline=windows(readings=readings), devices=devices)


PATCH = """--- a/train.py
+++ b/train.py
@@ -1,3 +1,3 @@
 def load():
-\treturn photos.map(decode)  # é < 1
+\treturn photos.map(decode).cache()  # é < 1
 model.fit(load())
"""


def made_trials(**changes):
    """What `try --diff` stores: a winner with its patch, one left out, a loser and one untried."""
    cache = Trial("cache", "Add `.cache()`.", "faster", 3.0, 2.8, 3.2, training="identical")
    unsafe = {"training": "different", "left_out": "It changes training."}
    trials = Trials(
        Baseline(800.0, 40.0),
        (
            Trial("prefetch", "A last `prefetch`", "skipped", note="Time ran out."),
            Trial("jit_compile", "Pass `jit_compile=True`.", "slower", 0.8, 0.7, 0.9),
            Trial("batch_size", "Use batches of 64.", "faster", 1.4, 1.3, 1.5, **unsafe),
            cache,
        ),
        best=replace(cache, id="best"),
        slow_lines=(SlowLine("train.py", 12, "image = decode(path)", 0.9),),
        plan=(cache.change,),
        patch=PATCH,
        verified=Verification(
            "identical", "The losses agree.", "Compared 60 samples.", 50.0, 20.0, 2.5, 2.3, 2.7
        ),
        by_hand=("Add `workers=4` in loader.py, which is an installed package.",),
    )
    return replace(trials, **changes)


def ago(seconds):
    return (datetime.now(timezone.utc) - timedelta(seconds=seconds)).isoformat()


def made_running(**changes):
    times = {"started_at": ago(300), "updated_at": ago(0), "last_step_at": ago(1)}
    return made_report(**{"complete": False, **times, **changes})


def store(folder, report, number=1):
    path = Path(folder, report_name(number))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(report.to_dict()), encoding="utf-8")
    return path.with_suffix(".partial").replace(path)


@contextlib.contextmanager
def tensorboard(log_dir, *options):
    """Run TensorBoard on a free port of 127.0.0.1, and yield its address."""
    command = [sys.executable, "-m", "tensorboard.main", "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "out").open("wb") as output:
        server = psutil.Popen(
            [*command, "--logdir", str(log_dir), *options],
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "TMPDIR": scratch},
        )
        try:
            yield _address(server, Path(output.name))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            server.wait()


def _address(server, output):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        found = re.search(rb"at (http://127\.0\.0\.1:\d+/\S*) ", output.read_bytes())
        if found:
            return found[1].decode()
        time.sleep(0.1)
    raise RuntimeError(f"TensorBoard did not start:\n{output.read_text(errors='replace')}")


def chromium_path():
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, filter(None, names))), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if chromium_path() is None:
        raise SystemExit("This needs Chromium on PATH, or its path in CHROMIUM.")
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-quic",
        "--disable-sync",
        "--no-first-run",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=quiet)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def fenced_page(browser, allowed, **options):
    """Yield a page, and a list that gathers errors and the blocked requests outside `allowed`."""
    problems = []

    def block(route):
        if not route.request.url.startswith(urljoin(allowed, "/font-roboto/")):
            problems.append(f"request to {route.request.url}")
        route.abort()

    def log(message):
        # TensorBoard's own page asks for its fonts without the path prefix, and gets none.
        if message.type == "error" and "/font-roboto/" not in message.location["url"]:
            problems.append(f"{message.text} ({message.location['url']})")

    options = {"viewport": {"width": 1200, "height": 900}, **options}
    with contextlib.closing(browser.new_context(**options)) as context:
        context.route(lambda url: not url.startswith(allowed), block)
        context.on("console", log)
        context.on("weberror", lambda error: problems.append(str(error.error)))
        yield context.new_page(), problems


def open_tab(page, address):
    """Open the GPUWatch tab and return its frame."""
    page.goto(f"{address}#gpuwatch")
    tab = page.frame_locator('iframe[src*="name=gpuwatch"]')
    tab.locator(".answer").wait_for()
    return tab
