"""`try_changes` puts the user's objects back, or refuses before it has touched them."""

import array
import functools
import io
import logging
import multiprocessing
import os
import re
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest

from keras_gpuwatch import GPUWatch, try_changes
from keras_gpuwatch.store import set_aside
from keras_gpuwatch.tune.live import object_state
from keras_gpuwatch.tune.live.object_state import ObjectState
from tests.support.stack import BACKEND, arrays, keras, small_model

pytestmark = pytest.mark.fit


class Loader:
    def __init__(self, *things):
        self.things = things


def test_what_cannot_be_copied_is_refused():
    import h5py

    database = sqlite3.connect("rows.db")
    with h5py.File("rows.h5", "w") as file:
        rows = file.create_dataset("rows", data=[1])
        assert "rows.h5, which is open for writing" in ObjectState([Loader(rows)]).obstacles[0]
        with pytest.raises(ValueError, match=r"`sqlite3.Connection`, which it cannot copy"):
            try_changes(small_model(), Loader(database))
    database.close()


def test_what_is_only_read_is_not_refused():
    import h5py

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    model = Subclassed()
    model.compile("adam", "mse")
    model.fit(*arrays(1), verbose=0)
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = [1]
    with h5py.File("rows.h5") as file:
        machinery = threading.Lock(), logging.getLogger(), functools.cache(len), np.add
        loader = Loader(file["rows"], re.compile("a"), Path("."), {}.keys(), *machinery)
        assert ObjectState([model, loader]).obstacles == []


def test_only_a_real_lock_is_taken_to_guard_a_loaders_file():
    class ResidualBlock:
        pass

    assert not ObjectState([Loader(ResidualBlock())]).has_lock
    for lock in (threading.Lock(), threading.RLock(), multiprocessing.Lock()):
        assert ObjectState([Loader(lock)]).has_lock


def test_tables_and_buffers_are_put_back_each_time():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"label": [1, 2, 3]})
    counts, buffer = array.array("i", [1]), io.BytesIO(b"kept")
    state = ObjectState([Loader(table, counts, buffer)])
    for _ in range(2):
        table.loc[0, "label"] = 9
        table["seen"] = True
        table.loc[3] = table.loc[0]
        counts.append(2)
        buffer.write(b"overwritten")
        state.restore()
        assert table.to_dict("list") == {"label": [1, 2, 3]}
        assert (list(counts), buffer.tell(), buffer.getvalue()) == ([1], 0, b"kept")


def test_weights_count_towards_the_cap_on_memory(monkeypatch):
    monkeypatch.setattr(object_state, "_MEMORY_SHARE", 0)
    with pytest.raises(ValueError, match="too large to copy"):
        try_changes(small_model(), *arrays(2))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
def test_no_unfinished_snapshot_is_left():
    import tensorflow as tf

    rows = tf.data.Dataset.range(10**7).map(lambda _: (tf.ones(4), 0.0))
    Path("saved").mkdir()
    Path("saved/notes.txt").write_text("the user's")
    try_changes(small_model(), rows.snapshot("saved").batch(8), only="prefetch", seconds=1)
    assert os.listdir("saved") == ["notes.txt"]


def test_a_watched_run_hears_that_files_are_still_set_aside(caplog):
    Path(set_aside.FOLDER).mkdir()
    for is_changed in (False, True):
        if is_changed:
            Path(set_aside.FOLDER, set_aside.CHANGED).touch()
        small_model().fit(*arrays(2), verbose=0, callbacks=[GPUWatch(verbose=False)])
        assert ("may be a trial's" in caplog.text) == is_changed
