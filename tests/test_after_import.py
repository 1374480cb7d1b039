import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from keras_gpuwatch.after_import import after_import


@pytest.fixture
def write(tmp_path, monkeypatch, request):
    """Gives what writes a module of a new name, and returns that name."""
    name = f"module_of_{request.node.name}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return name

    yield write
    sys.modules.pop(name, None)


def test_hooks_run_once_in_order_and_the_module_keeps_its_own_loader(write):
    name, seen = write("value = 1"), []
    after_import(name, lambda module: seen.append(("first", module.value)))
    after_import(name, lambda module: seen.append(("second", module.value)))
    assert importlib.util.find_spec(name).loader.get_source(name) == "value = 1"
    assert seen == []
    module = importlib.import_module(name)
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    importlib.reload(module)
    after_import(name, lambda module: seen.append(("late", module.value)))
    assert seen == [("first", 1), ("second", 1), ("late", 1)]


def test_a_hook_outlasts_a_failed_import(write):
    name, seen = write("raise ValueError"), []
    after_import(name, seen.append)
    with pytest.raises(ValueError):
        importlib.import_module(name)
    write("import sys; sys.modules[__name__] = 'another in its place'")
    importlib.import_module(name)
    assert seen == ["another in its place"]


def test_a_module_that_is_not_installed_stays_so():
    after_import("a_module_that_nobody_has", print)
    assert importlib.util.find_spec("a_module_that_nobody_has") is None


def test_another_librarys_hook_on_the_same_module_also_runs(write):
    wrapt = pytest.importorskip("wrapt")
    name, seen = write(""), []
    after_import(name, lambda _: seen.append("ours"))
    wrapt.register_post_import_hook(lambda _: seen.append("theirs"), name)
    importlib.import_module(name)
    assert sorted(seen) == ["ours", "theirs"]
