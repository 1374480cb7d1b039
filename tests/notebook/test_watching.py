"""One notebook, run once in a real kernel, and saved as a front end would save it."""

import re
from typing import NamedTuple

import pytest

from tests.support.stack import keras, script_env
from tests.support.viewing import Parsed

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytestmark = pytest.mark.fit

CELLS = {
    "load": "%load_ext keras_gpuwatch",
    "set up": f"""

import time
import numpy as np
import {keras.__name__} as keras
from IPython.display import clear_output

class Batches(keras.utils.Sequence):
    def __init__(self, count, delay_s=0.0):
        super().__init__()
        self.count, self.delay_s = count, delay_s

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return np.ones((4, 8), "float32"), np.ones((4, 1), "float32")

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)], name="net")
model.compile("sgd", "mse")""",
    "starved": "\nepochs = 4\nhistory = model.fit(Batches(30, 0.05), epochs=epochs)",
    "clearing": """
def redraw(epoch, logs):
    clear_output(wait=epoch != 1)
    print("plot", epoch)

plotting = keras.callbacks.LambdaCallback(on_epoch_end=redraw)
history = model.fit(Batches(8), epochs=3, callbacks=[plotting], verbose=0)""",
    "tiny": "history = model.fit(Batches(1), verbose=0)",
    "timed": "%%time\n\nepochs = 1\nhistory = model.fit(Batches(12), verbose=0)",
    "folds": "for fold in range(2):\n    model.fit(Batches(25, 0.05), verbose=0)",
    "raising": """
def fail(batch, logs):
    assert batch < 6

failing = keras.callbacks.LambdaCallback(on_batch_begin=fail)
model.fit(Batches(12), callbacks=[failing], verbose=0)""",
    "command": "%gpuwatch report logs --all",
    "unload": "%unload_ext keras_gpuwatch",
    "unwatched": "history = model.fit(Batches(12), verbose=0)",
}


class Ran(NamedTuple):
    outputs: list  # as saved
    messages: list  # as sent

    @property
    def panels(self):
        bundles = (output.data for output in self.outputs if output.output_type == "display_data")
        return [bundle for bundle in bundles if bundle["text/plain"]]

    @property
    def printed(self):
        return "".join(output.get("text", "") for output in self.outputs)


def run_notebook(sources, folder):
    """Return what each cell showed."""
    messages = [[] for _ in sources]

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            messages[index].append(message)
            return super().process_message(message, cell, index)

    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    Client(book, timeout=200, allow_errors=True).execute(cwd=str(folder), env=script_env())
    nbformat.validate(book)
    return [Ran(cell.outputs, sent) for cell, sent in zip(book.cells, messages, strict=True)]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cells = run_notebook(list(CELLS.values()), tmp_path_factory.mktemp("notebook"))
    return dict(zip(CELLS, cells, strict=True))


def both_forms(bundle):
    html = bundle["text/html"].partition("</style>")[2]
    return Parsed(html).text, " ".join(bundle["text/plain"].replace("`", "").split())


def test_one_panel_follows_the_fit_and_is_saved_as_its_summary(ran):
    updates = [
        message["content"]["data"]
        for message in ran["starved"].messages
        if message["msg_type"] == "update_display_data"
    ]
    *live, last = updates
    for text in both_forms(live[-1]):
        for part in ("Running", "Training on", "starved for input", "input wait", "GPU", " left."):
            assert part in text
    (panel,) = ran["starved"].panels
    assert panel == last
    for text in both_forms(panel):
        assert "120 steps" in text and "starved for input" in text
        assert "Running" not in text


def test_the_panel_needs_nothing_else_and_folds_the_rest_away(ran):
    (panel,) = ran["starved"].panels
    assert panel.keys() == {"text/html", "text/plain"}
    html = panel["text/html"]
    assert not re.search(r"<script|<iframe|<img|src=|href=|url\(|@import", html)
    assert html.index("Start here") < html.index("More: every") < html.index("Readings")
    assert len(html) < 40_000


def test_the_progress_bar_is_not_cut_by_any_output_of_ours(ran):
    kinds = [output.get("name", output.output_type) for output in ran["starved"].outputs]
    assert "display_data" not in kinds[kinds.index("stdout") :]
    assert "Epoch 4/4" in ran["starved"].printed
    assert "keras-gpuwatch" not in ran["starved"].printed


def test_the_panel_survives_a_callback_that_clears_the_output(ran):
    (panel,) = ran["clearing"].panels
    assert "24 steps" in panel["text/plain"]
    assert ran["clearing"].printed == "plot 2\n"
    added = [
        message for message in ran["clearing"].messages if message["msg_type"] == "display_data"
    ]
    assert len(added) == 4  # at the start, and after each clearing


def test_places_are_cells_and_lines_as_the_editor_numbers_them(ran):
    for text in both_forms(ran["starved"].panels[0]):
        assert "net at cell [3], line 3" in text
        assert "cell [2], line 17" in text  # the loader's `sleep`
        assert not re.search(r"ipykernel_\d|ipython-input", text)
    assert "net at cell [6], line 4" in ran["timed"].panels[0]["text/plain"]


def test_every_next_step_works_in_a_notebook(ran):
    for text in both_forms(ran["starved"].panels[0]):
        assert "%%gpuwatch try" in text and "load_report('logs" in text
        assert not re.search(r"keras-gpuwatch (try|verify|report|doctor)|tensorboard|YOUR_SC", text)
    assert "fit at cell [3], line 3" in ran["command"].printed


def test_a_tiny_fit_leaves_nothing_and_a_loops_later_fit_only_its_verdict(ran):
    assert ran["tiny"].panels == []
    first, second = (panel["text/plain"] for panel in ran["folds"].panels)
    assert "Fix" in first and "Fix" not in second
    assert "starved for input" in second


def test_a_fit_that_raises_keeps_its_error_and_its_panel_says_so(ran):
    (panel,) = ran["raising"].panels
    assert "ended early with AssertionError, after 6 steps" in panel["text/plain"]
    errors = {
        name: [output.ename for output in cell.outputs if "ename" in output]
        for name, cell in ran.items()
    }
    assert {name: found for name, found in errors.items() if found} == {
        "raising": ["AssertionError"]
    }


def test_unloading_the_extension_ends_the_watching(ran):
    assert ran["unwatched"].panels == []


def test_a_cell_is_found_under_a_magic_and_after_it_was_run_again(tmp_path):
    here = "print(place(sys._getframe().f_code.co_filename, sys._getframe().f_lineno))"
    sources = [
        "import sys\nfrom keras_gpuwatch.backends.places import place",
        f"x = 1\n{here}",
        f"x = 1\n{here}",
        f"%%capture shown\n\n%pwd\n{here}",
        "shown.show()",
        f"x = 2\n%time {here}",
    ]
    printed = [cell.printed.partition("\n")[0] for cell in run_notebook(sources, tmp_path)]
    assert printed[1:] == [
        "cell [2], line 2",
        "cell [3], line 2",
        "",
        "cell [4], line 4",
        "cell [6]",
    ]
