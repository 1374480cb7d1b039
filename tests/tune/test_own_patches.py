"""The judge passes the patches that `try` writes, and still stops their harmful neighbours."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from keras_gpuwatch import keep_decoded
from keras_gpuwatch.record.observation import Code, Pass, Stream
from keras_gpuwatch.record.source import Sites, Source
from keras_gpuwatch.tune.judge.callbacks import compare_callbacks
from keras_gpuwatch.tune.judge.judge import judge
from keras_gpuwatch.tune.judge.loaders import compare_loaders
from keras_gpuwatch.tune.live.job import Job, Surroundings, fit_runner
from keras_gpuwatch.tune.observe import passes, streams
from keras_gpuwatch.tune.observe.fit_settings import settings_of
from keras_gpuwatch.tune.observe.last_read import LastRead
from keras_gpuwatch.tune.observe.makers import note_compiler
from keras_gpuwatch.tune.observe.observer import Observer, Reference
from keras_gpuwatch.tune.observe.reach import Reach
from keras_gpuwatch.tune.observe.rehearsal import rehearse
from keras_gpuwatch.tune.observe.sketch import sketch
from tests.support.stack import BACKEND, KERAS2, Batches, keras, np, small_model

pytestmark = pytest.mark.fit


def job_of(model, data, folder, **arguments):
    origin = Surroundings(Source(), Sites())
    runner = fit_runner(model, type(model).fit, lambda: None)
    arguments = {"x": data, "epochs": 3, "verbose": 0, **arguments}
    return Job(model, arguments, origin, str(folder), runner, lambda callback: True)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")
def test_batches_that_are_made_anew_around_a_cache_are_the_same_loader():
    import tensorflow as tf

    def digest(middle, drops=False):
        batches = tf.data.Dataset.range(100).batch(8, drop_remainder=drops).prefetch(1)
        return Reach([middle(batches).map(lambda x: 2 * x)]).code.digest

    def cached(size):
        return lambda batches: batches.unbatch().cache().shuffle(100).batch(size)

    original = digest(lambda batches: batches)
    assert digest(cached(8)) == original
    assert digest(cached(16)) != original
    assert digest(cached(8), drops=True) != original
    assert digest(lambda batches: batches.take(5).unbatch().batch(8)) != original


def test_pixels_in_eight_bits_are_not_taken_for_another_augmentation():
    pixels = np.random.default_rng(0).uniform(0, 255, (32, 300))

    def stream(name, images, brightness):
        replay, first, second = (
            Pass(*sketch((images + shift, np.arange(32))), (32,), True) for shift in brightness
        )
        return Stream((first, second), "float()", code=Code(name), replay=replay)

    original = stream("original", pixels, (5, 1, 2))
    (rounded,) = compare_loaders(original, stream("rounded", pixels.round(), (5, 3, 4)))
    assert (rounded.training, "move by about 0." in rounded.why) == ("different", True)
    (brighter,) = compare_loaders(original, stream("brighter", pixels.round(), (15, 3, 4)))
    assert "another augmentation" in brighter.why


class TunerCallback(keras.callbacks.Callback):
    __module__ = "keras_tuner"

    def on_train_batch_end(self, batch, logs=None):
        pass


def build():
    note_compiler(model := small_model())
    return model


def build_for_more_steps():
    note_compiler(model := small_model(steps_per_execution=4))
    return model


def test_a_tuners_callback_is_judged_without_the_function_that_builds_the_model(tmp_path):
    def observed(function, objective="val_loss", is_builder=True):
        callback = TunerCallback()
        callback.tuner = SimpleNamespace(build=function, objective=objective)
        model = function() if is_builder else small_model()
        job = job_of(model, Batches(8), tmp_path, callbacks=[callback])
        found = settings_of(job, [callback])
        rehearsed = replace(found.callbacks[0], conduct=rehearse(job, callback))
        return replace(found, callbacks=(rehearsed,))

    def words(before, after):
        return {found.training for found in compare_callbacks(before, after)}

    original = observed(build)
    assert words(original, observed(build_for_more_steps)) == set()
    assert words(original, observed(build, objective="loss")) == {"unknown"}
    others = (observed(function, is_builder=False) for function in (build, build_for_more_steps))
    assert words(*others) == {"unknown"}


@pytest.fixture
def photos(tmp_path):
    image = pytest.importorskip("PIL.Image")
    random = np.random.default_rng(0)
    for number in range(24):
        path = tmp_path / "photos" / str(number % 2) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.fromarray(random.integers(256, size=(6, 6, 3), dtype="uint8")).save(path)
    return tmp_path / "photos"


def flow(folder, seed, flips=True):
    if KERAS2:
        generator = keras.preprocessing.image.ImageDataGenerator
    else:
        from keras.src.legacy.preprocessing.image import ImageDataGenerator as generator
    images = generator(rescale=1 / 255, horizontal_flip=flips)
    return images.flow_from_directory(folder, (4, 4), class_mode="sparse", batch_size=8, seed=seed)


def test_kept_images_train_the_same_and_a_lost_flip_does_not(photos, tmp_path):
    model = keras.Sequential(
        [keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    reference = Reference(is_slow=True)

    def observed(data, is_original=False):
        job = job_of(model, data, tmp_path)
        found = Observer(job, reference, 60).whole(is_original, 0, time.monotonic() + 200)
        job.restore_weights()
        return found

    original = observed(flow(photos, seed=3), is_original=True)
    assert judge(original, observed(keep_decoded(flow(photos, seed=3)))).is_same
    assert not judge(original, observed(keep_decoded(flow(photos, seed=3, flips=False)))).is_same


def test_a_seeded_loader_forgets_how_far_an_evaluation_got(photos):
    data = flow(photos, seed=3)
    state = passes.state_to_restore("evaluate", None, {"x": data})
    first, later = data[0][0], data[0][0]
    state.restore()
    assert (np.array_equal(data[0][0], first), np.array_equal(later, first)) == (True, False)


def test_a_later_fit_is_spared_the_read_only_of_the_very_same_data(tmp_path):
    model, data, last = small_model(), Batches(8), LastRead()
    last.note(job_of(model, data, tmp_path), {}, {})
    assert last.stands_for(job_of(model, data, tmp_path, epochs=9))
    assert not last.stands_for(job_of(model, Batches(8), tmp_path))
    assert not last.stands_for(job_of(model, data, tmp_path, steps_per_epoch=4))
    data.y[0] += 1
    assert not last.stands_for(job_of(model, data, tmp_path))


def test_a_slow_loader_is_read_only_once(tmp_path, monkeypatch):
    job = job_of(small_model(), Batches(1000, delay_s=0.002), tmp_path)
    reads, read = [], job.runner.read
    monkeypatch.setattr(job.runner, "read", lambda *given: reads.append(read(*given)))
    seen, _ = streams.observe_original(job, 0.01, time.monotonic() + 200, None)
    assert (len(reads), len(seen["training"].stream.passes[1].batch_sizes)) == (1, 6)
