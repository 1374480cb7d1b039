import hashlib
import socket
import sys
import threading
import time
from pathlib import Path

import pytest

from keras_gpuwatch.measure.worker_cpu import WorkerCpu
from keras_gpuwatch.system.threads import blocked, cpu_seconds, native_ids, runnable
from tests.support.waiting import within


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thread_in_io_is_blocked_and_one_that_waits_for_a_lock_is_not():
    done, (ours, theirs) = threading.Event(), socket.socketpair()
    reader = threading.Thread(target=theirs.recv, args=[1])
    waiter = threading.Thread(target=done.wait)
    with ours, theirs:
        for thread in (reader, waiter):
            thread.start()
        try:
            time.sleep(0.2)
            place = Path(f"/proc/self/task/{waiter.native_id}/wchan")
            if not place.exists() or place.read_text() in ("", "0"):
                pytest.skip("this kernel does not say where a thread waits")
            assert within(5, lambda: blocked([reader.ident, waiter.ident]) == 1)
            assert blocked([waiter.ident]) == 0
        finally:
            done.set()
            ours.send(b"x")
            reader.join()


def test_an_unknown_thread_gives_no_count():
    assert blocked([-1]) is None
    assert runnable([-1]) is None
    assert native_ids([-1]) == set()


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's clock ids")
def test_a_threads_cpu_time_is_read_from_another_until_it_ends():
    worked, done, own = threading.Event(), threading.Event(), []

    def work():
        hashlib.sha256(bytes(2**26))
        own.append(time.thread_time())
        worked.set()
        done.wait()

    thread = threading.Thread(target=work)
    thread.start()
    worked.wait()
    read = cpu_seconds(native_ids([thread.ident]))
    done.set()
    thread.join()
    assert own[0] <= read[thread.native_id] < own[0] + 0.02
    assert within(5, lambda: cpu_seconds([thread.native_id]) == {})


def test_workers_cores_are_those_while_any_is_at_work():
    clocks = {1: 5.0, 2: 7.0, 3: 9.0}
    meter = WorkerCpu(lambda ids: {thread: clocks[thread] for thread in ids if thread in clocks})
    meter.probe({1, 2}, 9.0)
    assert meter.cores is None
    clocks.update({1: 5.1, 2: 7.3, 3: 10.0})  # 2 is between batches now, and 3 is no worker
    meter.probe({1}, 1.0)
    del clocks[1]
    clocks[2] += 0.2
    meter.probe({2}, 1.0)
    for at_work in (set(), set(), {2}):  # a break
        meter.probe(at_work, 1.0)
    assert meter.cores == pytest.approx(0.3)
