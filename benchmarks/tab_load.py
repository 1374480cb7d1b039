"""How long the tab takes to open a run of a million steps, and an overview of 1,000 fits.

    python benchmarks/tab_load.py

Needs playwright and Chromium. Exits 1 if the slowest opening takes 2 s or the step is hidden.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from keras_gpuwatch import GPUWatch

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.viewing import chromium, fenced_page, tensorboard

TARGET_S = 2.0


def record(log_dir: str, steps: int, slow_step: int) -> None:
    watch = GPUWatch(log_dir, profile_steps=None, verbose=0)
    with watch.training() as run:
        for step in run.batches(range(1, steps + 1)):
            if step == slow_step:
                time.sleep(2)


def open_once(browser, address: str, slow_step: int) -> tuple[float, float, bool]:
    """Return the seconds for TensorBoard's own page, those for the tab, and what it showed."""
    with fenced_page(browser, address) as (page, problems):
        start = time.perf_counter()
        page.goto(f"{address}#text")
        button = page.get_by_role("tab", name="GPUWatch")
        button.wait_for()
        shell_s = time.perf_counter() - start

        start = time.perf_counter()
        button.click()
        tab = page.frame_locator('iframe[src*="name=gpuwatch"]')
        chart = tab.get_by_role("img", name="Slowest steps")
        chart.wait_for()
        tab_s = time.perf_counter() - start

        spike, whole = (
            one.bounding_box()["height"] for one in (chart.locator(".other path"), chart)
        )
        named = f"step {slow_step:,}:" in tab.locator(".slowest").inner_text()
        return shell_s, tab_s, named and spike > whole / 4 and not problems


def open_overview(browser, address: str) -> float:
    with fenced_page(browser, address) as (page, _):
        page.goto(f"{address}?gpuwatch=all#text")
        button = page.get_by_role("tab", name="GPUWatch")
        button.wait_for()
        start = time.perf_counter()
        button.click()
        page.frame_locator('iframe[src*="name=gpuwatch"]').get_by_text("1000 of 1000").wait_for()
        return time.perf_counter() - start


def many_fits(report: bytes, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as log_dir:
        for number in range(1000):
            file = Path(log_dir, f"run-{number // 4}", f"report-{number % 4 + 1:04}.json")
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(report)
        with tensorboard(log_dir) as address, chromium() as browser:
            first, *later = (open_overview(browser, address) for _ in range(repeats))
    print(
        f"From a click to the overview of 1,000 such fits: first {first:.2f} s, "
        f"then a median of {statistics.median(later):.2f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    slow_step = int(options.steps * 0.618)
    with tempfile.TemporaryDirectory() as log_dir:
        record(log_dir, options.steps, slow_step)
        (report,) = Path(log_dir).rglob("report-*.json")
        print(f"{options.steps:,} steps; the report is {report.stat().st_size / 1000:.0f} kB")
        with tensorboard(log_dir) as address, chromium() as browser:
            results = [open_once(browser, address, slow_step) for _ in range(options.repeats)]
        many_fits(report.read_bytes(), options.repeats)
    shell_s, tab_s, shown = zip(*results, strict=True)
    print(f"TensorBoard's own page: median {statistics.median(shell_s):.2f} s")
    print(
        f"From a click on the tab to its charts: first {tab_s[0]:.2f} s (nothing cached), "
        f"median {statistics.median(tab_s):.2f} s, slowest {max(tab_s):.2f} s"
    )
    print(f"Slow step {slow_step:,} is {'drawn and named' if all(shown) else 'NOT VISIBLE'}")
    return 0 if all(shown) and max(tab_s) < TARGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
