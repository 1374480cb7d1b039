"""What the source says of the Keras calls that are still to come."""

import runpy
import sys
from pathlib import Path

import pytest

from keras_gpuwatch.tune.later_calls import later_calls


class Reached(Exception):
    pass


class Model:
    def fit(self, *arguments):
        raise Reached(later_calls(sys._getframe(1)))


def lines_after_first_fit(source):
    Path("train.py").write_text(source)
    with pytest.raises(Reached) as reached:
        runpy.run_path(str(Path("train.py").resolve()), {"model": Model(), "go": True})
    later = reached.value.args[0]
    return [
        [int(place.rpartition(":")[2]) for place in places]
        for places in (later.fits, later.others, later.again)
    ]


@pytest.mark.parametrize(
    ("source", "fits", "others", "again"),
    [
        ("model.fit()\nmodel.save()\nprint(1)", [], [], []),
        ("model.fit()\nmodel.fit()\nmodel.evaluate()", [2], [3], []),
        ("go or model.predict()\nmodel.fit(\n  go or model.predict()\n)", [], [], []),
        ("print(model.fit(), model.evaluate())", [], [1], []),
        ("if go:\n  model.fit()\nelse:\n  model.fit()", [], [], []),
        ("for k in 1, 2:\n  go or model.predict()\n  model.fit()", [], [2], [3]),
        ("[model.fit() for k in (1, 2)]", [], [], [1]),
        ("def train():\n  model.fit()\ntrain()", [], [], []),
        ("def train():\n  model.fit()\ntrain()\ntrain()", [4], [], []),
        ("def train():\n  model.fit()\nfor k in 1, 2:\n  train()", [], [], [2]),
        ("model.fit()\ndef a():\n  model.fit()\ndef b():\n  a()\nstudy.optimize(b)", [6], [], []),
        ("model.fit()\ndef unused():\n  model.fit()", [], [], []),
        ("class T:\n def go(s):\n  model.evaluate()\nt = T()\nmodel.fit()\nt.go()", [], [6], []),
        ("model.fit()\nimport json, colorsys", [], [], []),
    ],
)
def test_the_lines_that_may_still_call_keras(source, fits, others, again):
    assert lines_after_first_fit(source) == [fits, others, again]


def test_a_module_of_the_users_that_is_imported_later_may_fit(monkeypatch):
    Path("second_phase.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    assert lines_after_first_fit("model.fit()\nimport second_phase")[0] == [2]
