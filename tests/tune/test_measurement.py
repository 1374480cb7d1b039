"""How the calls that were timed add up to the whole job."""

from dataclasses import replace
from types import SimpleNamespace

from pytest import approx

from keras_gpuwatch.tune.compare import Result
from keras_gpuwatch.tune.live.call_time import whole_time
from keras_gpuwatch.tune.live.clock import Epoch, EpochPart
from keras_gpuwatch.tune.live.fit_runner import Timed
from keras_gpuwatch.tune.measurement import Call, CallTime, Measurement
from keras_gpuwatch.tune.verify import _pays_from_epoch


def timed(*epochs_s, compile_s=0.0, planned=100):
    epochs = [Epoch(seconds, EpochPart(seconds, 10, seconds / 10)) for seconds in epochs_s]
    first = epochs[0].training
    epochs[0] = Epoch(
        first.seconds + compile_s,
        EpochPart(first.seconds + compile_s, 10, first.first_s + compile_s),
    )
    job = SimpleNamespace(
        epochs=planned,
        steps_to_time=lambda setup, which: 10,
        full_s=lambda setup, epoch: epoch.seconds,
    )
    return whole_time(job, None, Timed(epochs))


def fit(time, epochs=10, **fields):
    return Call(place="train.py:9", epochs=epochs, time=time, **fields)


def test_compiling_and_a_stall_after_a_caches_first_epoch_count_once():
    time = timed(3.0, 2.0, 0.1, 0.1, compile_s=4.0)
    assert (time.start_s, time.seconds(22)) == approx((4, 4 + 3 + 2 + 20 * 0.1))


def test_a_fit_that_ran_in_full_is_its_own_time():
    time = timed(3.0, 2.0, planned=2)
    assert (time.seconds(2), time.ran_all) == (approx(5), True)


def test_the_job_is_the_start_every_call_and_what_lies_between():
    calls = (
        fit(CallTime(1.0, (2.0,), (1.0,)), before_s=5.0),
        fit(CallTime(2.0, (3.0,), (3.0,)), epochs=4, line=1, before_s=0.5),
        Call("evaluate", line=2, before_s=0.25, time=CallTime(first_s=(1.0,))),
    )
    assert Measurement(calls).seconds() == approx(5 + 12 + 0.5 + 14 + 0.25 + 1)


def test_counted_calls_take_as_long_as_the_later_samples_with_their_own_epochs():
    warming, steady = CallTime(9.0, (), (1.0,)), CallTime(2.0, (), (1.0,))
    calls = (fit(warming), fit(steady), fit(None), fit(None, epochs=30))
    assert Measurement(calls).seconds() == approx(19 + 12 + 12 + 32)


def test_a_loop_that_was_not_counted_to_its_end_takes_its_count_from_a_watched_run():
    call = fit(CallTime(later_s=(1.0,)), before_s=1.0, watched_calls=5)
    assert Measurement((call, call)).seconds() == approx(22)
    assert Measurement((call, call), not_reached=("train.py:9",)).seconds() == approx(55)


def test_both_versions_stop_where_a_watched_run_of_one_did():
    before = Measurement((fit(CallTime(later_s=(2.0,)), epochs=100, watched_epochs=7),))
    after = Measurement((fit(CallTime(later_s=(1.0,)), epochs=100),))
    assert Result(()).with_pair(before, after).means(Measurement.seconds) == approx((14, 7))


def test_where_one_length_is_unknown_the_paces_are_compared():
    nominal = CallTime(later_s=(20.0,), steps=1000, is_known=False)
    known = CallTime(later_s=(50.0,), steps=5000)
    result = Result(()).with_pair(Measurement((fit(nominal),)), Measurement((fit(known),)))
    assert (result.is_of_whole_job, result.speedup.value) == (False, approx(2))


def test_the_epoch_from_which_an_edit_pays():
    before = fit(CallTime(1.0, (), (2.0,)), epochs=100, may_stop_early=True)
    after = replace(before, time=CallTime(7.5, (), (1.0,)))

    def pays_from(*calls):
        return _pays_from_epoch(Result(()).with_pair(*(Measurement((call,)) for call in calls)))

    assert pays_from(before, after) == 7
    assert pays_from(*(replace(call, may_stop_early=False) for call in (before, after))) is None
