"""`keep_decoded`, the one helper that a patch may call. It runs in the user's real training."""

import functools
import os
from typing import Any

from keras_gpuwatch.backends.keras.loaders import is_a
from keras_gpuwatch.keeping import datasets, functions, images


def keep_decoded(
    source: Any = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    pixels_up_to: float | None = None,
) -> Any:
    """Decode each file once in this run, and hand out copies from then on.

    Args:
        source: A function that turns a file's path into a sample and draws no random numbers; an
            iterator from `flow_from_directory` or `flow_from_dataframe`, which is changed in place;
            or a tf.data dataset. Without it, the result is a decorator, or an argument for
            `Dataset.apply`.
        folder: Keep the samples on disk under this folder until the run ends, and not in memory.
        pixels_up_to: For a dataset, store its first tensor as 256 levels from 0 to this value.

    Returns:
        The function, iterator or dataset to use from here on.

    Example:
        >>> @keep_decoded
        ... def read(path):
        ...     return Image.open(path).convert("RGB").resize((224, 224))
    """
    if source is None:
        return functools.partial(keep_decoded, folder=folder, pixels_up_to=pixels_up_to)
    where = None if folder is None else os.path.abspath(os.path.expanduser(folder))
    if is_a(source, "tensorflow", "DatasetV2"):
        return datasets.kept(source, where, pixels_up_to)
    if pixels_up_to is not None:
        raise ValueError("`pixels_up_to` is only for a tf.data dataset.")
    if images.keras_of_iterator(source) is not None:
        return images.kept(source, where)
    if functions.is_function(source):
        return functions.kept(source, where)
    raise TypeError(
        "keep_decoded takes a function, a tf.data dataset, or an iterator from "
        f"`flow_from_directory` or `flow_from_dataframe`, and not a `{type(source).__name__}`."
    )
