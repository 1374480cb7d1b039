"""Recognises the data that was given to `fit` or to a hand-written loop."""

import sys
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from keras_gpuwatch.record.inputs import Loader

_LIBRARIES = ("keras_gpuwatch", "keras", "tf_keras", "tensorflow", "jax", "torch", "grain", "numpy")


def describe_loader(data: Any, arguments: dict[str, Any], backend: str | None) -> Loader:
    """`arguments` are those of `fit`, where Keras 2 takes its workers; none for a loop."""
    name = getattr(data, "__name__", None) if isinstance(data, GeneratorType) else None
    name = name or type(data).__name__
    # In a fit on TensorFlow, Keras runs any Python loader behind a prefetch.
    prefetched = backend == "tensorflow" and bool(arguments)
    if _is(data, "tensorflow", "OwnedIterator"):
        data = getattr(data, "_dataset", None)
    elif _is(data, "tensorflow", "DistributedDataset"):
        data = getattr(data, "_original_dataset", None)
    if _is(data, "tensorflow", "DatasetV2"):
        from keras_gpuwatch.backends.tensorflow.pipeline import describe_pipeline

        return describe_pipeline(data, continues=bool(arguments.get("steps_per_epoch")))
    if _is(data, "torch", "DataLoader"):
        workers = data.num_workers
        name = type(data.dataset).__name__
        overlapped, persistent = prefetched or workers > 0, bool(data.persistent_workers)
        return Loader("DataLoader", name, workers, workers > 0, overlapped, persistent=persistent)
    if _is(data, "grain", ""):
        return Loader("grain", name, overlapped=True)
    if _is(data, "keras", "PyDataset") or _is(data, "keras", "Sequence"):
        source = vars(data) | {"workers": getattr(data, "_workers", 1)} | arguments
        processes = bool(source.get("use_multiprocessing", source.get("_use_multiprocessing")))
        workers = source["workers"] if source["workers"] > 1 or processes else 0
        if not arguments:  # only `fit` starts a PyDataset's workers
            workers, processes = 0, False
        return Loader("PyDataset", name, workers, processes, prefetched or workers > 0)
    wraps_another = type(data).__module__ in ("builtins", "itertools")
    if isinstance(data, GeneratorType) or (hasattr(data, "__next__") and not wraps_another):
        return Loader("generator", name, 0, False, prefetched)
    if arguments and (hasattr(data, "shape") or isinstance(data, (list, tuple, dict))):
        return Loader("arrays", overlapped=prefetched)
    return Loader("other", name)


def loader_code(data: Any, loader: Loader) -> frozenset[CodeType]:
    """Return the user's functions that are on a thread's stack while a batch is being made."""
    if isinstance(data, GeneratorType):
        return frozenset([data.gi_code])
    if loader.kind == "tf.data":
        from keras_gpuwatch.backends.tensorflow.pipeline import python_op_code

        return python_op_code(loader)
    if loader.kind not in ("PyDataset", "DataLoader", "generator") or loader.processes:
        return frozenset()
    owners = [data]
    while loader.kind == "DataLoader" and hasattr(owners[-1], "dataset") and len(owners) < 8:
        owners.append(owners[-1].dataset)
    names = ("__getitem__", "__getitems__", "__iter__", "__next__")
    methods = [getattr(type(owner), name, None) for owner in owners for name in names]
    return frozenset(method.__code__ for method in methods if isinstance(method, FunctionType))


def versions() -> dict[str, str]:
    """The versions of the libraries that the program has imported."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES:
        version = getattr(sys.modules.get(name), "__version__", None)
        if isinstance(version, str):
            found[name] = str(version)
    return found


def _is(data: Any, package: str, name: str) -> bool:
    return any(
        package in kind.__module__.partition(".")[0] and name in ("", kind.__name__)
        for kind in type(data).__mro__
    )
