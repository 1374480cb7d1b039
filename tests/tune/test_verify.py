"""`keras-gpuwatch verify` on real scripts, none of which sets a seed."""

import os
from pathlib import Path

import pytest

from tests.support.commands import finish, folder_state, git, run_json, start

SCRIPT = """\
import os, time
import data
from tests.support.stack import keras, np, small_model
assert os.path.basename(__file__) == "train.py" and os.path.exists(data.__file__)
if not os.path.exists("prepared"):
    time.sleep(1)
    open("prepared", "w").close()
small_model().fit(data.Rows(), epochs=50, verbose=0)
raise SystemExit("after the fit")
"""
DATA = """\
import time
from tests.support.stack import keras, np
x = np.random.default_rng().normal(size=(160, 4)).astype("float32")
class Rows(keras.utils.Sequence):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        time.sleep(0.03)
        rows = x[8 * index : 8 * index + 8]
        return rows, rows[:, :1]
"""


def commit(files):
    git("init", "-q")
    for name, text in files.items():
        Path(name).write_text(text)
    git("add", ".")
    git("commit", "-qm", "Train")


@pytest.mark.fit
def test_an_edit_in_an_imported_module_against_git():
    commit(
        {
            "train.py": SCRIPT,
            "data.py": DATA.replace("import time", "from clock import time"),
            "clock.py": "import time",
        }
    )
    os.remove("clock.py")
    Path("data.py").write_text(DATA.replace("        time.sleep(0.03)\n", ""))
    before = folder_state()
    result = run_json("verify", "--seconds=15")
    assert result["training"] in ("identical", "equivalent"), result["why"]
    assert 30 < result["before_s"] < 80  # 30 of which are planted
    assert result["low"] <= result["speedup"] <= result["high"]
    assert result["speedup"] > 1.5
    assert folder_state() == before  # with git's index


@pytest.mark.fit
def test_another_learning_rate_against_a_file():
    Path("data.py").write_text(DATA.replace("0.03", "0"))
    Path("old.py").write_text(SCRIPT)
    Path("train.py").write_text(
        SCRIPT.replace("model()", "model(optimizer=keras.optimizers.SGD(0.011))")
    )
    written, _ = finish(start("verify", "--before", "old.py", "--seconds=5"), 1)
    assert "(different). The learning rate is 0.011, where it was 0.01." in written


def test_a_script_that_differs_from_itself_is_unknown():
    Path("data.py").write_text(DATA.replace("0.03", "0").replace("rng()", "rng(time.time_ns())"))
    Path("old.py").write_text(SCRIPT)
    Path("train.py").write_text(SCRIPT + "# edited\n")
    result = run_json("verify", "--before", "old.py", "--seconds=5", status=1)
    assert (result["training"], "differ too" in result["why"]) == ("unknown", True)


@pytest.mark.parametrize(
    ("earlier", "now", "options", "words"),
    [
        (None, "pass", [], "no git repository"),
        ("pass", "pass", [], "no difference"),
        ("pass", "1", ["--against", "nowhere"], "no commit 'nowhere'"),
        ("pass", "1", ["--before", "absent.py"], "absent.py"),
        ("raise KeyError('planted')", "1", [], "the script as it was failed with exit status 1"),
        ("pass", "1", [], "the script as it was ended without reaching a fit"),
    ],
)
def test_what_cannot_be_verified_gets_one_message(
    earlier, now, options, words, monkeypatch, tmp_path
):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    if earlier is not None:
        commit({"train.py": earlier})
    Path("train.py").write_text(now)
    written, told = finish(start("verify", *options), 2)
    assert (written, words in told.splitlines()[-1]) == ("", True), told


def test_augmentation_that_draws_once_for_a_whole_batch_is_different():
    noisy = DATA.replace("0.03", "0").replace("rows, rows", "rows + noise(rows), rows")
    noisy += "def noise(rows):\n    return np.random.normal(0, 0.1, rows.shape).astype('float32')\n"
    commit({"train.py": SCRIPT, "data.py": noisy})
    Path("data.py").write_text(noisy.replace("rows.shape", "4"))
    result = run_json("verify", "--seconds=5", status=1)
    assert "share one random draw" in result["why"]
