"""One batch made several times, from each kind of loader."""

import pytest

from keras_gpuwatch.tune.live.fit_setup import remade
from tests.support.stack import BACKEND, Batches, np

on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")


def test_an_indexed_loader_makes_its_first_batch_again():
    data = Batches(5)
    assert [x.tolist() for x, _ in remade(data, 3)[0]] == [data[0][0].tolist()] * 3


def test_a_generator_is_left_unread():
    numbers = iter(range(3))
    assert (list(remade(numbers, 3)[0]), next(numbers)) == ([], 0)


@on_tensorflow
def test_a_pipeline_draws_anew_for_copies_of_one_sample():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(np.arange(100, dtype="float32")).skip(30).repeat()
    data = data.shuffle(50).map(lambda x: x + tf.random.uniform(())).batch(8)
    batches, elements = remade(data, 12)
    values = np.array(list(batches))
    assert elements == [0]
    assert (values.shape, values.max() < 1, len(np.unique(values)) > 90) == ((12, 8), True, True)


@on_tensorflow
def test_the_sample_is_one_that_a_reader_and_a_filter_let_through():
    import tensorflow as tf

    data = tf.data.Dataset.range(9).repeat().flat_map(tf.data.Dataset.range)
    batches, elements = remade(data.filter(lambda x: x > 2).map(lambda x: 2 * x).batch(2), 3)
    assert (np.array(list(batches)).tolist(), elements) == ([[6, 6]] * 3, [3])


@pytest.mark.skipif(BACKEND != "torch", reason="needs torch")
def test_a_data_loader_collates_the_same_items_again():
    import torch

    def noisy(items):
        return torch.tensor(items) + torch.rand(()) / 2

    loader = torch.utils.data.DataLoader(range(64), 8, True, num_workers=2, collate_fn=noisy)
    values = np.array([one.numpy() for one in remade(loader, 4)[0]])
    assert (len(np.unique(values.astype(int), axis=0)), len(np.unique(values, axis=0))) == (1, 4)
    assert (len(loader), loader.num_workers) == (8, 2)
