"""Data is recognised by the package that its class is really from."""

from numpy.random import default_rng

from keras_gpuwatch.backends.keras.layers import is_keras
from keras_gpuwatch.backends.keras.loaders import describe_loader, is_a
from keras_gpuwatch.tune.live.object_state import ObjectState


def test_a_module_whose_name_only_holds_a_librarys_is_not_that_library():
    loader = type("Birds", (), {"__module__": "fine_grained"})()
    assert describe_loader(loader, {}, "jax").kind == "other"


def test_what_cython_made_is_nobodys():
    """The `__module__` of such a class can be a descriptor, and not a string."""
    nameless = type("Nameless", (), {"__module__": property()})
    for value in (default_rng, type(default_rng), nameless()):
        assert not is_a(value, "keras", "")
        assert not is_keras(value, "Layer")
        assert describe_loader(value, {}, "jax").kind == "other"
        assert ObjectState([value]).obstacles == []
