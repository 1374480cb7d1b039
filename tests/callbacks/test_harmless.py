"""What a watch must not hold, swallow, miscount or write to."""

import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import keras_gpuwatch
from keras_gpuwatch import GPUWatch
from keras_gpuwatch.console import Console
from keras_gpuwatch.watch.run import running
from tests.support.fits import at_step, forever, watched
from tests.support.stack import BACKEND, KERAS2, Batches, keras, script_env, small_model
from tests.support.waiting import within


@pytest.fixture
def time_is_up():
    """A function that sets off a signal whose handler raises `TimeoutError`."""
    if sys.platform == "win32":
        pytest.skip("uses a POSIX signal")

    def expire(number, frame):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, expire)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


def test_an_error_from_a_signal_handler_passes_through_our_guards(time_is_up, caplog):
    with pytest.raises(TimeoutError), Console().guard("A part"):
        time_is_up()
    with Console().guard("A part"):
        raise TimeoutError
    assert len(caplog.messages) == 1


def test_a_time_limit_is_not_hidden_by_a_clean_up_that_fails(time_is_up):
    def clean_up_fails(work):
        try:
            work()
        finally:
            raise RuntimeError("release unlocked lock")  # as from an interrupted `Thread.start`

    with pytest.raises(TimeoutError), Console().guard("A part"):
        clean_up_fails(time_is_up)
    try:
        time_is_up()
    except TimeoutError:  # the user has had this one
        with Console().guard("A part"):
            clean_up_fails(lambda: None)


@pytest.mark.fit
def test_our_threads_are_freed_without_the_garbage_collector():
    """It would run Python code for each, in which a time limit is lost."""
    threads = []
    gc.disable()
    try:
        watched(Batches(4), callbacks=[at_step(3, lambda: threads.extend(threading.enumerate()))])
        ours = [weakref.ref(thread) for thread in threads if thread.name.startswith("gpuwatch")]
        threads.clear()
        assert len(ours) >= 2
        assert within(5, lambda: not any(thread() for thread in ours))
    finally:
        gc.enable()


@pytest.mark.fit
@pytest.mark.skipif(BACKEND == "jax", reason="Keras loses the weights if a first step raises")
def test_a_time_limit_reaches_the_user_from_each_of_our_functions(time_is_up):
    model, package = small_model(), os.path.dirname(keras_gpuwatch.__file__) + os.sep
    data = Batches(2)
    if BACKEND == "tensorflow":  # much quicker to start
        data = sys.modules["tensorflow"].data.Dataset.from_tensors(data[0]).repeat(2)

    def fit(limit_in=None):
        """Return the functions of ours that ran. Closing a generator handles no signals."""
        entered, callbacks = set(), [GPUWatch(verbose=0)]

        def on_event(frame, event, _):
            code = frame.f_code
            is_ours = event == "call" and code.co_filename.startswith(package)
            if is_ours and not code.co_flags & inspect.CO_GENERATOR:
                entered.add(code)
                if code is limit_in:
                    time_is_up()

        sys.setprofile(on_event)
        try:
            model.fit(data, shuffle=False, callbacks=callbacks, verbose=0)
        finally:
            sys.setprofile(None)
        return entered

    model.fit(data, shuffle=False, verbose=0)
    reached = 0
    for function in sorted(fit(), key=lambda code: (code.co_filename, code.co_firstlineno)):
        try:
            assert function not in fit(limit_in=function)
        except TimeoutError:
            reached += 1
    assert reached > 100


def test_a_closed_pipe_does_not_change_the_exit_status():
    reading, writing = os.pipe()
    os.close(reading)
    code = "from keras_gpuwatch.console import Console; Console().say('a'); Console().warn('', 'b')"
    done = subprocess.run([sys.executable, "-c", code], stdout=writing, stderr=writing)
    os.close(writing)
    assert done.returncode == 0


def test_in_a_notebook_the_summary_is_no_error_output():
    manager = pytest.importorskip("jupyter_client.manager")
    code = """
from keras_gpuwatch import GPUWatch
with GPUWatch().training() as run:
    list(run.batches(range(20)))
"""
    kernel = manager.KernelManager(transport="ipc", ip="kernel")
    kernel.start_kernel(env=script_env())
    client, messages = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        client.execute_interactive(code, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    ours = [one["msg_type"] for one in messages if "== keras-gpuwatch" in str(one["content"])]
    assert (ours[0], set(ours[1:])) == ("display_data", {"update_display_data"})


@pytest.mark.fit
def test_nothing_is_held_after_a_fit_that_raised():
    model, watch = small_model(), GPUWatch()
    with pytest.raises(ZeroDivisionError):
        watched(Batches(9), model, [at_step(4, lambda: 1 / 0)], watch)
    assert within(5, lambda: not running())
    assert (watch.report.ended_by, watch.report.ended_early) == ("ZeroDivisionError", True)
    alive = weakref.ref(model)
    del model, watch
    keras.backend.clear_session()
    assert within(5, lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.fit
def test_a_loop_holds_no_batch_that_it_has_passed_on():
    made = []

    def batches():
        for _ in range(20):
            made.append(weakref.ref(batch := np.zeros(3)))
            yield batch

    with GPUWatch().training() as run:
        for _ in run.batches(batches()):
            assert sum(batch() is not None for batch in made) == 1


@pytest.mark.fit
@pytest.mark.skipif(KERAS2, reason="Keras 2 cannot nest lists")
def test_a_nested_list_counts_each_step_once():
    model, watch = small_model(), GPUWatch()
    inner = keras.callbacks.CallbackList([watch], model=model)
    model.fit(Batches(12), callbacks=[inner], verbose=0)
    assert watch.report.steps == 12


@pytest.mark.fit
def test_a_loop_of_train_on_batch_gets_no_wrong_wait():
    model, watch, batches = small_model(), GPUWatch(), forever(0.03)
    model.train_on_batch(*next(batches))
    callbacks = keras.callbacks.CallbackList([watch], model=model)
    callbacks.on_train_begin()
    callbacks.on_epoch_begin(0)
    for index in range(12):
        batch = next(batches)
        callbacks.on_train_batch_begin(index)
        callbacks.on_train_batch_end(index, model.train_on_batch(*batch, return_dict=True))
    callbacks.on_epoch_end(0)
    callbacks.on_train_end()
    assert (watch.report.steps, watch.report.step_ms.input_wait) == (12, None)
    assert watch.report.step_ms.total > 25


@pytest.mark.fit
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow fetches inside its graph")
def test_a_batch_of_many_tensors_is_timed():
    class Wide(Batches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return dict.fromkeys(inputs, x), y

    inputs = {f"column_{n}": keras.Input((4,), name=f"column_{n}") for n in range(150)}
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()(list(inputs.values()))))
    model.compile("sgd", "mse", steps_per_execution=2)
    assert watched(Wide(16, 0.1), model).step_ms.input_wait > 40
