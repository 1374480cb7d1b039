"""Keeps a tf.data dataset in tf.data's own cache, under a name that no other run has."""

import os
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.keeping.store import make_run_folder, remove_at_exit, run_folder

_TOP_LEVEL = 255


def kept(dataset: Any, folder: str | None, pixels_up_to: float | None) -> Any:
    """Return the dataset with a cache, which holds 8-bit pixels if `pixels_up_to` is given."""
    import tensorflow as tf

    name = ""
    if folder is not None:
        remove_at_exit(folder)
        make_run_folder(run_folder(folder))
        name = os.path.join(run_folder(folder), os.urandom(4).hex())
    if pixels_up_to is None:
        return dataset.cache(name)
    dtype = tf.nest.flatten(dataset.element_spec)[0].dtype
    if not (dtype.is_floating and pixels_up_to > 0):
        raise ValueError("`pixels_up_to` must be above 0, and the first tensor must hold floats.")
    level = pixels_up_to / _TOP_LEVEL
    stored = _map_first(dataset, lambda pixels: tf.saturate_cast(tf.round(pixels / level), "uint8"))
    return _map_first(stored.cache(name), lambda levels: tf.cast(levels, dtype) * level)


def _map_first(dataset: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to the first tensor of each element."""
    import tensorflow as tf

    def apply(*element: Any) -> Any:
        first, *rest = tf.nest.flatten(element)
        return tf.nest.pack_sequence_as(dataset.element_spec, [function(first), *rest])

    return dataset.map(apply, num_parallel_calls=tf.data.AUTOTUNE)
