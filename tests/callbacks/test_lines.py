"""Real fits: the lines that are named, the place of a hang, the forecast, and fingerprints."""

import queue
import sys
import threading
import time

import numpy as np
import pytest

from keras_gpuwatch import GPUWatch, Report
from keras_gpuwatch.diagnosis.time_parts import time_parts
from keras_gpuwatch.measure.stopwatch import OpenHook, Stopwatch
from keras_gpuwatch.measure.ticks import GilWait
from keras_gpuwatch.record.timing import CallbackTime, TimeDetail
from keras_gpuwatch.watch import line_sampler
from tests.support.fits import watched
from tests.support.stack import BACKEND, Batches, keras, run_script, small_model

pytestmark = pytest.mark.fit


class Counting(Batches):
    def __getitem__(self, index):
        until = time.perf_counter() + 0.024
        while time.perf_counter() < until: pass  # fmt: skip # noqa: E701
        return self.x[:8], self.y[:8]


class Plotting(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        time.sleep(0.3)

    def on_epoch_end(self, epoch, logs=None):
        time.sleep(0.4)  # plots
        self.model.stop_training = epoch == 4


def test_a_fit_names_its_lines_times_an_earlier_callback_and_foresees_its_end():
    report = watched(Counting(20), callbacks=[Plotting()], initial_epoch=1, epochs=101)

    in_loader = next(line for line in report.slow_lines if line.during == "input")
    # On a busy machine a look comes late, and then only the function is named.
    expected = "def __getitem__" if in_loader.whole_function else "while time.perf_counter()"
    assert in_loader.text.startswith(expected)
    assert in_loader.place.endswith(f"test_lines.py:{in_loader.line}")
    in_callback = next(line for line in report.slow_lines if line.during == "callback")
    assert (in_callback.callback, in_callback.text) == ("Plotting", "time.sleep(0.4)  # plots")
    assert sum(line.share for line in report.slow_lines) <= 1 + 1e-9

    assert report.time_detail.callbacks[0].hooks_s["on_train_begin"] >= 0.3
    assert sum(filter(None, time_parts(report).values())) == pytest.approx(report.time_s.total)

    forecast = report.forecast
    assert (forecast.epochs, forecast.left_out) == (100, ())
    assert 100 * (0.4 + 20 * 0.024) < forecast.total_s < 40 * report.time_s.total
    assert 40 <= forecast.parts_s["callbacks"] < forecast.avoidable_s < forecast.total_s


@pytest.mark.parametrize("during", ["callback", "input"])
def test_a_hang_has_its_line_and_its_time_goes_to_its_owner(during, monkeypatch):
    monkeypatch.setattr(line_sampler, "_STILL_S", 0.5)
    monkeypatch.setattr(line_sampler, "_STILL_STEPS", 0)
    watch, freed, seen = GPUWatch(profile_steps=None), threading.Event(), []

    def look():
        for _ in range(300):
            time.sleep(0.1)
            if (report := watch.report).standstill and report.standstill.seconds > 1.5:
                break
        seen.append(report)
        freed.set()

    def hang(*_):
        if not freed.is_set():
            threading.Thread(target=look).start()
            freed.wait(60)

    class Hanging(Batches):
        def __getitem__(self, index):
            if index == 15 and during == "input":
                hang()
            return super().__getitem__(index)

    hooks = {"on_epoch_end": hang} if during == "callback" else {}
    model = small_model()
    model.fit(Batches(2), verbose=0)  # compiles
    callback = keras.callbacks.LambdaCallback(**hooks)
    watched(Hanging(20), model, [callback], watch, epochs=2, shuffle=False)

    standstill, parts = seen[0].standstill, time_parts(seen[0])
    assert (standstill.during, standstill.text) == (during, "freed.wait(60)")
    assert parts["callbacks" if during == "callback" else "input_wait"] > 1.2
    assert not parts["between_epochs"]
    assert watch.report.standstill is None


def test_a_script_that_never_calls_fit_is_told_how_to_watch_its_loop(tmp_path):
    script = "import sys, types\nsys.modules['keras'] = types.ModuleType('keras')\n"
    said = run_script(script, tmp_path, KERAS_GPUWATCH="1").stderr
    assert "never called `fit`" in said
    assert "GPUWatch().training(model)" in said
    assert run_script("pass", tmp_path, KERAS_GPUWATCH="1").stderr == ""
    failed = run_script(f"{script}raise KeyError", tmp_path, KERAS_GPUWATCH="1")
    assert "never called" not in failed.stderr


@pytest.mark.parametrize(
    ("waited", "text"),
    [
        (GilWait(0.0, False), "freed.wait(60)"),
        (GilWait(0.002, False), "def on_epoch_end():"),
        (GilWait(0.0052, True), "freed.wait(60)"),
    ],
)
def test_a_line_that_only_let_go_of_the_gil_is_not_blamed(waited, text, monkeypatch):
    monkeypatch.setattr(line_sampler, "gil_wait_after", lambda *_: waited)
    stopwatch, freed, samplers = Stopwatch(), threading.Event(), queue.SimpleQueue()

    def on_epoch_end():
        samplers.put(line_sampler.LineSampler(stopwatch, sys._getframe(1)))
        freed.wait(60)

    stopwatch.in_callback = OpenHook("Mine", "on_epoch_end", stopwatch.started)
    threading.Thread(target=on_epoch_end).start()
    sampler = samplers.get()
    time.sleep(0.2)
    sampler.tick(0.0, lambda seconds: False)
    freed.set()
    timed = TimeDetail(callbacks=(CallbackTime("Mine", 1.0, {"on_epoch_end": 1.0}),))
    (line,) = sampler.slow_lines(Report("id", "now", time_detail=timed))
    assert (line.text, line.whole_function) == (text, text.startswith("def"))


@pytest.mark.parametrize("augments", [False, True])
def test_fingerprints_tell_a_loader_that_draws_from_one_that_does_not(augments):
    class Noisy(Batches):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.float32(augments * np.random.rand()), y

    samples = watched(Noisy(6, 0.02), epochs=3).inputs.samples
    assert (samples.batches, samples.distinct) == (6, samples.read)
    assert samples.each_epoch == ("fresh" if augments else "same")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
def test_a_pipelines_branches_and_the_ops_of_its_inner_functions():
    import tensorflow as tf

    from keras_gpuwatch.backends.tensorflow.pipeline import describe_pipeline

    noisy = tf.function(lambda n: tf.cond(n > 0, lambda: tf.random.uniform(()), lambda: 0.0))
    plain = tf.function(lambda n: tf.cond(n > 0, lambda: 1.0, lambda: 0.0))
    branches = tf.data.Dataset.range(4).map(noisy), tf.data.Dataset.range(4).repeat().map(plain)
    stages = describe_pipeline(tf.data.Dataset.zip(branches).batch(2)).stages
    assert [stage.feeds for stage in stages] == [1, 5, 3, 4, 5, 6, None]
    assert [stage.position for stage in stages if stage.is_random] == [1]
