"""Does `verify` tell harmless edits from others? `python benchmarks/judge.py [EDIT ...]`

Each backend has a script with its usual kind of loader. No script sets a seed. A miss is a harmful
edit that passes, and a false alarm is a harmless one that does not.

With `store` as its argument, it observes every version in this process, and saves what it saw in
`tests/fixtures/judge/`, from which the tests judge the same edits.
"""

import sys
import tempfile
from pathlib import Path

from scripts import BACKEND, NAMES, ask, edited, folder_with

DATA = """\
import keras
import numpy as np
rng = np.random.default_rng(0)
x = rng.normal(size=(768, 12)).astype("float32")
y = (x[:, :3].sum(1) > 0).astype("int32")
x, y, x_val, y_val = x[:640], y[:640], x[640:], y[640:]
"""
MODEL = """\
layers = [keras.layers.Dense(32, activation="relu"), keras.layers.Dropout(0.1)]
model = keras.Sequential([keras.Input((12,)), *layers, keras.layers.Dense(2, activation="softmax")])
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
model.fit(train, validation_data=(x_val, y_val), epochs=8, verbose=0)
"""
LOADERS = {
    "tensorflow": """\
import tensorflow as tf
def scale(x, y):
    return x / 2, y
def augment(x, y):
    return x + tf.random.normal(tf.shape(x), stddev=0.1), y
train = tf.data.Dataset.from_tensor_slices((x, y)).map(scale).shuffle(640).map(augment).batch(32)
""",
    "jax": """\
class Rows(keras.utils.PyDataset):
    order = np.random.permutation(640)
    def __len__(self):
        return 20
    def __getitem__(self, index):
        rows = self.order[32 * index : 32 * index + 32]
        return np.stack([x[row] / 2 for row in rows]), y[rows]
    def on_epoch_end(self):
        self.order = np.random.permutation(640)
train = Rows()
""",
    "torch": """\
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 640
    def __getitem__(self, index):
        row = torch.from_numpy(x[index]) / 2
        return row + 0.1 * torch.randn(12), y[index]
train = torch.utils.data.DataLoader(Rows(), batch_size=32, shuffle=True)
""",
}
COMPILE = 'entropy")'
BUILD_FIRST = "model.fit(", "model.test_on_batch(*train[0])\nmodel.fit("
LOADED = (
    "model.compile(",
    "model.set_weights([w[::-1] for w in model.get_weights()])\nmodel.compile(",
)
STEERED = """\
class Cut(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == CUT_AT:
            self.model.optimizer.learning_rate = 3e-4
CUT_AT = 6
stop = keras.callbacks.EarlyStopping(patience=3)
model.fit(callbacks=[Cut(), stop], x="""
NOTING = """\
class Note(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.last = logs["loss"]
        if self.last < 0.01:
            print("done")
class Cut("""
SCHEDULED = "Adam(keras.optimizers.schedules.PiecewiseConstantDecay([100], [3e-3, 3e-4]))"
# What each backend's script has beyond `MODEL`.
EXTRAS = {
    "tensorflow": ("model.fit(", "model.fit("),
    "jax": ("model.fit(", STEERED),
    "torch": ("Adam(0.003)", SCHEDULED),
}
HARMLESS = {
    "tensorflow": {
        "cache_before_augmentation": (".shuffle(640)", ".cache().shuffle(640)"),
        "parallel_map": ("map(scale)", "map(scale, num_parallel_calls=4)"),
        "batch_before_map": (".map(augment).batch(32)", ".batch(32).map(augment).prefetch(2)"),
        "another_shuffle_seed": ("shuffle(640)", "shuffle(640, seed=7)"),
        "scale_in_numpy": ("((x, y)).map(scale)", "((x / 2, y))"),
        "xla": (COMPILE, 'entropy", jit_compile=True)'),
    },
    "jax": {
        "whole_batch_at_once": ("np.stack([x[row] / 2 for row in rows])", "x[rows] / 2"),
        "threads": ("train = Rows()", "train = Rows(workers=2)", *BUILD_FIRST),
        "steps_per_execution": (COMPILE, 'entropy", steps_per_execution=4)'),
        "validation_batch_size": ("epochs=8", "validation_batch_size=128, epochs=8"),
        "a_log": ("stop]", "stop, keras.callbacks.CSVLogger('log.csv')]"),
        "a_callback_that_notes": ("class Cut(", NOTING, "stop]", "stop, Note()]"),
        "a_default_spelt_out": ("patience=3", 'patience=3, mode="min", min_delta=0'),
        "renamed": (*("CUT_AT", "EPOCH_OF_CUT") * 2, *("Cut(", "Lower(") * 2),
        "another_seed": ("layers = [", "keras.utils.set_random_seed(5)\nlayers = ["),
    },
    "torch": {
        "workers": ("shuffle=True", "shuffle=True, num_workers=2"),
        "scaled_once": ("[index]) / 2", "[index])", "import torch", "import torch\nx = x / 2"),
        "own_generator": ("shuffle=True", "shuffle=True, generator=torch.Generator()"),
        "a_loss_by_its_class": (
            '"sparse_categorical_crossentropy"',
            "keras.losses.SparseCategoricalCrossentropy()",
        ),
        "progress_bar": ("verbose=0", "verbose=1"),
    },
}
HARMFUL = {
    "tensorflow": {
        "cache_after_augmentation": (".batch(32)", ".cache().shuffle(640).batch(32)"),
        "frozen_order": ("shuffle(640)", "shuffle(640, reshuffle_each_iteration=False)"),
        "small_shuffle_buffer": ("shuffle(640)", "shuffle(16)"),
        "drops_a_few_samples": (".map(scale)", ".skip(5).map(scale)"),
        "weaker_augmentation": ("stddev=0.1", "stddev=0.03"),
        "one_draw_for_a_batch": (
            *(".map(augment).batch(32)", ".batch(32).map(augment)"),
            *("tf.shape(x)", "[12]"),
        ),
    },
    "jax": {
        "labels_out_of_step": ("y[rows]", "y[np.sort(rows)]"),
        "never_reshuffled": ("self.order = np.random.permutation(640)", "pass"),
        "another_scale": ("x[row] / 2", "x[row] / 2.1"),
        "less_validation": ("epochs=8", "validation_batch_size=32, validation_steps=2, epochs=8"),
        # Keras reads ahead to build the model, and each epoch then misses a tenth of the samples.
        "threads_before_building": ("train = Rows()", "train = Rows(workers=2)"),
        "an_earlier_cut": ("CUT_AT = 6", "CUT_AT = 4"),
        "no_cut": ("[Cut(), stop]", "[stop]"),
        "less_patience": ("patience=3", "patience=2"),
        "other_data_later": (
            *("self.order = np", "self.epoch += 1\n        self.order = np"),
            *("    order =", "    epoch = 0\n    order ="),
            *("x[row] / 2", "x[row] / (2 + (self.epoch > 4))"),
        ),
        "loaded_weights": LOADED,
        "more_dropout": ("Dropout(0.1)", "Dropout(0.15)"),
    },
    "torch": {
        "drawn_with_replacement": (
            "shuffle=True",
            "sampler=torch.utils.data.RandomSampler(range(640), replacement=True)",
        ),
        "no_augmentation": (" + 0.1 * torch.randn(12)", ""),
        "clipped_gradients": ("3e-4]))", "3e-4]), clipnorm=0.5)"),
        "a_later_drop": ("[100]", "[120]"),
        "slightly_more_noise": ("0.1 * torch", "0.105 * torch"),
        "a_second_dropout": ("*layers,", "*layers, keras.layers.Dropout(0.02),"),
        "another_activation": ('"relu"', '"gelu"'),
    },
}


def store(script):
    root = Path(__file__).parents[1]
    sys.path.insert(0, str(root))
    from tests.support import observed

    versions = {"original": script}
    for label, edits in (("harmless", HARMLESS[BACKEND]), ("harmful", HARMFUL[BACKEND])):
        versions |= {f"{label} {name}": edited(script, *edits[name]) for name in edits}
    with tempfile.TemporaryDirectory() as folder:
        observed.save(BACKEND, observed.observe_all(versions, Path(folder)))


def main():
    script = edited(DATA + LOADERS[BACKEND] + MODEL, *EXTRAS[BACKEND])
    if "store" in NAMES:
        store(script)
        return
    wrong = {"miss": 0, "false alarm": 0}
    for edits, is_harmless in ((HARMLESS[BACKEND], True), (HARMFUL[BACKEND], False)):
        for name in [name for name in edits if name in NAMES or not NAMES]:
            with folder_with(old=script, train=edited(script, *edits[name])) as folder:
                result = ask(folder, "verify", "--before=old.py", "--seconds=6")
            passed = result["training"] in ("identical", "equivalent")
            fault = "" if passed == is_harmless else "miss" if passed else "false alarm"
            wrong[fault] = wrong.get(fault, 0) + 1
            print(f"{name:<28}{fault:<13}{result['training']:<12}{result['why']}", flush=True)
    print(f"{BACKEND}: {wrong['miss']} missed, {wrong['false alarm']} false alarms")


if __name__ == "__main__":
    main()
