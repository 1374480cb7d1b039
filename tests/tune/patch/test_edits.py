"""Each change as an edit, in the styles that people write."""

import ast
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.inputs import Loader, Stage
from keras_gpuwatch.record.source import Site, Sites, Source
from keras_gpuwatch.tune.patch.patch import FitEdits, has_more_fits, make_patch, reader, write
from keras_gpuwatch.tune.patch.source_file import ByHand, name_of
from tests.support.records import fit

T, V = "training", "validation"


def sites_in(data, stages="", validation="", runs=1, path="train.py"):
    """Each stage is named by its method, and is the first such call in the file."""
    calls = sorted(
        (node for node in ast.walk(ast.parse(data)) if isinstance(node, ast.Call)),
        key=lambda call: (call.end_lineno, call.end_col_offset),
    )

    def site(name, count=1):
        call = next((one for one in calls if name_of(one) == name), None)
        return call and Site(path, name, call.end_lineno, call.end_col_offset, count)

    by_data = {T: stages, V: validation}
    pipelines = {
        key: tuple(site(one, runs) for one in names.split()) for key, names in by_data.items()
    }
    loaders = {T: site("DataLoader")} if site("DataLoader") else {}
    return Sites(site("fit"), site("compile"), "Dense", loaders, pipelines)


def patched(source, *changes, loader=None, keras2=False, **how):
    data = source if isinstance(source, bytes) else source.encode()
    Path("train.py").write_bytes(data)
    report = replace(fit(loader=loader or Loader(), keras2=keras2), source=Source(model="model"))
    return make_patch(
        [FitEdits(sites_in(data, **how), report, [("Do it.", changes)])], (), reader(0)
    )


def edited(source, *changes, **how):
    patch = patched(source, *changes, **how)
    assert not patch.by_hand, patch.by_hand
    (new,) = (new for _, new in patch.files.values())
    return new if isinstance(source, bytes) else new.decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("m.compile()", "m.compile(jit_compile=True)"),
        ("m.compile('sgd', (loss))  # ü", "m.compile('sgd', (loss), jit_compile=True)  # ü"),
        ("é = m.compile('sgd', jit_compile=False)", "é = m.compile('sgd', jit_compile=True)"),
        ("m.compile(\n  'sgd',  # why)\n)", "m.compile(\n  'sgd',  # why)\n  jit_compile=True,\n)"),
        ("m.compile(\n  'sgd'  # why\n)", "m.compile(\n  'sgd',  # why\n  jit_compile=True\n)"),
        (
            "m.compile('a',\n          'b')",
            "m.compile('a',\n          'b',\n          jit_compile=True)",
        ),
        ("m.compile(\n  'a', 'b',\n)", "m.compile(\n  'a', 'b', jit_compile=True,\n)"),
        ("m.compile('a', run_eagerly=True)", "m.compile('a', jit_compile=True)"),
    ],
)
def test_an_argument_is_added_in_the_calls_own_style(before, after):
    assert edited(before, kinds.Compile(jit=True)) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("m.compile('a', run_eagerly=True)", "m.compile('a')"),
        ("m.compile(run_eagerly=True, loss='a')", "m.compile(loss='a')"),
        ("m.compile(\n  'a',\n  run_eagerly=True,\n)", "m.compile(\n  'a',\n)"),
    ],
)
def test_an_argument_is_removed(before, after):
    assert edited(before, kinds.Compile(False, True)) == after


@pytest.mark.parametrize(
    "start", [b"\xef\xbb\xbf# \xc3\xa9\r\n", b"# coding: latin-1\r\n# \xe9\r\n"]
)
def test_the_encoding_and_line_ends_are_kept_and_git_applies_the_diff(start):
    source = start + b"import keras\r\nif x:\r\n\tm.fit(data)"
    patch = patched(source, kinds.NoAutotune(T))
    Path("patch").write_bytes(patch.diff)
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply", "patch"], check=True)
    assert Path("train.py").read_bytes() == start + (
        b"import keras\r\nimport tensorflow as tf\r\nif x:\r\n\toptions = tf.data.Options()\r\n"
        b"\toptions.autotune.enabled = False\r\n\tm.fit(data.prefetch(2).with_options(options))"
    )


def test_a_cache_for_a_helper_that_returns_a_tuple():
    source = "a, b = helper()\na = a.map(augment)\nm.fit(a, validation_data=b)\n"
    changes = kinds.Cache(T, 0, 960, 32), kinds.Cache(V, 0)
    assert edited(source, *changes, stages="none map", validation="none") == (
        "a, b = helper()\na = a.unbatch().cache().shuffle(960).batch(32).map(augment)\n"
        "m.fit(a, validation_data=b.cache())\n"
    )


def test_stages_are_moved_and_made_parallel():
    source = "import tensorflow\nd = d.map(f)\nd = d.batch(n)\nm.fit(d)\n"
    changes = kinds.Move(T, 1, 0), kinds.ParallelMap(T, 0, -1)
    assert edited(source, *changes, stages="map batch") == (
        "import tensorflow\n"
        "d = d.batch(n).map(f, num_parallel_calls=tensorflow.data.AUTOTUNE)\nm.fit(d)\n"
    )
    loader = Loader(stages=(Stage("Map"), Stage("Batch"), Stage("Skip", size=3)))
    source = "m.fit(\n  d\n  .map(f)\n  .batch(8)\n  .skip(3)\n)"
    assert edited(source, kinds.Move(T, 2, 0, 24), stages="map batch skip", loader=loader) == (
        "m.fit(\n  d\n  .skip(24)\n  .map(f)\n  .batch(8)\n)"
    )


def test_workers_for_each_kind_of_loader():
    change = kinds.Workers(T, 4, builds_first=True)
    lines = edited("x = 1\n\n\n# Train.\nmodel.fit(Photos(32))\n", change).splitlines()
    assert lines[3:5] == ["train_data = Photos(32)", "train_data.workers = 4"]
    assert lines[5].startswith("model.test_on_batch(*train_data[0])")
    assert lines[6:] == ["# Train.", "model.fit(train_data)"]
    change = kinds.Workers(T, 4, processes=True)
    assert (
        edited("m.fit(d)", change, keras2=True) == "m.fit(d, workers=4, use_multiprocessing=True)"
    )
    source, loader = "m.fit(DataLoader(d, num_workers=0))", Loader("DataLoader")
    assert edited(source, change, loader=loader) == "m.fit(DataLoader(d, num_workers=4))"


def test_the_unsafe_changes():
    source = "import keras\nm = Sequential([Dense(9), Dense(1)])\nm.compile()\nm.fit(x, y, SIZE)\n"
    assert edited(source, kinds.Policy("mixed_float16"), kinds.BatchSize(64, 2)) == (
        'import keras\nkeras.mixed_precision.set_global_policy("mixed_float16")\n'
        'm = Sequential([Dense(9), Dense(1, dtype="float32")])\n'
        "m.compile()\nm.fit(x, y, 2 * SIZE)\n"
    )


HELPER = "def make(d):\n    return d.map(f).batch(8)\nm.fit(make(a), validation_data=make(b))\n"


def test_a_shared_helper_is_edited_only_where_that_suits_every_caller():
    how = {"stages": "map batch", "validation": "map batch", "runs": 2}
    assert "d.map(f).cache().batch(8)" in edited(HELPER, kinds.Cache(T, 0), **how)
    assert "another caller" in patched(HELPER, kinds.Cache(T, 0, shuffle=9), **how).by_hand[0]
    with_test = HELPER + "m.evaluate(make(c))\n"
    assert "another caller" in patched(with_test, kinds.Cache(T, 0), **how).by_hand[0]
    assert "num_parallel_calls=2" in edited(with_test, kinds.ParallelMap(T, 0, 2), **how)


@pytest.mark.parametrize(
    ("source", "change", "why"),
    [
        ("m.compile(**options)", kinds.Compile(True), "`**`"),
        ("m.compile(run_eagerly=args.debug)", kinds.Compile(True), "`args.debug`"),
        (
            "m.compile(\n  run_eagerly=True,  # for print\n)",
            kinds.Compile(False, True),
            "a comment",
        ),
        (
            "m.compile()\nm.fit(a)\nm.fit(b, steps_per_epoch=5)",
            kinds.StepsPerExecution(8),
            "line 3",
        ),
        ("if x: m.fit(d)", kinds.Workers(T, 2), "shares a line"),
        ("a = d.map(f)\nb = a.batch(8)\nm.fit(b)", kinds.Move(T, 1, 0), "other code may use"),
        ("d = d.map(f).batch(8)\nm.fit(d)\nprint(len(d))", kinds.Cache(T, 1, 80, 8), "`len(d)`"),
    ],
)
def test_an_edit_that_is_not_safe_is_left_to_the_user_with_the_reason(source, change, why):
    patch = patched(source, change, stages="map batch")
    assert (patch.files, patch.by_hand[0].startswith("Do it. "), why in patch.by_hand[0]) == (
        {},
        True,
        True,
    )


def test_an_installed_package_or_a_file_that_changed_is_never_edited():
    Path("site-packages").mkdir()
    Path("site-packages/a.py").write_text("")
    with pytest.raises(ByHand, match="installed package"):
        reader(0)(os.path.abspath("site-packages/a.py"))
    patch = patched("m.compile()", kinds.Compile(True))
    with pytest.raises(ByHand, match="changed while the trials ran"):
        reader(time.time_ns() - 10**10)("train.py")
    Path("train.py").write_text("m.compile()  # edited meanwhile")
    with pytest.raises(ByHand, match="was changed"):
        write(patch, lambda path: False)


def test_writing_keeps_the_mode_and_a_way_back():
    patch = patched("m.compile()", kinds.Compile(True))
    Path("train.py.orig").write_text("an earlier backup")
    os.chmod("train.py", 0o750)
    mode = os.stat("train.py").st_mode
    (backup,) = write(patch, lambda path: False)
    assert (Path(backup).name, Path(backup).read_text()) == ("train.py.orig1", "m.compile()")
    assert (os.stat("train.py").st_mode, len(os.listdir())) == (mode, 3)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("m.fit(a)\nscaler.fit(b)", False),
        ("m.fit(a)\nm.fit(b)", True),
        ("for k in a:\n  m.fit(k)", True),
    ],
)
def test_whether_a_script_has_more_fits(source, expected):
    Path("train.py").write_text(source)
    assert has_more_fits(sites_in(source), reader(0)) == expected
