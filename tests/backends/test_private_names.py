"""A private name that has gone turns off one feature, with one warning."""

import logging
import sys
from types import ModuleType

import pytest

from keras_gpuwatch import GPUWatch
from keras_gpuwatch.backends import private
from keras_gpuwatch.backends.private_names import Feature, Row
from tests.support.stack import BACKEND, Batches, small_model

LIBRARY = """
import functools
__version__ = "1.10.0.dev1"
limit = 3

def decorated(function):
    return functools.wraps(function)(lambda *args: function(*args))

class Base:
    @decorated
    def __init__(self):
        self._on_instance = None

class Thing(Base):
    def run(self):
        local = self.other(_keyword=True)
        return lambda: local
"""


@pytest.fixture
def use_table(monkeypatch):
    def use(*rows):
        monkeypatch.setattr(private, "TABLE", rows)
        monkeypatch.setattr(private, "_PACKAGES", ["keras", "tf_keras", "library"])
        monkeypatch.setattr(private, "_reasons", {})
        private._missing_from.cache_clear()

    yield use
    private._missing_from.cache_clear()


@pytest.mark.parametrize(
    ("owner", "names", "conditions", "missing"),
    [
        ("library", "limit Thing", {}, []),
        ("library:Thing", "_on_instance run", {}, []),
        ("library:Thing.run", "local _keyword", {}, []),
        ("library.old:Thing|library:Thing", "_old|_on_instance", {}, []),
        ("library:Thing", "_on_instance _gone", {}, ["_gone"]),
        ("library:Base", "run", {}, ["run"]),
        ("library.old:Thing", "run", {}, ["library.old.Thing"]),
        ("library.old", "run", {"if_imported": True}, []),
        ("library", "_gone", {"since": (1, 11)}, []),
        ("library", "_gone", {"before": (1, 10)}, []),
        ("library", "_gone", {"since": (1, 9), "before": (2,)}, ["_gone"]),
        ("library", "_gone", {"backend": "torch"}, []),
        ("library", "_gone", {"backend": "jax"}, ["_gone"]),
    ],
)
def test_what_counts_as_missing(use_table, monkeypatch, owner, names, conditions, missing):
    library = ModuleType("library")
    exec(LIBRARY, vars(library))
    monkeypatch.setitem(sys.modules, "library", library)
    use_table(Row(owner, names, Feature.INPUT, **conditions))
    assert [found.name for found in private.missing_names("jax")] == missing


@pytest.mark.fit
def test_this_stack_has_every_name():
    assert private.missing_names(BACKEND) == []


@pytest.mark.fit
@pytest.mark.parametrize(
    "feature", [Feature.INPUT_WAIT, Feature.INPUT, Feature.PLACEMENT, Feature.FLAG, Feature.TRYING]
)
def test_only_the_feature_that_needs_a_name_goes_off(use_table, caplog, feature):
    use_table(Row("keras:Model", "_gone _gone_too", feature))
    with caplog.at_level(logging.WARNING, "keras_gpuwatch"):
        for _ in range(2):
            watch = GPUWatch(verbose=False)
            small_model().fit(Batches(12), epochs=2, callbacks=[watch], verbose=0)
    report = watch.report
    assert report.complete
    assert (report.input_wait_share is None) == (feature is Feature.INPUT_WAIT)
    assert (report.inputs.loader.kind == "other") == (feature is Feature.INPUT)
    assert (report.devices.placement is None) == (feature is Feature.PLACEMENT)
    said = {record.getMessage() for record in caplog.records}
    if feature is Feature.TRYING:
        assert not said
        assert "`_gone`" in private.why_off(feature)
    else:
        assert {message.split(" is off, because ")[0] for message in said} == {
            f"keras-gpuwatch: {feature.value}"
        }
        assert len(caplog.records) == 1
