"""The reading of how fast Python runs on the host."""

from types import SimpleNamespace

from pytest import approx

from keras_gpuwatch.system import load


def test_an_interrupted_try_does_not_make_the_host_look_slow():
    times = iter([0.0, 0.005, 1.0, 1.000025, 2.0, 2.00003])
    assert load.python_loop_ns(lambda: next(times)) == approx(50)


def test_speed_is_averaged_over_the_time_that_each_reading_stands_for(monkeypatch):
    clock = SimpleNamespace(process_time=lambda: 0.0)
    readings = iter([30.0, 70.0])
    monkeypatch.setattr(load, "time", clock)
    monkeypatch.setattr(load, "python_loop_ns", lambda: next(readings))
    meter = load.LoadMeter(native_loader=False)
    for now in (10.0, 11.0, 14.0):
        clock.perf_counter = lambda now=now: now
        meter.checkpoint()
    assert meter.load(wait_share=0.0).python_loop_ns == approx(60)
