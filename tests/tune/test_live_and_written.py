"""What a trial applies to the live objects is what its patch makes of the script."""

import linecache
import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from PIL import Image

tf = pytest.importorskip("tensorflow")

from keras_gpuwatch import keep_decoded  # noqa: E402
from keras_gpuwatch.backends import sites  # noqa: E402
from keras_gpuwatch.backends.tensorflow.pipeline import describe_pipeline  # noqa: E402
from keras_gpuwatch.diagnosis.changes.advice import Refused  # noqa: E402
from keras_gpuwatch.diagnosis.changes.catalog import propose  # noqa: E402
from keras_gpuwatch.record import changes as kinds  # noqa: E402
from keras_gpuwatch.record.inputs import Loader  # noqa: E402
from keras_gpuwatch.record.source import Source  # noqa: E402
from keras_gpuwatch.tune.live.changed import changed  # noqa: E402
from keras_gpuwatch.tune.live.fit_setup import FitSetup  # noqa: E402
from keras_gpuwatch.tune.live.look import looked_at  # noqa: E402
from keras_gpuwatch.tune.live.object_state import ObjectState  # noqa: E402
from keras_gpuwatch.tune.live.remembered import Remembered  # noqa: E402
from keras_gpuwatch.tune.live.warm import with_kept_files  # noqa: E402
from keras_gpuwatch.tune.patch.patch import FitEdits, make_patch, reader  # noqa: E402
from tests.support.records import IDLE, fit  # noqa: E402

T = "training"
START = """\
import glob, random
import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow import keras
"""


@pytest.fixture(autouse=True)
def noting_sites(monkeypatch):
    """As `note_sites` has it, but only for this test."""
    for name in ("map", "shuffle", "batch", "skip", "prefetch"):
        monkeypatch.setattr(tf.data.Dataset, name, getattr(tf.data.Dataset, name))
        sites._noting(tf.data.Dataset, name, on_result=True)
    yield
    sys.modules.pop("script", None)


def run(source, model=None):
    """Run a script whose `m.fit` only notes what it was given."""
    path = os.path.abspath(f"train_{os.urandom(4).hex()}.py")
    Path(path).write_text(source)
    linecache.checkcache()
    job = SimpleNamespace(model=model, scratch=".", runner=SimpleNamespace(is_loop=False))

    def note(x):
        found = sites.sites_of(sys._getframe(1), None, {T: x})
        job.users, job.origin = FitSetup({"x": x}), SimpleNamespace(sites=found)

    module = sys.modules["script"] = ModuleType("script")
    module.m = SimpleNamespace(fit=note)
    exec(compile(source, path, "exec"), vars(module))
    return job


def report_of(job, free_mib=8000.0):
    data = job.users.data(T)
    is_pipeline = isinstance(data, tf.data.Dataset)
    loader = describe_pipeline(data) if is_pipeline else Loader("PyDataset", "Photos", 0)
    report = fit(wait=30, loader=loader, load=replace(IDLE, free_memory_mib=free_mib), epochs=5)
    return looked_at(job, replace(report, source=Source(data="data")))


def written(job, report, changes):
    edits = FitEdits(job.origin.sites, report, [("Do it.", changes)])
    patch = make_patch([edits], (), reader(0))
    assert not patch.by_hand
    ((_, new),) = patch.files.values()
    return new.decode()


def described(dataset):
    loader = describe_pipeline(dataset)
    stages = [(s.kind, s.size, s.parallel_calls, s.count) for s in loader.stages]
    return stages, loader.untuned, dataset.options().threading.private_threadpool_size


def two_passes(dataset):
    return [[np.asarray(part).tolist() for part in batch] for _ in (1, 2) for batch in dataset]


PIPELINE = f"""{START}
tf.random.set_seed(1)
data = tf.data.Dataset.range(24).shuffle(24, seed=2)
data = data.map(lambda n: (tf.cast(n, "float32")[..., None] / [3.0, 7.0], n))
data = data.batch(4).skip(1)
m.fit(data)
"""


@pytest.mark.parametrize(
    "change",
    [
        kinds.ParallelMap(T, 2, -1),
        kinds.ParallelMap(T, 2, 3, threads=4),
        kinds.Move(T, 3, 2),
        kinds.Move(T, 4, 2, count=4),
        kinds.Cache(T, 2, moves=1),
        kinds.Cache(T, 2, shuffle=24),
        kinds.Cache(T, 3, shuffle=24, batch=4),
        kinds.Cache(T, 2, moves=1, folder="."),
        kinds.Cache(T, 2, moves=1, folder=".", pixels_up_to=255.0),
        kinds.Prefetch(T),
        kinds.NoAutotune(T),
        kinds.BatchSize(8, 2, position=3),
    ],
    ids=repr,
)
def test_a_pipeline_has_the_same_stages_and_batches(change):
    job = run(PIPELINE)
    report = replace(
        fit(), inputs=replace(fit().inputs, loader=describe_pipeline(job.users.data(T)))
    )
    live = changed(job.users, [change], os.getcwd()).data(T)
    patched = run(written(job, report, (change,))).users.data(T)
    assert described(live) == described(patched) != described(job.users.data(T))
    if not getattr(change, "shuffle", None):  # a new shuffle has a seed of its own
        assert two_passes(live) == two_passes(patched)
    tf.random.set_seed(None)


def test_a_cache_with_the_shuffle_behind_it_gives_the_very_same_batches():
    source = PIPELINE.replace(".skip(1)", "")
    job = run(source)
    (advice,) = propose("cache", report := report_of(job))
    patched = written(job, report, advice.changes)
    assert ".cache().shuffle(24, seed=2)" in patched
    assert two_passes(run(patched).users.data(T)) == two_passes(run(source).users.data(T))
    tf.random.set_seed(None)


def test_a_cache_is_sized_for_all_of_sorted_data():
    """Its first batch would make it 0.1 MiB."""
    job = run(f"{START}m.fit(tf.data.Dataset.range(4096).map(lambda n: tf.zeros([n])).batch(1))")
    (advice,) = propose("cache", report_of(job))
    assert advice.settings["cache_mib"] == pytest.approx(32, rel=0.05)
    with pytest.raises(Refused, match="about 32 MiB"):
        propose("cache", report_of(job, free_mib=50.0))


def test_keras_own_windows_get_a_cache_though_no_one_stage_is_slow():
    helper = "keras.utils.timeseries_dataset_from_array(np.ones((99, 2)), np.ones(99), 5)"
    job = run(f"{START}data = {helper}\nm.fit(data)\n")
    (advice,) = propose("cache", report := report_of(job))
    assert written(job, report, advice.changes).endswith("m.fit(data.cache())\n")


def photos(count=8, size=(400, 300)):
    pixels = np.random.default_rng(0).integers(0, 256, (count, size[1], size[0], 3), dtype="uint8")
    for index, image in enumerate(pixels):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{index % 2}/{index}.png")


def test_images_that_outgrow_memory_go_to_disk_and_to_8_bits_only_if_they_must():
    photos(64, (20, 20))
    helper = (
        "keras.utils.image_dataset_from_directory('photos', batch_size=2, image_size=(128, 128))"
    )
    job = run(f"{START}data = {helper}\nm.fit(data)\n")
    report = report_of(job, free_mib=10.0)  # the floats take 12 MiB

    def with_disk(mib):
        return propose(
            "prepare_once", replace(report, look=replace(report.look, free_disk_mib=mib))
        )

    (exact,), (rounded,) = (with_disk(mib)[0].changes for mib in (100.0, 10.0))
    assert (exact.alters, exact.batch) == (None, 2)
    assert exact.shuffle == next(s.size for s in report.inputs.loader.stages if s.kind == "Shuffle")
    assert "at most 0.5 in a range of 0 to 255" in rounded.alters
    with pytest.raises(Refused, match="too much for the free disk"):
        with_disk(2.0)


@pytest.mark.parametrize("compiled", [False, True])
def test_padding_is_trimmed_and_no_token_is_cut(compiled):
    keras = tf.keras
    layers = keras.layers.Embedding(9, 2, mask_zero=True), keras.layers.SimpleRNN(2)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    rows = "[[1] * n + [0] * (64 - n) for n in (0, 3, 9, 2, 64, 1, 4, 4)]"
    job = run(
        f"{START}m.fit(tf.data.Dataset.from_tensor_slices(({rows}, [1] * 8)).batch(2))", model
    )
    report = report_of(job)
    settings = replace(report.environment.settings, jit_compile=compiled)
    report = replace(report, environment=replace(report.environment, settings=settings))
    (advice,) = propose("shorter_padding", report)
    live = changed(job.users, advice.changes, ".").data(T)
    assert [x.shape[1] for x, _ in live] == ([16, 16, 64, 16] if compiled else [3, 9, 64, 4])
    assert two_passes(live) == two_passes(run(written(job, report, advice.changes)).users.data(T))


LOADER = """
SIZE = (40, 40)


def load(path):
    with Image.open(path) as image:
        return np.array(image.resize(SIZE))


def load_at_random(path):
    image = Image.open(path).resize(SIZE)
    return np.array(image)[::-1] if random.random() < 1e-9 else np.array(image)


class Photos(keras.utils.Sequence):
    paths, size = sorted(glob.glob("photos/*/*")), (40, 40)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        batch = []
        for i in (2 * index, 2 * index + 1):
            {}
            batch.append(x + np.random.rand())
        return np.array(batch), np.zeros(2)


m.fit(Photos())
"""


@pytest.fixture
def opened(monkeypatch):
    """The files that Pillow has opened, other than those that are kept."""
    paths, open_image = [], Image.open

    def counting(file, *args, **kwargs):
        image = open_image(file, *args, **kwargs)
        paths.extend([file] if image.format == "PNG" else [])
        return image

    monkeypatch.setattr(Image, "open", counting)
    return paths


def two_epochs(data):
    np.random.seed(0)
    random.seed(0)
    batches = []
    for _ in (1, 2):
        data.on_epoch_end()
        batches += [data[index][0].tolist() for index in range(len(data))]
    return batches


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        ("x = load(self.paths[i]); x += 1", "@keras_gpuwatch.keep_decoded\ndef load(path):"),
        (
            "x = np.float32(Image.open(self.paths[i]).resize(self.size).rotate(random.random()))",
            "def read_x(path, size):\n    return Image.open(path).resize(size)\n",
        ),
        (
            "x = Image.open(self.paths[i]); x = x.resize(SIZE); x = np.float64(x) / 255",
            "def read_x(path):\n    x = Image.open(path)\n    return x.resize(SIZE)\n",
        ),
        ("x = load_at_random(self.paths[i])", "    image = read_image(path)\n    return np.array"),
    ],
)
def test_a_loader_decodes_once_and_gives_the_same_batches(opened, lines, shown):
    photos()
    source = START + LOADER.format(lines.replace("; ", "\n" + " " * 12))
    job = run(source)
    expected = two_epochs(job.users.data(T))
    (advice,) = propose("keep_decoded", report := report_of(job))
    assert "Each of 8 files" in advice.text

    opened.clear()
    with changed(job.users, advice.changes, ".").variant.readers.in_use():
        assert (two_epochs(job.users.data(T)), len(opened)) == (expected, 8)
    assert (two_epochs(job.users.data(T)), len(opened)) == (expected, 8 + 16)

    opened.clear()
    patched = written(job, report, advice.changes)
    assert shown in patched
    assert (two_epochs(run(patched).users.data(T)), len(opened)) == (expected, 8)


def test_code_that_reads_nothing_or_goes_by_an_object_is_not_kept():
    photos()
    for line in ("x = np.ones(3)", "x = self.read(self.paths[i])"):
        source = START + LOADER.format(line).replace("m.fit", "Photos.read = len\nm.fit")
        with pytest.raises(Refused, match="no code was seen"):
            propose("keep_decoded", report_of(run(source)))


@pytest.mark.parametrize("mode", ["rgb", "rgba", "grayscale"])
def test_keras_image_iterator_decodes_once_and_gives_the_same_batches(opened, mode):
    photos()
    generator = "keras.preprocessing.image.ImageDataGenerator(horizontal_flip=True)"
    flow = f"flow_from_directory('photos', (6, 9), {mode!r}, batch_size=3)"
    job = run(f"{START}data = {generator}.{flow}\nm.fit(data)\n")
    original = job.users.data(T)
    (advice,) = propose("keep_decoded", report := report_of(job))
    expected = two_epochs(original)
    live = changed(job.users, advice.changes, ".").data(T)
    for kept in (live, run(written(job, report, advice.changes)).users.data(T)):
        opened.clear()
        assert (two_epochs(kept), len(opened)) == (expected, 8)
        assert kept.filepaths == original.filepaths
        assert (next(kept)[0].shape[:3], len(opened)) == ((3, 6, 9), 8)


def test_a_running_generator_gets_the_function_that_it_calls_kept(opened):
    photos()
    batches = "def batches():\n    while True:\n        yield [load(p) for p in Photos.paths]\n"
    source = START + LOADER.format("pass").replace("m.fit(Photos())", f"{batches}m.fit(batches())")
    job = run(source)
    data = Remembered(job.users.data(T))
    job.users = FitSetup({"x": data, "steps_per_epoch": 1})
    (advice,) = propose("keep_decoded", report := report_of(job))
    opened.clear()
    with changed(job.users, advice.changes, ".").variant.readers.in_use():
        first, second = next(data.source), next(data.source)
    assert (np.array_equal(first, second), len(opened)) == (True, 8)
    assert "keep_decoded\ndef load(path):" in written(job, report, advice.changes)


def test_a_long_epoch_is_timed_on_a_slice_that_is_kept_already(opened):
    photos()
    job = run(START + LOADER.format("x = load(self.paths[i])"))
    model = tf.keras.Sequential()
    assert with_kept_files(job.users, T, model, 100) is None
    (advice,) = propose("prepare_once", report_of(job))
    setup = with_kept_files(changed(job.users, advice.changes, "."), T, model, 100)
    opened.clear()
    with setup.variant.readers.in_use():
        assert (len([setup.data(T)[index] for index in range(100)]), opened) == (100, [])


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_image_iterator_is_put_back_so_that_both_versions_start_in_one_order(is_kept):
    photos(size=(8, 8))
    data = tf.keras.preprocessing.image.ImageDataGenerator().flow_from_directory("photos")
    state = ObjectState([keep_decoded(data) if is_kept else data])
    data.on_epoch_end()
    state.restore()
    assert (data.index_array, state.obstacles) == (None, [])
