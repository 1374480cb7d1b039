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
from keras_gpuwatch.tune.patch.patch import FitEdits, make_patch, reader, write
from keras_gpuwatch.tune.patch.source_file import ByHand, name_of
from tests.support.records import fit

T, V = "training", "validation"


def sites_in(data, stages="", validation="", shared="", path="train.py", **more):
    """Each stage is named by its method, and is the first such call in the file, or with a number
    after it a later one. Those in `shared` were reached by another caller too."""
    calls = sorted(
        (node for node in ast.walk(ast.parse(data)) if isinstance(node, ast.Call)),
        key=lambda call: (call.end_lineno, call.end_col_offset),
    )

    def site(label, route=0):
        name, _, number = label.partition("#")
        call = next(iter([c for c in calls if name_of(c) == name][int(number or 0) :]), None)
        routes = frozenset([route, *([9] if label in shared.split() else [])])
        return call and Site(path, name, call.end_lineno, call.end_col_offset, route, routes)

    pipelines = {
        key: tuple(site(label, route) for label in labels.split())
        for route, (key, labels) in enumerate({T: stages, V: validation}.items())
    }
    loaders = {T: site("DataLoader")} if site("DataLoader") else {}
    fit_site = site(more.pop("fit", "fit"))
    return Sites(fit_site, site("compile"), "Dense", loaders, pipelines, **more)


def report_of(loader=None, keras2=False, library=None):
    source = Source(model="model", library=library)
    return replace(fit(loader=loader or Loader(), keras2=keras2), source=source)


def patched(source, *changes, loader=None, keras2=False, library=None, others=(), **how):
    data = source if isinstance(source, bytes) else source.encode()
    Path("train.py").write_bytes(data)
    report = report_of(loader, keras2, library)
    edits = FitEdits(sites_in(data, **how), report, [("Do it.", changes)])
    return make_patch([edits], others, reader(0))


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


def test_xla_is_turned_on_in_place_of_running_eagerly_or_is_turned_off():
    with_xla = edited("m.compile('a', run_eagerly=True)", kinds.Compile(True, True))
    assert with_xla == "m.compile('a', jit_compile=True)"
    assert edited(with_xla, kinds.Compile(False)) == "m.compile('a', jit_compile=False)"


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
BOTH = {"stages": "map batch", "validation": "map batch"}


def test_a_shared_helper_gets_one_cache_and_no_shuffle_for_another_caller():
    both = kinds.Cache(T, 0), kinds.Cache(V, 0)
    assert edited(HELPER, *both, **BOTH) == HELPER.replace("map(f)", "map(f).cache()")
    shuffled = kinds.Cache(T, 0, shuffle=9)
    assert "must not be shuffled" in patched(HELPER, shuffled, **BOTH).by_hand[0]
    unseen = {"stages": "map batch", "shared": "map batch"}
    assert "must not be shuffled" in patched(HELPER, shuffled, **unseen).by_hand[0]
    assert "num_parallel_calls=2" in edited(HELPER, kinds.ParallelMap(T, 0, 2), **unseen)


def test_no_cache_in_a_helper_that_also_makes_a_larger_data_set():
    source = HELPER + "m.predict(make(c))\n"
    other = sites_in(source, "map batch", fit="predict", lengths={T: 500})
    patch = patched(source, kinds.Cache(T, 0), others=[other], lengths={T: 10}, **BOTH)
    assert "larger data set" in patch.by_hand[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return d.shuffle(n).map(f).batch(8)", "return d.map(f).cache().shuffle(n).batch(8)"),
        (
            "d = d.shuffle(n)|d = d.map(f)|return d.batch(8)",
            "d = d.map(f).cache().shuffle(n)|return d.batch(8)",
        ),
        (
            "if train:|    d = d.shuffle(n)|d = d.map(f)|return d.batch(8)",
            "d = d.map(f).cache()|if train:|    d = d.shuffle(n)|return d.batch(8)",
        ),
        (
            "if train:|    d = d.shuffle(n)|d = d.map(f)|if train:|    d = g(d)|return d.batch(8)",
            "d = d.map(f).cache()|if train:|    d = d.shuffle(n)|    d = g(d)|return d.batch(8)",
        ),
        (
            "if train:|    d = d.shuffle(n)|return d.map(f).batch(8)",
            "d = d.map(f).cache()|if train:|    d = d.shuffle(n)|return d.batch(8)",
        ),
    ],
)
def test_the_cache_is_for_both_callers_and_the_shuffle_for_training_alone(before, after):
    def script(body):
        lines = "".join(f"    {line}\n" for line in body.split("|"))
        return f"def make(d, train):\n{lines}m.fit(make(a, 1), validation_data=make(b, 0))\n"

    changes = kinds.Cache(T, 1, moves=0), kinds.Cache(V, 0)
    how = {"stages": "shuffle map batch", "validation": "map batch"}
    assert edited(script(before), *changes, **how) == script(after)


@pytest.mark.parametrize("costliest_first", [("fit", "fit#1"), ("fit#1", "fit")])
def test_edits_that_coincide_in_two_fits_are_made_once(costliest_first):
    source = (
        "a, b = images(), helper()\nv = helper()\nm.compile()\n"
        "m.fit(a, validation_data=v)\nm.fit(a, validation_data=v)\n"
    )
    Path("train.py").write_text(source)
    changes = kinds.KeepDecoded(T), kinds.Cache(V, 0), kinds.StepsPerExecution(8)
    fits = [
        FitEdits(sites_in(source, validation="none", fit=name), report_of(), [("Do it.", changes)])
        for name in costliest_first
    ]
    patch = make_patch(fits, (), reader(0))
    assert patch.made == ("Do it.",)
    assert [new.decode() for _, new in patch.files.values()] == [
        "import keras_gpuwatch\n" + source.replace("v = helper()", "v = helper().cache()")
        .replace("compile()", "compile(steps_per_execution=8)\nkeras_gpuwatch.keep_decoded(a)")
    ]  # fmt: skip


def test_a_dataset_whose_attributes_are_read_keeps_its_variable():
    source = "v = helper()\nm.fit(a, validation_data=v)\nprint(v.class_names)\n"
    new = edited(source, kinds.Cache(V, 0), validation="none")
    assert new == source.replace("data=v", "data=v.cache()")


def test_where_a_library_fits_the_users_own_calls_are_edited():
    source = "def build(hp):\n    m.compile('sgd')\ntuner.search(x, y, epochs=2)\n"
    changes = kinds.StepsPerExecution(8), kinds.ValidationBatch(512)
    assert edited(source, *changes, fit="search", library="keras_tuner") == (
        "def build(hp):\n    m.compile('sgd', steps_per_execution=8)\n"
        "tuner.search(x, y, epochs=2, validation_batch_size=512)\n"
    )


LOADING = "m.fit(DataLoader(d, num_workers={}))\n"


@pytest.mark.parametrize(
    ("given", "name", "text"),
    [
        ("WORKERS", "train.py", "WORKERS = {}  # é\n"),
        ("int(args.n_jobs)", "train.py", "parser.add_argument('-j', '--n-jobs', default={})\n"),
        ("Config.jobs", "config.py", "class Config:\n    jobs: int = {}\n"),
        ("cfg['jobs']", "config.py", "cfg = dict()\ncfg.update({{'jobs': {}}})\n"),
        ("cfg.data.jobs", "a.yaml", "data:\r\n  jobs: {}  # few\r\ntest:\r\n  jobs: 3\r\n"),
        ("cfg.get('jobs', 1)", "a.json", '\ufeff{{"rate": 0.5, "jobs": {}}}'),
        ("cfg['data']['jobs']", "a.toml", "[data]\nmax_jobs = 0\njobs = {}\n"),
    ],
)
def test_a_value_is_changed_where_it_is_set(given, name, text):
    source = LOADING.format(given)
    Path(name).write_bytes(text.format(0).encode())
    before = text.format(0) if name == "train.py" else ""
    how = {"loader": Loader("DataLoader", workers=0), "files": (name,)}
    patch = patched(before + source, kinds.Workers(T, 4), **how)
    expected = text.format(4) + (source if before else "")
    assert {Path(path).name: new.decode() for path, (_, new) in patch.files.items()} == {
        name: expected
    }


def test_a_parameter_is_followed_to_its_caller_and_a_switch_keeps_its_files_spelling():
    Path("a.yaml").write_text("eager: true\n")
    source = "def build(debug=False):\n    m.compile(run_eagerly=debug)\nbuild(cfg.eager)\n"
    patch = patched(source, kinds.Compile(False, True), files=("a.yaml",))
    assert [new for _, new in patch.files.values()] == [b"eager: false\n"]


@pytest.mark.parametrize("word", ["--n-jobs", "--n_jobs=0", "data.n_jobs=0"])
def test_a_value_from_the_command_line_is_left_to_the_user(word):
    source = "parser.add_argument('--n-jobs', default=0)\n" + LOADING.format("args.n_jobs")
    patch = patched(source, kinds.Workers(T, 4), loader=Loader("DataLoader"), command=(word,))
    assert not patch.files
    assert f"on the command line, by `{word}`" in patch.by_hand[0]


def test_a_preprocessors_length_is_set_where_it_is_made_or_before_the_fit():
    both = [kinds.SequenceLength(data, 24, 128) for data in (T, "validation")]
    source = "p = hub.TextPreprocessor.from_preset(name, sequence_length=128)\nmodel.fit(d)\n"
    assert edited(source, *both) == source.replace("128", "24")
    assert edited("model.fit(d)", *both) == "model.preprocessor.sequence_length = 24\nmodel.fit(d)"


@pytest.mark.parametrize(
    ("source", "change", "why"),
    [
        ("m.compile(**options)", kinds.Compile(True), "`**`"),
        ("m.compile(run_eagerly=args.debug)", kinds.Compile(True, True), "`args.debug`"),
        (
            "m.compile(\n  run_eagerly=True,  # for print\n)",
            kinds.Compile(False, True),
            "a comment",
        ),
        ("m.compile(steps_per_execution=n // 2)", kinds.StepsPerExecution(8), "`n // 2`"),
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


def test_writing_keeps_a_files_other_names():
    patch = patched("m.compile()", kinds.Compile(True))
    os.link("train.py", "linked.py")
    write(patch, lambda path: True)
    assert Path("linked.py").read_text() == "m.compile(jit_compile=True)"


def test_a_checkpoint_goes_to_the_background():
    source = "import keras\nm.fit(d, callbacks=[keras.callbacks.ModelCheckpoint('a.keras')])\n"
    assert edited(source, kinds.AsyncCheckpoint()) == (
        "import keras\nimport keras_gpuwatch\n"
        "m.fit(d, callbacks=[keras_gpuwatch.BackgroundCheckpoint('a.keras')])\n"
    )
