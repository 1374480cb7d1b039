"""A notebook as one script, and edits of that script as edits of its cells."""

import ast

import pytest

from keras_gpuwatch.backends.cells import place_among_cells
from keras_gpuwatch.diagnosis.next_steps import verify_command
from keras_gpuwatch.record.source import Source
from keras_gpuwatch.tune.notebook.cells import script_of
from keras_gpuwatch.tune.notebook.file import (
    NotANotebook,
    NotebookFile,
    carried_over,
    cells_of,
    diff_by_cell,
)
from keras_gpuwatch.tune.observe.edit import ChangedFile
from keras_gpuwatch.tune.observe.statements import changed_statements
from keras_gpuwatch.tune.patch.source_file import ByHand, name_of
from tests.support.viewing import made_report
from tests.tune.notebook.books import SAVERS, as_jupyter

BEFORE = (
    "!pip install a \\\n    b\nimport keras\n%matplotlib inline",
    "%%bash\necho fit(",
    "  model.compile('sgd')\n  files = !ls\n",
    "%%time\n# Train.\nmodel.fit(data)",
    "for fold in folds:\n    %time model.evaluate(data)",
)
AFTER = (
    "!pip install a \\\n    b\nimport keras\nimport tensorflow as tf\n%matplotlib inline",
    BEFORE[1],
    "  model.compile('sgd', steps_per_execution=8)\n  files = !ls\n",
    "%%time\ndata.workers = 4\n# Train.\nmodel.fit(data)\ndone()",
    "for fold in folds:\n    %time model.evaluate(data, verbose=0)",
)


def call(file, name):
    return next(node for node in file.calls() if name_of(node) == name)


@pytest.mark.parametrize("saved", SAVERS.values(), ids=SAVERS)
def test_an_edit_gives_the_file_that_its_editor_would_have_saved(saved):
    file = NotebookFile(saved(*BEFORE))
    assert file.edited() == saved(*BEFORE)
    fit = call(file, "fit")
    file.module_name("tensorflow", fit)
    file.set_argument(call(file, "compile"), "steps_per_execution", "8")
    file.add_before(fit, ["data.workers = 4"])
    file.add_after(file.statement_of(fit), ["done()"])
    file.set_argument(call(file, "evaluate"), "verbose", "0")
    assert file.edited() == saved(*AFTER)


def test_an_edit_that_would_displace_a_cell_magic_is_left_to_the_user():
    file = NotebookFile(as_jupyter("%%time\nmodel.fit(data)"))
    file.module_name("tensorflow", call(file, "fit"))
    with pytest.raises(ByHand, match="`%` or `!` lines"):
        file.edited()


def test_every_line_keeps_its_place_and_the_script_compiles():
    cells = (
        *BEFORE,
        "x = 1",
        "\n\nfrom __future__ import (annotations,\n    division)\nglobal x\nlast()",
        "text = '''\n%not a magic\n'''\nshare = (5\n% 2)\nlen?",
        "pip install more",
        "some words of prose\n",
    )
    script = script_of(cells_of(as_jupyter(*cells)))
    compile(script, "train.ipynb", "exec")
    places = {
        name_of(node): place_among_cells("/a/train.ipynb", script.split("\n"), node.lineno)
        for node in ast.walk(ast.parse(script))
        if isinstance(node, ast.Call)
    }
    assert places == {
        "get_ipython": places["get_ipython"],
        "system": "train.ipynb, cell 2, line 1",
        "run_cell_magic": "train.ipynb, cell 3, line 1",
        "compile": "train.ipynb, cell 4, line 1",
        "fit": "train.ipynb, cell 5, line 3",
        "evaluate": "train.ipynb, cell 6, line 2",
        "last": "train.ipynb, cell 8, line 6",
        "run_line_magic": "train.ipynb, cell 10, line 1",
        "SyntaxError": "train.ipynb, cell 11, line 1",
    }
    assert "\n%not a magic\n" in script


def test_the_next_step_names_the_notebook():
    report = made_report(source=Source("my.ipynb, cell 4, line 2"))
    assert verify_command(report) == "`keras-gpuwatch verify my.ipynb`"


def test_the_diff_is_by_cell():
    diff = diff_by_cell("a.ipynb", as_jupyter("x = 1", "y = 1"), as_jupyter("x = 1", "y = 2"))
    assert diff == "--- a.ipynb, cell 3\n+++ a.ipynb, cell 3\n@@ -1 +1 @@\n-y = 1\n+y = 2\n"


def test_an_edit_survives_a_save_that_changes_no_code():
    old, new, saved = as_jupyter(*BEFORE), as_jupyter(*AFTER), SAVERS["Colab"]
    assert carried_over(old, new, saved("", *BEFORE, "")) == saved("", *AFTER, "")
    assert carried_over(old, new, saved(*BEFORE, "x = 1")) is None


def test_our_own_magics_and_new_outputs_are_no_part_of_an_edit():
    after = SAVERS["Colab"]("%load_ext keras_gpuwatch", *BEFORE, "%gpuwatch verify a.ipynb")
    assert not any(changed_statements(ChangedFile("a.ipynb", as_jupyter(*BEFORE), after)).values())


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "Jupyter could open"),
        (b"[1]", "Jupyter could open"),
        (b"<<<<<<< HEAD\n" + as_jupyter("x"), "Jupyter could open"),
        (as_jupyter("x").decode().encode("utf-16"), "not in UTF-8"),
        (
            as_jupyter("x").replace(b'{},\n "nb', b'{"kernelspec": {"language": "R"}},\n "nb'),
            "in R, and not in Python",
        ),
    ],
    ids=["empty", "a list", "a conflict", "UTF-16", "R"],
)
def test_what_is_no_notebook_is_named(data, why):
    with pytest.raises(NotANotebook, match=why):
        cells_of(data)
