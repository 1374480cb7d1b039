import os
import threading
import time

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for name in [name for name in os.environ if name.startswith("KERAS_GPUWATCH")]:
    del os.environ[name]


def our_threads():
    return [thread.name for thread in threading.enumerate() if "gpuwatch" in thread.name]


def within(seconds, condition):
    """Whether `condition` comes true in time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path, monkeypatch):
    """Keep default log folders out of the checkout, and fail a test that leaves a thread."""
    monkeypatch.chdir(tmp_path)
    yield
    assert within(5, lambda: not our_threads()), our_threads()
