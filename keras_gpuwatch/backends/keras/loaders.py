"""Recognises the data that was given to `fit` or to a hand-written loop."""

import itertools
import multiprocessing
import sys
from types import GeneratorType
from typing import Any

from keras_gpuwatch.backends.places import place
from keras_gpuwatch.backends.private import private, why_off
from keras_gpuwatch.backends.private_names import Feature
from keras_gpuwatch.measure.step import leaves
from keras_gpuwatch.record.inputs import Loader


def describe_loader(data: Any, arguments: dict[str, Any], backend: str | None) -> Loader:
    """Return what kind of loader `data` is, and how it is set up.

    `arguments` are those of `fit`, where Keras 2 takes its workers; none for a loop.
    """
    name = data.__name__ if isinstance(data, GeneratorType) else type(data).__name__
    if why_off(Feature.INPUT):
        return Loader("other", name)
    # In a fit on TensorFlow, Keras runs any Python loader behind a prefetch.
    prefetched = backend == "tensorflow" and bool(arguments)
    if is_a(data, "tensorflow", "OwnedIterator"):
        data = private(data, "_dataset")
    elif is_a(data, "tensorflow", "DistributedDataset"):
        data = private(data, "_original_dataset")
    if is_a(data, "tensorflow", "DatasetV2"):
        from keras_gpuwatch.backends.tensorflow.pipeline import describe_pipeline

        return describe_pipeline(data, continues=bool(arguments.get("steps_per_epoch")))
    if is_a(data, "torch", "DataLoader"):
        return _data_loader(data, prefetched)
    if is_a(data, "grain", ""):
        return Loader("grain", name, overlapped=True)
    if is_a(data, "keras", "PyDataset") or is_a(data, "keras", "Sequence"):
        return _py_dataset(data, name, arguments, prefetched)
    wraps_another = type(data).__module__ in ("builtins", "itertools")
    if isinstance(data, GeneratorType) or (hasattr(data, "__next__") and not wraps_another):
        return Loader(
            "generator",
            name,
            workers=0,
            processes=False,
            overlapped=prefetched,
            place=_defined_at(data),
            uses_hdf5=_has_hdf5_open(),
        )
    if arguments and (hasattr(data, "shape") or isinstance(data, (list, tuple, dict))):
        on_disk = (
            is_a(array, "numpy", "memmap") or is_a(array, "h5py", "")
            for array in _first_arrays(data)
        )
        return Loader("arrays", overlapped=prefetched, in_memory=not any(on_disk))
    return Loader("other", name)


def is_a(data: Any, package: str, name: str) -> bool:
    """Whether `data` is of that class, or with no `name` of any, from that package.

    "keras" stands for `tf_keras` too.
    """
    packages = ("keras", "tf_keras") if package == "keras" else (package,)
    return any(
        package_of(kind) in packages and name in ("", kind.__name__) for kind in type(data).__mro__
    )


def package_of(kind: type) -> str:
    """Return the top package of a class, or "" if it names none, as some of Cython's do not."""
    module = getattr(kind, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else ""


def _data_loader(data: Any, prefetched: bool) -> Loader:
    workers, dataset = data.num_workers, data.dataset
    return Loader(
        "DataLoader",
        type(dataset).__name__,
        workers,
        processes=workers > 0,
        overlapped=prefetched or workers > 0,
        persistent=bool(data.persistent_workers),
        place=_defined_at(dataset),
        is_stream=is_a(dataset, "torch", "IterableDataset"),
        forks=forks_workers(),
    )


def _py_dataset(data: Any, name: str, arguments: dict[str, Any], prefetched: bool) -> Loader:
    if "workers" in arguments:
        workers, processes = arguments["workers"], arguments["use_multiprocessing"]
    elif arguments:
        workers, processes = private(data, "_workers"), private(data, "_use_multiprocessing")
    else:  # only Keras's own loops start a PyDataset's workers
        workers, processes = 0, False
    if workers == 1 and not processes:
        workers = 0
    return Loader(
        "PyDataset",
        name,
        workers,
        bool(processes),
        overlapped=prefetched or bool(workers),
        place=_defined_at(data),
        batches=private(arguments.get("epoch_iterator"), "_num_batches"),
        uses_hdf5=_has_hdf5_open(),
        forks=forks_workers(),
    )


def forks_workers() -> bool:
    """Whether new worker processes are made by a fork.

    Asking with `allow_none` leaves the user free to choose a start method later.
    """
    default = multiprocessing.get_all_start_methods()[0]
    return (multiprocessing.get_start_method(allow_none=True) or default) == "fork"


def _first_arrays(data: Any) -> list[Any]:
    return list(itertools.islice(leaves(data), 64))


def _defined_at(data: Any) -> str | None:
    """Return the place of the user's function that makes a loader's items."""
    paths = (f"{name}.__code__" for name in ("__getitem__", "__next__", "__iter__"))
    code = data.gi_code if isinstance(data, GeneratorType) else private(type(data), *paths)
    return place(code.co_filename, code.co_firstlineno) if code else None


def _has_hdf5_open() -> bool:
    files = private(sys.modules.get("h5py"), "h5f")
    return files is not None and files.get_obj_count(types=files.OBJ_DATASET) > 0
