"""`keras-gpuwatch try` and `verify` on a `.ipynb` file."""

import json
import sys
from pathlib import Path

import pytest

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.tune.notebook.file import cells_of
from tests.support.commands import MODES, finish, folder_state, run_json, start
from tests.tune.notebook.books import as_jupyter

CELLS = (
    "%load_ext keras_gpuwatch\n%matplotlib inline\n%pip install no-such-package",
    "from tests.support.stack import *\n\nsteps = int(open('steps.txt').read())",
    "model = small_model()\ndata = Batches(steps, 0.04)\nopen('made.txt', 'w').close()",
    "%%time\nmodel.fit(data, epochs=200, verbose=0)",
    "display(model.evaluate(*arrays(2), verbose=0))",
)


@pytest.mark.fit
def test_fix_edits_one_cell_of_a_notebook_that_runs_in_its_own_folder():
    path = Path("my work/train.ipynb")
    path.parent.mkdir()
    path.write_bytes(original := as_jupyter(*CELLS))
    path.with_name("steps.txt").write_text("40")
    options = ("--fix", "--only=loader_workers", "--seconds=40")
    result = run_json("try", *options, command=[str(path)])
    verified = result["verified"]
    assert verified["training"] in ("identical", "equivalent")
    assert verified["before_s"] > 320 > verified["after_s"]
    assert (result["written"], Path(f"{path}.orig").read_bytes()) == ([str(path)], original)
    edited = cells_of(path.read_bytes())["5"]
    assert edited.startswith("%%time\n")
    assert "workers" in edited
    assert path.read_bytes() == as_jupyter(*CELLS[:3], edited, CELLS[4])
    assert result["patch"].startswith(f"--- {path}, cell 5\n")
    assert verified["place"].startswith("train.ipynb, cell 5, line ")
    assert not path.with_name("made.txt").exists()


@pytest.mark.fit
def test_verify_runs_each_version_and_names_the_cell_that_it_did_not_cover():
    fit = "model.fit(*arrays(4), epochs={}, verbose=0)"
    start_up = "from tests.support.stack import *\nmodel = small_model()"
    Path("old.ipynb").write_bytes(as_jupyter(start_up, fit.format(3)))
    Path("new.ipynb").write_bytes(as_jupyter(start_up, fit.format(2), "\nmodel.save('a.keras')"))
    options = ("--before=old.ipynb", "--seconds=1")
    result = run_json("verify", *options, command=["new.ipynb"], status=1)
    assert result["training"] == "different"
    assert "epochs" in result["why"]
    assert result["not_covered"][0].startswith("new.ipynb, cell 4, line 2 (`model.save(")


@pytest.mark.parametrize("mode", MODES)
def test_shell_lines_install_nothing_and_cells_out_of_order_are_named(mode):
    cells = (
        "import sys\nword = 'hello'\n%env GREETING=set\n%pip install a",
        "!{sys.executable} -m pip -q install 'b>1;c' && echo {word} > said\nsaid = !cat said",
        "%%bash\nsudo apt-get install -y c\necho in bash > bash.txt",
        "import os\nprint('RESULT', said, os.environ['GREETING'], os.path.exists('bash.txt'))",
        "print(later)",
        "\nlater = 1",
    )
    Path("train.ipynb").write_bytes(as_jupyter(*cells))
    before = folder_state()
    told = finish(start("try", mode=mode, command=["train.ipynb"]), status=2)[1]
    assert told.count("keras-gpuwatch: skipped `") == 3
    runs_programs = mode == "kernel" and sys.platform == "linux"
    assert f"RESULT {['hello'] if runs_programs else []} set {runs_programs}" in told
    assert "train.ipynb, cell 6, line 1\n    print(later)" in told
    assert "`later` is set only further down, at train.ipynb, cell 7, line 2." in told
    assert folder_state() == before


def test_refusals_come_before_anything_runs(capsys):
    Path("a.ipynb").write_bytes(as_jupyter("x = 1"))
    Path("saved.ipynb").write_text(json.dumps(json.loads(as_jupyter("x = 1"))))
    Path("broken.ipynb").write_text("{")
    for words, why in {
        "try none.ipynb": "there is no file none.ipynb",
        "try broken.ipynb": "broken.ipynb is not a notebook",
        "try a.ipynb --fix": "Put `--fix` before its name",
        "verify --before broken.ipynb a.ipynb": "the earlier version of a.ipynb is not a notebook",
        "verify --before saved.ipynb a.ipynb": "the code in a.ipynb is the same in both versions",
    }.items():
        assert main(words.split()) == 2
        assert why in capsys.readouterr().err
