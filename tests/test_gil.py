"""When the GIL probe starts the trial that moves stalls into input wait."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from keras_gpuwatch.measure import gil


@pytest.mark.parametrize(("readings", "tries"), [([True], True), ([True, False, False], False)])
def test_late_wake_ups_are_not_taken_for_a_loader_that_holds_the_gil(monkeypatch, readings, tries):
    monkeypatch.setattr(gil, "is_contended", itertools.cycle(readings).__next__)
    monkeypatch.setattr(gil, "threads_inside", lambda code: [-1])
    loader = gil.LoaderGil(clock=lambda: 0.0)
    loader.loader_code = frozenset([(lambda: None).__code__])
    for _ in range(5):
        loader.learn(SimpleNamespace(), SimpleNamespace(wait=0.0))
    usual_s = sys.getswitchinterval()
    try:
        for _ in range(20):
            loader.probe()
        assert (sys.getswitchinterval() < usual_s) == tries
    finally:
        loader.restore()
