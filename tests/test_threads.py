import hashlib
import sys
import threading
import time

import pytest
from conftest import within

from keras_gpuwatch.system.threads import runnable


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_working_thread_is_runnable_and_a_waiting_one_is_not():
    done, block = threading.Event(), bytes(2**24)

    def work():
        while not done.is_set():
            hashlib.sha256(block)

    worker, waiter = threading.Thread(target=work), threading.Thread(target=done.wait)
    for thread in (worker, waiter):
        thread.start()
    try:
        time.sleep(0.1)
        assert within(5, lambda: runnable([worker.ident, waiter.ident]) == 1)
        assert runnable([waiter.ident]) == 0
    finally:
        done.set()


def test_an_unknown_thread_gives_no_count():
    assert runnable([-1]) is None
