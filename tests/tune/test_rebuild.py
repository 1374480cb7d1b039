"""A copy of a tf.data pipeline shuffles as the pipeline does."""

import pytest

tf = pytest.importorskip("tensorflow")

from keras_gpuwatch.tune.live.rebuild import with_changes  # noqa: E402


@pytest.fixture(params=[None, 5], autouse=True)
def global_seed(request):
    tf.random.set_seed(request.param)
    yield
    tf.random.set_seed(None)


def copied(dataset):
    return list(with_changes(dataset, [], ".").as_numpy_iterator())


def stays_paired(images, labels):
    return all(a == b for a, b in copied(tf.data.Dataset.zip((images, labels))))


@pytest.mark.parametrize("seed", [0, 7])
def test_a_shuffle_keeps_its_own_seed(seed):
    data = tf.data.Dataset.range(50).shuffle(50, seed=seed)
    assert copied(data) == list(data.as_numpy_iterator())


def test_copies_of_a_shuffle_without_a_seed_agree():
    data = tf.data.Dataset.range(50).shuffle(50)
    assert copied(data) == copied(data) != list(range(50))


@pytest.mark.parametrize(
    ("first", "second", "is_paired"), [(1, 1, True), (1, 2, False), (None, None, False)]
)
def test_labels_that_are_shuffled_apart_from_their_images_stay_apart(first, second, is_paired):
    rows = tf.data.Dataset.range(50)
    assert stays_paired(rows.shuffle(50, first), rows.shuffle(50, second)) == is_paired


def test_two_branches_of_one_shuffle_each_get_their_own_order():
    rows = tf.data.Dataset.range(50).shuffle(50, seed=1)
    assert any(a != b for a, b in tf.data.Dataset.zip((rows, rows)).as_numpy_iterator())
    assert not stays_paired(rows, rows)
