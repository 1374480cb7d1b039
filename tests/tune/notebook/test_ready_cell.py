"""The cell that `%%gpuwatch try` adds, and the calls that it finds in earlier cells."""

from types import SimpleNamespace

import pytest

from keras_gpuwatch.record.source import Site, Sites, Source
from keras_gpuwatch.tune.notebook.kernel_cells import KernelCells
from keras_gpuwatch.tune.notebook.ready_cell import ready_cell
from keras_gpuwatch.tune.patch.source_file import ByHand

SCRIPT = """\
files = download()
def load(file):
    return read(file)
data = listed(files)
data = data.map(load)
print(data)
sample = next(iter(data))
data = data.batch(8)
model = build(sample)
callbacks = [Stopping()]
callbacks.append(ModelCheckpoint())
loader = Loader()
loader.size = 8
def warm_up(data):
    return model.fit(data)
first = warm_up(data)
second = model.fit(data, callbacks=[ModelCheckpoint()])
model.fit(data, callbacks=callbacks, validation_data=loader, initial_epoch=first.epoch[-1])
plot()
"""
FIT = "".join(SCRIPT.splitlines(keepends=True)[-2:]).rstrip()
PIPELINE = "data = listed(files)\ndata = data.map({})\ndata = data.batch(8)\n"


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        ("map(load)", "map(load, 4)", PIPELINE.format("load, 4")),
        (
            "def load",
            "@kept\ndef load",
            "@kept\ndef load(file):\n    return read(file)\n\n" + PIPELINE.format("load"),
        ),
        ("\nmodel.fit", "\nloader.workers = 4\nmodel.fit", "loader.workers = 4\n"),
        ("Loader()", "Loader(4)", "loader = Loader(4)\nloader.size = 8\n"),
        (
            "ModelCheckpoint",
            "Background",
            "callbacks = [Stopping()]\ncallbacks.append(Background())\n",
        ),
    ],
)
def test_only_what_carries_an_edit_to_the_fit_runs_again(old, new, again):
    assert ready_cell(SCRIPT, SCRIPT.replace(old, new), 2, "model", []) == again + FIT


def test_the_model_is_never_made_again():
    with pytest.raises(ByHand, match="`model` itself"):
        ready_cell(SCRIPT, SCRIPT.replace("build(", "build(4, "), 2, "model", [])


@pytest.mark.parametrize(
    ("history", "line"),
    [
        (["model.compile(1)", "other.compile(2)", "re.compile(3)"], "model.compile(1)"),
        (["model.compile(1)", "model.compile(2)", "model.compile(1)"], "model.compile(1)"),
        (["def f():\n m.compile(1)", "def f():\n m.compile(2)", "model = f()"], " m.compile(2)"),
        (["model.compile(1)", "model = load_model()"], None),
    ],
)
def test_the_compile_that_counts_is_the_last_of_that_model(history, line):
    pytest.importorskip("IPython")
    cell = "%%gpuwatch try\nmodel.fit()"
    shell = SimpleNamespace(history_manager=SimpleNamespace(input_hist_raw=["", *history, cell]))
    cells = KernelCells(shell, cell)
    lines = cells.script.splitlines()
    fit = Site(cells.filename, "fit", len(lines))
    found = cells.sites(Sites(fit=fit), Source(model="model")).compile
    assert (found and lines[found.line - 1]) == line
