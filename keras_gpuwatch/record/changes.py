"""The changes that can be tried. A finding words one, a trial applies it, and a patch writes it.

A `position` is a stage's place in `Loader.stages`.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from keras_gpuwatch.record.look import Reader

HELPER = "keras_gpuwatch.keep_decoded"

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
    """A cache after the stage at `position`.

    It would freeze an earlier shuffle, so that one `moves` behind it, or else it has a `shuffle` of
    its own.
    """

    fills = True

    position: int
    shuffle: int | None = None
    batch: int | None = None  # where batches were made of shuffled items, they are made anew
    moves: int | None = None  # the position of the user's `shuffle`
    folder: str | None = None  # under which it is stored, if not in memory
    pixels_up_to: float | None = None  # where pixels are stored as 256 levels from 0 to this

    @property
    def code(self) -> str:
        code = ".cache()"
        if self.folder:
            levels = f", pixels_up_to={self.pixels_up_to:g}" if self.pixels_up_to else ""
            code = f'.apply({HELPER}(folder="{self.folder}"{levels}))'
        if self.shuffle:
            code += f".shuffle({self.shuffle})"
        return f".unbatch(){code}.batch({self.batch})" if self.batch else code

    @property
    def alters(self) -> str | None:
        if not self.pixels_up_to:
            return None
        top = self.pixels_up_to
        return (
            f"Pixels are stored in 8 bits, which moves each by at most {top / 510:.2g} in a range "
            f"of 0 to {top:g}, and clips any that lie outside it."
        )


@dataclass(frozen=True)
class KeepDecoded(DataChange):
    """Keeps what those readers give, or with none, the images of Keras's own iterator."""

    fills = True

    readers: tuple[Reader, ...] = ()
    folder: str | None = None  # under which it is stored, if not in memory

    @property
    def touches(self) -> Reach:
        """The user's code may serve both kinds of data."""
        return "fit" if self.readers else self.data


@dataclass(frozen=True)
class TrimPadding(DataChange):
    """Each batch of tokens is cut after its longest sequence, rounded up to a `multiple`."""

    touches_model = True

    multiple: int = 1

    def function(self, name: str, tf: str) -> list[str]:
        """The lines of the function to map, with those names for itself and for TensorFlow."""
        lines = [
            f"def {name}(tokens, *rest):",
            '    """Drop the last columns of a batch, as far as they hold nothing but padding."""',
            f"    columns = {tf}.range({tf}.shape(tokens)[1]) + 1",
            f"    length = {tf}.reduce_max({tf}.where(tokens != 0, columns, 1))",
        ]
        if (size := self.multiple) > 1:
            why = "each length is compiled anew"
            lines.append(f"    length = (length + {size - 1}) // {size} * {size}  # {why}")
        return [*lines, "    return tokens[:, :length], *rest"]


@dataclass(frozen=True)
class SequenceLength(DataChange):
    """KerasHub's preprocessor pads that data to `length`, in place of `was`."""

    touches_model = True

    length: int
    was: int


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
class AsyncCheckpoint(Change):
    """Each `ModelCheckpoint` becomes a `BackgroundCheckpoint`."""


@dataclass(frozen=True)
class ReadyBatches(Change):
    @property
    def touches(self) -> Reach:
        return "training"


@dataclass(frozen=True)
class OnCpu(ModelChange):
    pass
