"""What feeds the fit, and how it behaved. None means "not measured"."""

import re
from dataclasses import dataclass, field
from typing import Literal

from keras_gpuwatch.record.model import Sequences

LoaderKind = Literal["tf.data", "arrays", "PyDataset", "generator", "DataLoader", "grain", "other"]
ENDLESS = -1

_ONLY_PASS_ON = ("TensorSlice", "Tensor", "Shuffle", "Batch", "Repeat", "Take", "Cache", "Prefetch")
_RANDOM_OP = re.compile(r".*(Random|Rng|Multinomial|Truncated|Sample).*")
# Before 0.4.0, a stage listed these calls of functions that have state, and not the ops inside.
_UNOPENED_CALL = re.compile(r"StatefulPart.*|If|While")


@dataclass(frozen=True)
class Stage:
    """One step of a tf.data pipeline, as the user wrote it."""

    kind: str  # "Map", "Shuffle", "Batch", ...
    name: str | None = None  # its `name=`
    function: str | None = None
    ops: tuple[str, ...] = ()  # the op types inside its function
    parallel_calls: int | None = None  # -1 is AUTOTUNE
    size: int | None = None  # of a batch, or of a shuffle's or a prefetch's buffer
    count: int | None = None  # the elements that it yields; -1 is endless
    # The user's line that added it, as "train.py:12", and any library function between.
    place: str | None = field(default=None, compare=False)
    helper: str | None = field(default=None, compare=False)
    element_mib: float | None = None
    drops_remainder: bool = False
    position: int | None = None  # in `Loader.stages`, which tells two like stages apart
    feeds: int | None = field(default=None, compare=False)  # the position of the stage after it
    reshuffles: bool | None = None  # whether a shuffle has a new order for each pass

    @property
    def fixed_size(self) -> int:
        """`size`, or 0 where that is unknown or left to TensorFlow."""
        return max(self.size or 0, 0)

    @property
    def calls_python(self) -> bool:
        return self.kind == "Generator" or any("PyFunc" in op for op in self.ops)

    @property
    def decodes(self) -> bool:
        """Whether it reads or decodes files, which can be done only one at a time."""
        return any(op.startswith(("Decode", "ReadFile")) and "CSV" not in op for op in self.ops)

    @property
    def draws(self) -> bool:
        """Whether one of its ops draws random numbers."""
        return any(map(_RANDOM_OP.fullmatch, self.ops))

    @property
    def is_random(self) -> bool:
        """Whether it draws random numbers in its graph, or may do."""
        return self.kind == "Random" or self.draws or any(map(_UNOPENED_CALL.fullmatch, self.ops))


@dataclass(frozen=True)
class Loader:
    kind: LoaderKind = "other"
    name: str | None = None
    workers: int | None = None  # 0 where batches are made one at a time
    processes: bool = False
    overlapped: bool = False  # whether batches are made in the background, during compute
    stages: tuple[Stage, ...] = ()  # from the source onwards
    persistent: bool = False  # whether a DataLoader keeps its workers between epochs
    continues: bool = False  # whether `steps_per_epoch` has a tf.data pipeline run across epochs
    untuned: bool = False  # whether a tf.data pipeline's options turn its autotuner off
    place: str | None = None  # where its class or generator is defined
    batches: int | None = None  # a PyDataset's length
    is_stream: bool = False  # whether a DataLoader's dataset is an `IterableDataset`
    in_memory: bool = False  # whether arrays are plain ones, and not read from a file
    uses_hdf5: bool = False  # whether h5py, which has one lock for all threads, has a dataset open
    forks: bool | None = None  # whether worker processes would be forked, and not spawned

    @property
    def only_passes_on(self) -> bool:
        """Whether it is a tf.data pipeline that does no work on its tensors."""
        return bool(self.stages) and all(stage.kind in _ONLY_PASS_ON for stage in self.stages)


@dataclass(frozen=True)
class SlowStage:
    """The tf.data stage that took most time."""

    stage: Stage
    share: float  # of the time spent in all stages
    op: str | None = None
    kept_share: float | None = None  # of its output, what a later `filter` lets through
    # Filled up to 0.1.11.
    concurrency: float | None = None
    later_share: float | None = None
    stages_at_once: float | None = None
    feeding_share: float | None = None
    busy_threads: float | None = None


@dataclass(frozen=True)
class Load:
    """The host while steps were running, without compilation and breaks between epochs."""

    cores: float  # that this process may use
    process_cores: float  # kept busy by this process
    busy_cores: float | None = None  # kept busy by anyone, loader processes included
    disk_read_mib_per_s: float | None = None
    file_read_mib_per_s: float | None = None  # also counts the page cache and network mounts
    gil_taken_share: float | None = None  # of the time, some thread kept Python's GIL for long
    loader_gil_share: float | None = None  # as much of that as the loader's CPU time can explain
    loader_cores: float | None = None  # kept busy by the input's threads and processes
    python_loop_ns: float | None = None  # one turn of a fixed loop: how fast Python ran here
    free_memory_mib: float | None = None
    # Filled up to 0.1.11.
    loader_blocked: float | None = None
    worker_cores: float | None = None


@dataclass(frozen=True)
class Padding:
    """The lengths of sequences, in a few of the training batches. All but the last are means."""

    batches: int
    padded_length: float
    mean_length: float
    batch_longest: float
    longest: int
    sequences: Sequences


@dataclass(frozen=True)
class Samples:
    """What fingerprints of the training samples showed. The first four are of the first epoch."""

    read: int
    distinct: int
    batches: int
    distinct_batches: int
    compared: int = 0  # of the second epoch's samples
    seen_before_share: float | None = None  # of those
    each_epoch: Literal["same", "fresh"] | None = None  # None where that does not tell
    in_same_order: bool | None = None


@dataclass(frozen=True)
class Inputs:
    loader: Loader = Loader()
    load: Load | None = None
    slow_stage: SlowStage | None = None
    batch_mib: float | None = None  # of the mean batch
    batch_dtype: str | None = None  # of its largest tensor
    validation_loader: Loader | None = None
    batch_shapes: tuple[tuple[int | None, ...], ...] = ()  # of the largest batch's tensors
    padding: Padding | None = None
    samples: Samples | None = None
