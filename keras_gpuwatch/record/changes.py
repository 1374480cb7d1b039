"""The changes that can be tried. A finding words one, a trial applies it, and a patch writes it.

A `position` is a stage's place in `Loader.stages`.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

Data = Literal["training", "validation"]
Reach = Literal["training", "validation", "fit"]


@dataclass(frozen=True)
class Change:
    """What the engine needs to know of any change.

    Attributes:
        fills: Whether it gains only once a first epoch has filled it, as a cache does.
        touches_model: Whether the step may compute anything else from the same batch.
    """

    fills: ClassVar[bool] = False
    touches_model: ClassVar[bool] = False

    @property
    def touches(self) -> Reach:
        """The part of an epoch whose time it can change."""
        return "fit"

    @property
    def alters(self) -> str | None:
        """How it is known to alter training, in a sentence. It is then an unsafe fix."""
        return None


@dataclass(frozen=True)
class DataChange(Change):
    """A change to the training data or to the validation data."""

    data: Data

    @property
    def touches(self) -> Reach:
        return self.data


@dataclass(frozen=True)
class ModelChange(Change):
    touches_model = True


@dataclass(frozen=True)
class Workers(DataChange):
    count: int
    processes: bool = False
    queue: int | None = None  # where Keras's default is too short
    torch_threads: int | None = None
    builds_first: bool = False  # or Keras reads ahead to build the model, and then skips batches
    of_fit: bool = False  # Keras 2 takes them as arguments of `fit`, for all of its data

    @property
    def touches(self) -> Reach:
        return "fit" if self.of_fit or self.torch_threads else self.data


@dataclass(frozen=True)
class ParallelMap(DataChange):
    position: int
    calls: int  # -1 is AUTOTUNE
    threads: int | None = None  # for tf.data's pool, where the stage mostly sleeps


@dataclass(frozen=True)
class Move(DataChange):
    """The stage at `position` goes just before the one at `before`."""

    position: int
    before: int
    count: int | None = None  # for a `skip` that then counts items and not batches


@dataclass(frozen=True)
class Cache(DataChange):
    """After the stage at `position`. It would freeze an earlier shuffle, so it has its own."""

    fills = True

    position: int
    shuffle: int | None = None
    batch: int | None = None  # where batches were made of shuffled items, they are made anew

    @property
    def code(self) -> str:
        code = ".cache()" + (f".shuffle({self.shuffle})" if self.shuffle else "")
        return f".unbatch(){code}.batch({self.batch})" if self.batch else code


@dataclass(frozen=True)
class Prefetch(DataChange):
    pass


@dataclass(frozen=True)
class NoAutotune(DataChange):
    @property
    def touches(self) -> Reach:
        """The autotuner stalls between two epochs, so all of an epoch is timed."""
        return "fit"


@dataclass(frozen=True)
class ValidationBatch(ModelChange):
    size: int

    @property
    def touches(self) -> Reach:
        return "validation"


@dataclass(frozen=True)
class Compile(ModelChange):
    """The step no longer runs eagerly. It uses XLA or the like with `jit`, and else does not."""

    jit: bool
    was_eager: bool = False


@dataclass(frozen=True)
class StepsPerExecution(ModelChange):
    count: int


@dataclass(frozen=True)
class Policy(ModelChange):
    name: str

    @property
    def alters(self) -> str:
        return "The layers before the last compute in 16 bits."


@dataclass(frozen=True)
class BatchSize(Change):
    size: int
    factor: int  # against the size now
    position: int | None = None  # in a tf.data pipeline

    @property
    def alters(self) -> str:
        return f"An epoch has 1/{self.factor} of the optimizer's steps."


@dataclass(frozen=True)
class WithoutCallback(ModelChange):
    name: str


@dataclass(frozen=True)
class ReadyBatches(Change):
    @property
    def touches(self) -> Reach:
        return "training"


@dataclass(frozen=True)
class OnCpu(ModelChange):
    pass
