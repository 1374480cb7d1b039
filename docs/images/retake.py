"""Retakes tab.png: runs the demo, and photographs its tried run in a real TensorBoard.

python docs/images/retake.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))
from tests.support.viewing import chromium, fenced_page, open_tab, tensorboard  # noqa: E402

WIDTH = 1100


def photograph(log_dir: str) -> bytes:
    options = {"viewport": {"width": WIDTH, "height": 1600}, "device_scale_factor": 1.25}
    with (
        tensorboard(log_dir) as address,
        chromium() as browser,
        fenced_page(browser, address, **options) as (page, _),
    ):
        tab = open_tab(page, address)
        labels = tab.locator("#run option").all_inner_texts()
        with page.expect_response(lambda response: "/view?" in response.url):
            tab.locator("#run").select_option(label=next(one for one in labels if "tried" in one))
        page.wait_for_timeout(1500)  # TensorBoard's header slides into place
        tab.get_by_role("heading", name="starved for input").wait_for()
        last = tab.locator(".layers").bounding_box()
        height = last["y"] + last["height"] + 4
        return page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


with tempfile.TemporaryDirectory() as folder:
    # From the checkout, the picture names the demo's file by its relative path.
    demo = [sys.executable, "-m", "keras_gpuwatch", "demo", "--log-dir", folder]
    subprocess.run(demo, check=True, cwd=HERE.parents[1])
    (HERE / "tab.png").write_bytes(photograph(folder))
