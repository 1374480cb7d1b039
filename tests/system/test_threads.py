"""Threads' CPU clocks."""

import hashlib
import sys
import threading
import time

import pytest

from keras_gpuwatch.system.threads import NewThreads, cpu_seconds
from tests.support.waiting import within

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's clock ids")


@pytest.mark.parametrize(("name", "counts"), [("loader", True), ("gpuwatch-writer", False)])
def test_a_new_threads_cpu_time_is_read_from_another_and_kept_once_it_ends(name, counts):
    meter, worked, done, own = NewThreads(native=False), threading.Event(), threading.Event(), []

    def work():
        hashlib.sha256(bytes(2**26))
        own.append(time.thread_time())
        worked.set()
        done.wait()

    thread = threading.Thread(target=work, name=name)
    thread.start()
    worked.wait()
    read = meter.cpu_s()
    done.set()
    thread.join()
    assert own[0] <= read < own[0] + 0.02 if counts else read == 0
    assert within(5, lambda: cpu_seconds(thread.native_id) is None)
    assert meter.cpu_s() == read
