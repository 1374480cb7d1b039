"""Every way to make a tf.data pipeline is described, and is copied rightly or plainly refused."""

import inspect
import wave

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")

from keras_gpuwatch.backends.tensorflow import pipeline  # noqa: E402
from keras_gpuwatch.record.changes import ParallelMap  # noqa: E402
from keras_gpuwatch.tune.live import rebuild  # noqa: E402
from keras_gpuwatch.tune.live.stage_arguments import arguments_of  # noqa: E402
from keras_gpuwatch.tune.live.variants import CannotApply  # noqa: E402
from tests.support.stack import keras  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
Dataset, experimental, AUTOTUNE = tf.data.Dataset, tf.data.experimental, tf.data.AUTOTUNE
FEATURES = {"n": tf.io.FixedLenFeature([], tf.int64)}
ZERO = np.int64(0)


def rows():
    """It has state, so that a copy which still reads from it gives another order."""
    return Dataset.range(1, 13).shuffle(12, seed=3)


def uneven():
    return rows().map(tf.range)


def twice(n):
    return Dataset.from_tensors(n).repeat(2)


def in_threes(_, window):
    return window.batch(3)


def unordered():
    options = tf.data.Options()
    options.deterministic = False
    return options


def names(file):
    return Dataset.from_tensor_slices([file] * 2).shuffle(2, seed=1)


def saved():
    rows().save("saved")
    return "saved"


METHODS = {
    "apply": lambda: rows().apply(lambda data: data.skip(1)),
    "batch": lambda: rows().batch(5, drop_remainder=True),
    "batch in parallel": lambda: rows().batch(5, num_parallel_calls=2, deterministic=True),
    "bucket_by_sequence_length": lambda: uneven().bucket_by_sequence_length(tf.size, [5], [2, 3]),
    "cache": lambda: rows().cache(),
    "cache in a file": lambda: rows().cache("cache"),
    "choose_from_datasets": lambda: Dataset.choose_from_datasets(
        [rows(), rows()], Dataset.range(2).repeat(3)
    ),
    "concatenate": lambda: rows().concatenate(rows().take(2)),
    "counter": lambda: Dataset.counter(2, 3).take(4),
    "enumerate": lambda: rows().enumerate(5),
    "filter": lambda: rows().filter(lambda n: n > 4),
    "flat_map": lambda: rows().flat_map(twice),
    "from_generator": lambda: Dataset.from_generator(lambda: range(4), tf.int64).batch(2),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices({"a": [1, 2], "b": ["x", "y"]}),
    "from_tensors": lambda: Dataset.from_tensors([1, 2]).repeat(2),
    "group_by_window": lambda: rows().group_by_window(lambda n: n % 2, in_threes, 3),
    "ignore_errors": lambda: rows().map(lambda n: 6 // (n % 3)).ignore_errors(),
    "interleave": lambda: rows().interleave(twice, 3, 2),
    "interleave in parallel": lambda: rows().interleave(twice, 3, num_parallel_calls=AUTOTUNE),
    "list_files": lambda: Dataset.list_files("texts/*/*", seed=1),
    "load": lambda: Dataset.load(saved()).batch(2),
    "map": lambda: rows().map(lambda n: (n, {"twice": 2 * n}), name="pairs"),
    "map in parallel": lambda: rows().map(tf.square, AUTOTUNE),
    "map in Python": lambda: rows().map(lambda n: tf.numpy_function(np.square, [n], tf.int64)),
    "padded_batch": lambda: uneven().padded_batch(5, [20], np.int64(-1)),
    "prefetch": lambda: rows().prefetch(2).prefetch(AUTOTUNE),
    "ragged_batch": lambda: uneven().ragged_batch(5, row_splits_dtype=tf.int32),
    "random": lambda: Dataset.random(4).take(3),
    "range": lambda: Dataset.range(2, 9, 3),
    "rebatch": lambda: rows().batch(4).rebatch([1, 2]),
    "rejection_resample": lambda: rows().rejection_resample(
        lambda n: tf.cast(n % 2, tf.int32), [0.5, 0.5], [0.5, 0.5], seed=1
    ),
    "repeat": lambda: rows().repeat(2),
    "repeat for ever": lambda: rows().repeat(),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets([rows(), rows()], [0.3, 0.7], 1),
    "scan": lambda: rows().scan(ZERO, lambda total, n: (total + n, total)),
    "shard": lambda: rows().shard(3, 1),
    "shuffle": lambda: rows().shuffle(4, seed=0, reshuffle_each_iteration=False).repeat(2),
    "skip": lambda: rows().skip(3),
    "snapshot": lambda: rows().snapshot("snapshot", shard_func=lambda n: n * 0),
    "sparse_batch": lambda: uneven().sparse_batch(5, [20]),
    "take": lambda: rows().take(3),
    "take_while": lambda: rows().take_while(lambda n: n != 7),
    "unbatch": lambda: rows().batch(5).unbatch(),
    "unique": lambda: rows().map(lambda n: n % 4).unique(),
    "window": lambda: rows().window(3, 2, 2, True).flat_map(lambda window: window.batch(3)),
    "with_options": lambda: rows().with_options(unordered()),
    "zip": lambda: Dataset.zip((rows(), {"uneven": uneven()})),
}
NOT_STAGES = {
    *("as_numpy_iterator", "cardinality", "element_spec", "fingerprint"),
    *("get_single_element", "options", "reduce", "save"),
}

READERS = {
    "TFRecordDataset": lambda: tf.data.TFRecordDataset(names("rows.tfrecord")),
    "TFRecordDataset in parallel": lambda: tf.data.TFRecordDataset(
        ["rows.tfrecord"] * 2, buffer_size=99, num_parallel_reads=2
    ),
    "TextLineDataset": lambda: tf.data.TextLineDataset(names("rows.csv"), num_parallel_reads=2),
    "FixedLengthRecordDataset": lambda: tf.data.FixedLengthRecordDataset(names("rows.csv"), 4),
}

# Those of `tf.data.experimental` that are more than an older name for a method.
EXPERIMENTAL = {
    "CsvDataset": lambda: experimental.CsvDataset("rows.csv", [0, 0], header=True).batch(2),
    "assert_cardinality": lambda: rows().apply(experimental.assert_cardinality(12)),
    "copy_to_device": lambda: rows().apply(experimental.copy_to_device("/cpu:0")),
    "dense_to_ragged_batch": lambda: uneven().apply(experimental.dense_to_ragged_batch(5)),
    "dense_to_sparse_batch": lambda: uneven().apply(experimental.dense_to_sparse_batch(5, [20])),
    "from_list": lambda: experimental.from_list([1, 2, 3]).batch(2),
    "from_variant": lambda: experimental.from_variant(
        experimental.to_variant(Dataset.range(4)), rows().element_spec
    ).batch(2),
    "group_by_reducer": lambda: rows().apply(
        experimental.group_by_reducer(
            lambda n: n % 2, experimental.Reducer(lambda _: ZERO, lambda a, b: a + b, lambda a: a)
        )
    ),
    "ignore_errors": lambda: rows().map(lambda n: 6 // (n % 3)).apply(experimental.ignore_errors()),
    "make_batched_features_dataset": lambda: experimental.make_batched_features_dataset(
        "rows.tfrecord", 2, FEATURES, num_epochs=1, shuffle_seed=1
    ),
    "make_csv_dataset": lambda: experimental.make_csv_dataset(
        "rows.csv", 2, label_name="y", num_epochs=2, shuffle_seed=1
    ).cache(),
    "map_and_batch": lambda: rows().apply(experimental.map_and_batch(tf.square, 5)),
    "pad_to_cardinality": lambda: (
        rows().map(lambda n: {"n": n}).apply(experimental.pad_to_cardinality(14))
    ),
    "parallel_interleave": lambda: rows().apply(experimental.parallel_interleave(twice, 2)),
    "parse_example_dataset": lambda: (
        tf.data.TFRecordDataset("rows.tfrecord")
        .batch(2)
        .apply(experimental.parse_example_dataset(FEATURES))
    ),
    "prefetch_to_device": lambda: rows().apply(experimental.prefetch_to_device("/cpu:0")),
    "shuffle_and_repeat": lambda: rows().apply(experimental.shuffle_and_repeat(4, 2, seed=1)),
}

SPLIT = {"batch_size": 2, "seed": 1, "validation_split": 0.25, "subset": "training"}
HELPERS = {
    "image_dataset_from_directory": lambda: keras.utils.image_dataset_from_directory(
        "images", image_size=(4, 4), **SPLIT
    ),
    "text_dataset_from_directory": lambda: keras.utils.text_dataset_from_directory(
        "texts", **SPLIT
    ),
    "audio_dataset_from_directory": lambda: keras.utils.audio_dataset_from_directory(
        "sounds", **SPLIT
    ),
    "timeseries_dataset_from_array": lambda: keras.utils.timeseries_dataset_from_array(
        np.arange(20), np.arange(20), 4, batch_size=3, shuffle=True, seed=1
    ),
    "split_dataset": lambda: keras.utils.split_dataset(np.eye(8), 0.5)[0].batch(2),
}

CASES = [
    pytest.param(owner, name.split()[0], make, id=f"{owner.__name__.split('.')[-1]}.{name}")
    for owner, makers in [
        (Dataset, METHODS),
        (tf.data, READERS),
        (experimental, EXPERIMENTAL),
        (keras.utils, HELPERS),
    ]
    for name, make in makers.items()
]
# What these keep of their arguments does not make them again.
NOT_COPIED = {"group_by_reducer", "pad_to_cardinality"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "rows.csv").write_bytes(b"x,y\n" + b"".join(b"%d,1\n" % n for n in range(8)))
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for n in range(8):
            example = tf.train.Example()
            example.features.feature["n"].int64_list.value.append(n)
            writer.write(example.SerializeToString())
    for n in range(8):
        image, text, sound = (folder / kind / str(n % 2) for kind in ("images", "texts", "sounds"))
        for made in (image, text, sound):
            made.mkdir(parents=True, exist_ok=True)
        (image / f"{n}.png").write_bytes(tf.io.encode_png(np.full((4, 4, 3), n, "uint8")).numpy())
        (text / f"{n}.txt").write_text(f"text {n}")
        with wave.open(str(sound / f"{n}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes([n]) * 16)
    return folder


def elements(dataset):
    """The first, as plain values."""
    return [
        [np.asarray(part).tolist() for part in tf.nest.flatten(element, expand_composites=True)]
        for element in dataset.take(30)
    ]


@pytest.mark.parametrize(("owner", "name", "make"), CASES)
def test_a_copy_gives_the_same_elements_and_leaves_the_original_alone(
    owner, name, make, files, tmp_path, monkeypatch
):
    if not hasattr(owner, name):
        pytest.skip("this release does not have it")
    monkeypatch.chdir(files)
    dataset = make()
    assert pipeline.describe_pipeline(dataset).stages
    for node in pipeline.nodes(dataset):
        pipeline.traced_site(node)
        pipeline.held_by(node)
    if name in NOT_COPIED:
        with pytest.raises(CannotApply, match=r"^the pipeline's `\w+` stage cannot be copied$"):
            rebuild.with_changes(dataset, [], str(tmp_path))
        return
    copy = rebuild.with_changes(dataset, [], str(tmp_path))
    assert copy.element_spec == dataset.element_spec
    assert elements(copy) == elements(dataset) != []
    assert rebuild.with_short_sources(dataset, 8, 2).element_spec == dataset.element_spec
    assert elements(rebuild.on_one_element(dataset)[0].take(1))


def test_every_method_and_every_helper_of_keras_has_a_case():
    methods = {name for name in dir(Dataset) if not name.startswith("_")} - NOT_STAGES
    assert methods <= METHODS.keys()
    functions = (name for name, _ in inspect.getmembers(keras.utils, inspect.isfunction))
    assert {name for name in functions if "dataset" in name} <= HELPERS.keys()


@pytest.mark.parametrize("deterministic", [True, False, None])
def test_a_copy_of_an_interleave_is_as_free_to_reorder(deterministic):
    dataset = rows().interleave(twice, num_parallel_calls=2, deterministic=deterministic)
    assert arguments_of(rebuild.with_changes(dataset, [], "."))["deterministic"] is deterministic


def test_a_copy_sees_the_users_variables_as_they_were_when_the_stage_was_added():
    dataset = Dataset.range(3)
    for factor in (2, 5):
        dataset = dataset.map(lambda n: n * factor)  # noqa: B023
    in_parallel = ParallelMap(data="training", position=1, calls=2)
    for changes in ([], [in_parallel]):
        assert elements(rebuild.with_changes(dataset, changes, ".")) == [[0], [10], [20]]


def test_a_stage_of_another_library_is_refused():
    class Theirs(type(rows())):
        def __init__(self, source, secret):
            super().__init__(source, secret)

    with pytest.raises(CannotApply, match="`Theirs` stage cannot be copied"):
        rebuild.with_changes(Theirs(rows(), 4).batch(2), [], ".")
