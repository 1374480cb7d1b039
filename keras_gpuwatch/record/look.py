"""What `try` saw when it looked into the live data. A watched fit is never looked into."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reader:
    """Code in the user's loader that was seen to turn a file into the same sample each time."""

    file: str
    module: str
    span: tuple[int, ...]  # its first line and column, then its last; columns count UTF-8 bytes
    path: str  # the expression in it that names the file
    code: str  # its beginning, to quote
    place: str | None = None


@dataclass(frozen=True)
class Decoding:
    """What a Python loader decodes in one pass. Keras's own image iterator has no `readers`."""

    files: int
    mib: float
    readers: tuple[Reader, ...] = ()


@dataclass(frozen=True)
class StageOutput:
    """One pass of a tf.data stage's output, from items that are spread over all of its source."""

    position: int
    mib: float | None = None
    pixels_up_to: float | None = None  # 1 or 255, if it gives images as floats within that range


@dataclass(frozen=True)
class Tokens:
    """Batches of token numbers that end in padding, which the model masks."""

    padded_length: int
    batch_longest: float  # the mean, over the batches that were read
    longest: int | None = None  # None unless all of the data was read
    by_preprocessor: bool = False  # whether KerasHub's `sequence_length` sets the padded length


@dataclass(frozen=True)
class DataLook:
    decoding: Decoding | None = None
    outputs: tuple[StageOutput, ...] = ()
    shuffle_can_move: bool = False  # whether a patch can put the user's `shuffle` behind a cache
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Look:
    training: DataLook = field(default_factory=DataLook)
    validation: DataLook = field(default_factory=DataLook)
    free_disk_mib: float | None = None  # in the working folder
    library_compiles: bool = False  # whether a library, and not the user's code, calls `compile`

    def at(self, data: str) -> DataLook:
        return self.training if data == "training" else self.validation
