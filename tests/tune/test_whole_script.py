"""`try` and `verify` go from one Keras call to the next, and the code between them works."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import folder_state, run_json
from tests.support.stack import BACKEND, script_env

pytestmark = pytest.mark.fit

TWO_PHASES = """\
import time
from tests.support.stack import *
model = small_model()
best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True)
history = model.fit(Batches(4, 0.0), epochs=7, callbacks=[best], verbose=0)
assert len(history.history["loss"]) == 7 and history.epoch[-1] == 6
model.load_weights("best.weights.h5")
stop = keras.callbacks.EarlyStopping("loss", patience=1000)
data = Batches(20, 0.06)
model.fit(data, epochs=100, callbacks=[stop], verbose=0)
model.evaluate(*arrays(2), verbose=0)
time.sleep(1000)
"""
FOLDS = """\
from tests.support.stack import *
for fold in range(6):
    model = small_model()
    history = model.fit(Batches(10, 0.02), epochs=50, verbose=0)
    print(min(history.history["loss"]), model.predict(arrays(1)[0], verbose=0).sum())
"""


def write(before, after=None):
    Path("old.py").write_text(before)
    Path("train.py").write_text(after or f"# A remark.\n{before}")


def verify(*options, **more):
    return run_json("verify", "--before=old.py", "--seconds=4", *options, status=None, **more)


def test_the_whole_job_is_the_sum_of_its_fits_and_ends_at_the_last_call():
    write(TWO_PHASES, TWO_PHASES.replace("0.06", "0.002"))
    before, result = folder_state(), verify()
    first, second = result["fits"]
    assert (first["place"], second["place"]) == ("train.py:5", "train.py:10")
    assert first["before_s"] < 40 < 110 < second["before_s"] < result["before_s"] < 400
    assert (result["speedup"] > 2, result["pays_from_epoch"] < 30) == (True, True)
    assert folder_state() == before


def test_the_costliest_fit_gets_the_trials():
    write(TWO_PHASES)
    result = run_json("try", "--only=loader_workers", "--seconds=20")
    assert (result["trials"][0]["outcome"], len(result["trials"])) == ("faster", 1)
    assert "data" in result["plan"][0]


def test_calls_from_one_line_are_sampled_and_counted():
    write(FOLDS)
    result = verify()
    (fit,) = result["fits"]
    assert (fit["calls"], result["training"]) == (6, "identical")
    assert 55 < fit["before_s"] < 400  # 60 are planted, 20 of them in the two that are timed


def test_where_connections_cannot_be_stopped_later_fits_are_named_and_not_run():
    write(TWO_PHASES.replace("model.load", "raise SystemExit('it went on')\nmodel.load"))
    result = verify(mode="hooks")
    (note,) = [note for note in result["notes"] if "not reached" in note]
    assert ("train.py:12" in note, "--all-fits" in note, len(result["fits"])) == (True, True, 1)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.data")
def test_an_edit_that_hides_an_epochs_length_is_scaled_to_the_same_length():
    script = """\
import tensorflow as tf
from tests.support.stack import *
data = tf.data.Dataset.from_tensor_slices(arrays(8)).repeat(100_000).batch(BATCH)
small_model().fit(data, epochs=2, verbose=0)
"""
    write(script, script.replace("fit(data", "fit(data.unbatch().batch(BATCH)"))
    result = verify()
    assert (result["before_s"] > 100, 0.1 < result["speedup"] < 5) == (True, True)


def test_an_earlier_watched_run_says_how_many_epochs_to_expect():
    write("""\
from tests.support.stack import *
stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=5)
small_model().fit(Batches(10, 0.03), epochs=1000, callbacks=[stop], verbose=0)
""")
    watched = script_env(KERAS_GPUWATCH="1")
    subprocess.run([sys.executable, "train.py"], env=watched, check=True, capture_output=True)
    result = verify()
    assert result["fits"][0]["before_s"] < 60  # all of its epochs would take 300
    assert "last watched run" in result["assumed"][0]
