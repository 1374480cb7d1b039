"""What fingerprints tell of made-up epochs."""

import numpy as np
import pytest

from keras_gpuwatch.measure.fingerprints import Fingerprints

IMAGES = np.random.default_rng(0).random((256, 24, 24, 3), "float32")
LABELS = np.arange(256) % 2


def seen(*epochs, is_a_pass=True, elapsed_s=1e6):
    fingerprints = Fingerprints(lambda: elapsed_s)
    for images, labels in epochs:
        fingerprints.begin_epoch()
        for start in range(0, len(images), 16):
            fingerprints.add(({"image": images[start : start + 16]}, labels[start : start + 16]))
    return fingerprints.samples(is_a_pass)


def test_the_same_samples_are_told_in_any_order():
    order = np.random.default_rng(1).permutation(256)
    as_before = seen((IMAGES, LABELS), (IMAGES.copy(), LABELS))
    shuffled = seen((IMAGES, LABELS), (IMAGES[order], LABELS[order]))
    assert (as_before.each_epoch, as_before.in_same_order) == ("same", True)
    assert (shuffled.each_epoch, shuffled.in_same_order) == ("same", False)


def changed(every, change):
    images = IMAGES.copy()
    images[::every] = change(images[::every])
    return images, LABELS


def cut_out(images):
    images[:, 5:11, 5:11] = 0
    return images


@pytest.mark.parametrize("change", [lambda images: images[:, :, ::-1], cut_out])
def test_augmentation_is_never_taken_for_the_same(change):
    assert seen((IMAGES, LABELS), changed(2, change)).each_epoch == "fresh"
    assert seen((IMAGES, LABELS), changed(20, change)).each_epoch is None


def test_new_samples_prove_nothing_unless_the_first_epoch_was_all_of_the_data():
    halves = (IMAGES[:128], LABELS[:128]), (IMAGES[128:], LABELS[128:])
    assert seen(*halves).each_epoch == "fresh"
    assert seen(*halves, is_a_pass=False).each_epoch is None


def test_reading_stops_once_it_has_used_its_time():
    samples = seen((IMAGES, LABELS), changed(1, cut_out), elapsed_s=-1e6)
    assert (samples.read, samples.each_epoch) == (16, None)


def test_repeats_within_an_epoch_are_counted():
    samples = seen((np.tile(IMAGES[:64], (4, 1, 1, 1)), LABELS))
    assert (samples.read, samples.distinct, samples.batches, samples.distinct_batches) == (
        256,
        64,
        16,
        4,
    )


def test_what_is_no_plain_tensor_is_left_unread():
    class Lazy:
        shape = (4, 4)

        def __array__(self):
            raise AssertionError("it was read")

    fingerprints = Fingerprints(lambda: 1e6)
    fingerprints.begin_epoch()
    assert fingerprints.add((Lazy(), LABELS[:4])) is False
    assert fingerprints.samples(True) is None
