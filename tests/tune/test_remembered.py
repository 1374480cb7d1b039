"""An iterator that trials read more than once."""

from types import SimpleNamespace

import numpy as np

from keras_gpuwatch.tune.live import remembered
from keras_gpuwatch.tune.live.remembered import Remembered


def test_an_iterator_that_earlier_trials_used_up_gives_its_batches_again():
    data = Remembered(iter(range(5)))
    first = data.onwards()
    assert [next(first), next(first)] == [0, 1]
    assert (list(data.onwards()), list(data.onwards())) == ([2, 3, 4, 0, 1], [0, 1, 2, 3, 4])


def test_the_first_use_ends_where_the_users_fit_would():
    data = Remembered(iter(range(3)))
    assert list(data.from_start()) == [0, 1, 2]
    assert list(data.onwards()) == [0, 1, 2]
    assert list(Remembered(iter(range(3))).onwards()) == [0, 1, 2]


def test_the_cap_on_memory_holds_for_tensors_that_have_no_nbytes(monkeypatch):
    monkeypatch.setattr(remembered, "_MOST_BYTES", 10 * 2**20)
    tensor = SimpleNamespace(shape=(1024, 1024), dtype=SimpleNamespace(size=4))
    for batch in (tensor, np.zeros((1024, 1024), "float32")):
        assert len(list(Remembered(iter([(batch,)] * 50)).from_start())) == 3
