"""What feeds the fit, and how it behaved. None means "not measured"."""

from dataclasses import dataclass
from typing import Literal

LoaderKind = Literal["tf.data", "arrays", "PyDataset", "generator", "DataLoader", "grain", "other"]
ENDLESS = -1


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

    @property
    def fixed_size(self) -> int:
        """`size`, or 0 where that is unknown or left to TensorFlow."""
        return max(self.size or 0, 0)

    @property
    def calls_python(self) -> bool:
        return self.kind == "Generator" or any("PyFunc" in op for op in self.ops)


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


@dataclass(frozen=True)
class SlowStage:
    """The tf.data stage that took most time."""

    stage: Stage
    share: float  # of the time spent in all stages
    op: str | None = None
    concurrency: float = 1.0  # calls in progress at once, on average
    later_share: float | None = None  # of the time in all stages: those that do not feed this one
    stages_at_once: float = 1.0  # the time in all stages over the pipeline's; a prefetch raises it
    # Of the time in all stages: those that feed this one with no buffer between.
    feeding_share: float | None = None
    busy_threads: float | None = None  # running the ops of any stage, on average


@dataclass(frozen=True)
class Load:
    """The host while steps were running, without compilation and breaks between epochs."""

    cores: float  # that this process may use
    process_cores: float  # kept busy by this process
    busy_cores: float | None = None  # kept busy by anyone, loader processes included
    disk_read_mib_per_s: float | None = None
    file_read_mib_per_s: float | None = None  # also counts the page cache and network mounts
    loader_gil_share: float | None = None  # of the time, the loader's code held Python's GIL
    loader_cores: float | None = None  # that a Python loader's threads ran on or queued for
    python_loop_ns: float | None = None  # one turn of a fixed loop: how fast Python ran here
    loader_blocked: float | None = None  # threads asleep or in I/O, if the loader holds the GIL
    gil_taken_share: float | None = None  # of the training time, by any thread
    worker_cores: float | None = None  # kept busy by a loader's worker threads, by their clocks


@dataclass(frozen=True)
class Inputs:
    loader: Loader = Loader()
    load: Load | None = None
    slow_stage: SlowStage | None = None
    batch_mib: float | None = None  # the NumPy arrays in a PyDataset's or generator's mean batch
