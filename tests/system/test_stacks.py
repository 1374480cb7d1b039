import gc
import subprocess
import sys
import threading

import pytest

from keras_gpuwatch.backends.keras.call import find_fit
from keras_gpuwatch.system.stacks import threads_inside

# Collections are frequent and let go of the GIL, while a deep stack comes and goes.
CHURN = """
import gc, threading, time
from keras_gpuwatch.backends.keras.call import find_fit
from keras_gpuwatch.system.stacks import threads_inside

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def look(call, done):
    for _ in range(3000):
        assert not call.has_ended()
        time.sleep(0)
        assert threads_inside({fit.__code__})
        time.sleep(0)
    done.append(True)

def fit(done):
    looker = threading.Thread(target=look, args=(find_fit(None), done))
    looker.start()
    while looker.is_alive():
        descend(400)
        time.sleep(0)
    assert done

gc.callbacks.append(lambda phase, info: time.sleep(0.0001))
gc.set_threshold(20)
fit([])
"""


def test_looking_at_a_busy_thread_does_not_crash_the_process():
    assert subprocess.run([sys.executable, "-c", CHURN], timeout=120).returncode == 0


@pytest.mark.parametrize("collecting", [True, False])
def test_collection_is_left_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        assert threads_inside({sys._getframe().f_code}) == [threading.get_ident()]
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_fit_has_ended_once_it_returns_or_raises(divisor):
    calls = []

    def fit():
        calls.append(find_fit(None))
        gc.collect()
        assert not calls[0].has_ended()
        return 1 / divisor

    try:
        fit()
    except ZeroDivisionError:
        assert calls[0].has_ended()  # while the traceback still holds the frame
    assert calls[0].has_ended()
