"""Finding the running call from its frame."""

import gc
import sys

import pytest

from keras_gpuwatch.backends.keras.call import FrameEnd


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_fit_has_ended_once_it_returns_or_raises(divisor):
    ends = []

    def fit():
        ends.append(FrameEnd(sys._getframe()))
        gc.collect()
        assert not ends[0]()
        return 1 / divisor

    try:
        fit()
    except ZeroDivisionError:
        assert ends[0]()  # while the traceback still holds the frame
    assert ends[0]()
