import os

import pytest

from tests.support.waiting import our_threads, within

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for name in [name for name in os.environ if name.startswith("KERAS_GPUWATCH")]:
    del os.environ[name]


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path, monkeypatch):
    """Keep default log folders out of the checkout, and fail a test that leaves a thread."""
    monkeypatch.chdir(tmp_path)
    yield
    assert within(5, lambda: not our_threads()), our_threads()
