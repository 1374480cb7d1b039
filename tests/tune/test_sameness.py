"""The comparison of samples, on made-up epochs."""

import numpy as np
import pytest

from keras_gpuwatch.record.observation import Pass, Stream
from keras_gpuwatch.tune.judge.draws import REMAKES, compare_draws
from keras_gpuwatch.tune.judge.samples import compare_samples
from keras_gpuwatch.tune.observe.sketch import sketch

X = np.random.default_rng(0).normal(size=(960, 12))
Y = np.arange(960) % 2


def epochs(random, reach=1e6, noise=0.1):
    """Two augmented epochs, in which a sample strays about `reach` places from its own."""
    passes = []
    for _ in range(2):
        order = np.argsort(np.arange(960) + random.uniform(0, reach, 960))
        batch = X[order] + random.normal(0, noise, X.shape), Y[order]
        passes.append(Pass(*sketch(batch), (32,) * 30, True))
    return Stream(tuple(passes), "float()", 30)


def differences(before, after):
    found = compare_samples(before, after, is_training=True, same_form=True)
    return [one.why for one in found if one.training != "equivalent"]


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_small_shuffle_buffer_shows_with_and_without_augmentation(noise):
    random = np.random.default_rng(1)
    found = differences(epochs(random, noise=noise), epochs(random, 40, noise))
    assert "the order changes far less from one epoch to the next" in found


@pytest.mark.parametrize("reach", [40, 1e6])
def test_other_draws_alone_raise_no_alarm(reach):
    random = np.random.default_rng(2)
    alarms = [differences(epochs(random, reach), epochs(random, reach)) for _ in range(50)]
    assert not any(alarms)


def flipped(random, rows, draws, chance=0.5):
    return np.where(random.random((draws, 1)) < chance, rows[:, ::-1], rows)


# Each takes how many draws a batch gets.
AUGMENTATIONS = {
    "noise": lambda random, rows, draws: rows + random.normal(0, 0.01, (draws, 12)),
    "flip": flipped,
    "contrast": lambda random, rows, draws: rows * random.uniform(0.8, 1.2, (draws, 1)),
    "brightness after a flip of each": lambda random, rows, draws: (
        flipped(random, rows, 32) + random.uniform(0, 0.1, (draws, 1))
    ),
}


def remade(make, origin=X[:1]):
    rows = map(np.concatenate, zip(*(sketch(make()) for _ in range(REMAKES)), strict=True))
    return Stream((), "float()", remade=Pass(*rows, (32,) * REMAKES), remade_from=np.abs(origin))


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_one_draw_for_a_whole_batch_shows(name):
    random = np.random.default_rng(3)

    def stream(draws):
        return remade(lambda: (AUGMENTATIONS[name](random, X[:32], draws), Y[:32]))

    assert "share one random draw" in next(compare_draws(stream(32), stream(1))).why
    assert "has its own random draw" in next(compare_draws(stream(1), stream(32))).why
    for draws in (1, 32) * 25:
        assert not list(compare_draws(stream(draws), stream(draws)))


@pytest.mark.parametrize(
    "other",
    [
        lambda random, rows: flipped(random, rows, 32, chance=0.1),
        lambda random, rows: np.where(random.random((32, 1)) < 0.5, np.roll(rows, 6, 1), rows),
        lambda random, rows: flipped(random, rows, 32) + random.normal(0, 0.05, (32, 1)),
    ],
    ids=["rarer", "another axis", "one more"],
)
def test_another_augmentation_shows_on_the_same_samples_alone(other):
    random = np.random.default_rng(6)
    before = remade(lambda: (flipped(random, X[:32], 32), Y[:32]))
    for origin, count in ((X[:1], 1), (X[1:2], 0)):
        after = remade(lambda: (other(random, X[:32]), Y[:32]), origin)
        assert len(list(compare_draws(before, after))) == count


@pytest.mark.parametrize(("strength", "count"), [(0.1, 0), (0.1000001, 0), (0.3, 1)])
def test_versions_that_draw_from_one_seed(strength, count):
    def stream(most):
        random = np.random.default_rng(7)
        return remade(
            lambda: (flipped(random, X[:32], 32) + random.uniform(-most, most, (32, 1)), Y[:32])
        )

    assert len(list(compare_draws(stream(0.1), stream(strength)))) == count


def test_a_rare_or_partly_shared_draw_raises_no_alarm():
    random = np.random.default_rng(4)
    for make in (
        lambda: (flipped(random, X[:32], 32, chance=0.02), Y[:32]),
        lambda: (X[:32] + random.normal(0, 0.1, (32, 12)) + random.normal(0, 0.12, 12), Y[:32]),
    ):
        assert not any(list(compare_draws(remade(make), remade(make))) for _ in range(100))


def test_a_loader_that_picks_other_samples_each_time_is_not_judged_by_its_draws():
    random = np.random.default_rng(5)

    def picked():
        rows = random.integers(960, size=32)
        return X[rows], Y[rows]

    shared = remade(lambda: (X[:32] + random.normal(0, 0.1, 12), Y[:32]))
    assert not list(compare_draws(remade(picked), shared))
