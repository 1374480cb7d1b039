"""What a killed `try` of another release left behind is never thrown away."""

from pathlib import Path

import pytest

from keras_gpuwatch.tune.contain.effects import CannotContain
from keras_gpuwatch.tune.contain.occupancy import Occupancy


def test_a_journal_that_cannot_be_read_is_refused_and_kept():
    folder = Path(".keras-gpuwatch")
    folder.mkdir()
    files = {"owner": "4242 1700000000.5", "journal": '{"path": "model.keras"}\n', "1": "weights"}
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(CannotContain, match="with the release that did so"):
        Occupancy(str(Path.cwd()))
    assert {file.name: file.read_text() for file in folder.iterdir()} == files
