"""How a side of `verify` adds its measured epochs up to the whole job."""

from types import SimpleNamespace

from pytest import approx

from keras_gpuwatch.tune import side
from keras_gpuwatch.tune.live.clock import Epoch, Part
from keras_gpuwatch.tune.live.fit_runner import Timed


def whole_job(*epochs_s, planned):
    def run(setup, limits):
        return Timed([Epoch(s, Part(s, 10)) for s in epochs_s[: limits.least_epochs]])

    job = SimpleNamespace(
        users=None,
        epochs=planned,
        runner=SimpleNamespace(time=run),
        origin=SimpleNamespace(start_s=5.0),
        stands_in_for_cache=False,
        setup=lambda: None,
        full_s=lambda setup, epoch: epoch.seconds,
        with_full_caches=lambda setup, is_long: setup,
    )
    return side._time(job, seconds=1.0)[0]


def test_a_stall_after_a_caches_first_epoch_counts_once():
    assert whole_job(3.0, 2.0, 0.1, 0.1, planned=22).total_s == approx(5 + 3 + 2 + 20 * 0.1)


def test_two_epochs_that_disagree_give_a_wide_interval():
    assert whole_job(1.0, 1.0, 0.9, 1.1, planned=100).half_width(of_whole=True) > 0.5


def test_a_fit_that_ran_in_full_is_its_own_time():
    assert whole_job(3.0, 2.0, planned=2).total_s == approx(10)
