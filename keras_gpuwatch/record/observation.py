"""What a fit consumes and computes, as far as it was looked at. It is never stored."""

from dataclasses import dataclass, field, replace
from typing import Any

from keras_gpuwatch.record.changes import Data

BATCH_SIZE = "the batch size"  # a key of `Observation.settings`


@dataclass(frozen=True)
class Code:
    """Stands for some objects, with all the code and the values that they lead to."""

    digest: str = ""
    outline: str = ""  # the same, without the numbers
    fractions: frozenset[float] = frozenset()  # the numbers that are written with a point
    # For each long array or list: a checksum of its first items, and one of all of them.
    tables: frozenset[tuple[int, int]] = frozenset()


@dataclass(frozen=True)
class Part:
    """A layer, a loss, a metric or a callback."""

    kind: str  # the nearest class of Keras's that it has
    name: str  # as the user knows it
    config: dict[str, str] = field(default_factory=dict)  # of that class, by argument
    acts_later: bool = False  # whether it has state or draws, which a few losses may not show


@dataclass(frozen=True)
class Conduct:
    """What a callback did when it was taken through the fit's epochs, with no training."""

    rates: tuple[float, ...] = ()  # the learning rate in each epoch, if it set any
    stops_after: int | None = None  # epochs
    changes: frozenset[str] = frozenset()  # "model", "training" and "validation" (their data)
    may_change: frozenset[str] = frozenset()  # the same, by code that did not run
    is_certain: bool = False  # whether it would do just that in the real fit

    @property
    def is_passive(self) -> bool:
        acts = self.rates or self.stops_after is not None or self.changes
        return not (acts or self.may_change)


@dataclass(frozen=True)
class Callback:
    part: Part
    code: Code | None = None  # None if all of it is Keras's
    conduct: Conduct | None = None  # None if it was not rehearsed
    hooks_batches: bool = False
    serves_search: bool = False  # whether it holds what builds the models, as a tuner's does


@dataclass(frozen=True)
class Weight:
    """One of a model's variables, as a fit begins."""

    name: str
    shape: tuple[int, ...]
    figures: tuple[float, float, float]  # its mean, its deviation, and a sum with fixed weights
    is_seed: bool = False
    is_drawn: bool = False  # whether it is known to be just what its initializer makes


@dataclass(frozen=True)
class Pass:
    """One epoch's samples. A sample is a row of a few numbers that stand for its values, of which
    the first is their norm, and the second their sum."""

    inputs: Any
    labels: Any  # with any sample weights
    batch_sizes: tuple[int, ...]
    drew_random: bool = False  # whether a random generator of Python's, NumPy's or torch's moved


@dataclass(frozen=True)
class Stream:
    """The training data, or the validation data."""

    passes: tuple[Pass, ...]
    form: str  # the types of a batch's tensors, and their shapes but for the first two axes
    steps: int | None = None  # in a full epoch
    is_shortened: bool = False  # whether only the start of its source was used
    is_cut: bool = False  # whether the passes were left before their ends
    has_random_stage: bool = False
    # What a pipeline has before a cache: "random" ops, a Python "function" or a "generator".
    cached: frozenset[str] = frozenset()
    workers_copy_randomness: bool = False
    workers_share_file: bool = False
    remade: Pass | None = None  # the same samples, made into a batch several times
    remade_from: Any = None  # rows that tell which samples those were, where that is known
    code: Code = Code()  # what makes the samples, without what only delivers them
    delivery: str = ""  # the rest, such as its workers, caches and prefetching
    shuffle_reach: int | None = None  # the elements that are mixed, in a pipeline or in arrays
    replay: Pass | None = None  # batches that were made one by one, from the same random draws
    widths: tuple[int, ...] = ()  # the values in a sample's inputs, for each of the first batches

    @property
    def is_random(self) -> bool:
        return self.has_random_stage or self.passes[-1].drew_random

    def is_made_like(self, other: "Stream") -> bool:
        """Whether the same code makes the samples of both, and delivers them in the same way."""
        return (self.code.digest, self.delivery) == (other.code.digest, other.delivery)


@dataclass(frozen=True)
class Run:
    """A few short epochs, from the same weights."""

    losses: tuple[float, ...]
    learning_rates: tuple[float, ...]
    moved: float  # the distance that the trainable weights went
    drew_random: bool = False  # whether Python drew random numbers once the step was compiled


@dataclass(frozen=True)
class Computation:
    runs: tuple[Run, ...]  # on the original's batches, each with other random draws
    steps: int  # in a run
    own_run: Run | None = None  # on its own first batches, where those are not the original's
    validation: dict[str, float] = field(default_factory=dict)  # before any step
    on_gpu: bool = False
    nudged: Run | None = None  # the first run again, from weights that differ in their last bit
    first_step: Run | None = None
    padded_loss: float | None = None  # on its own first batches, where those end in zeros


@dataclass(frozen=True)
class Observation:
    """All that was seen of one fit. A part is None if it was not looked at."""

    settings: dict[str, str] = field(default_factory=dict)  # by name, such as "the epochs"
    layers: tuple[Part, ...] = ()
    losses: tuple[Part, ...] = ()
    metrics: tuple[Part, ...] = ()
    callbacks: tuple[Callback, ...] = ()
    step_code: Code = Code()  # of the model, its losses and its optimizers
    compiled_as: str = ""  # what may give it other random draws, such as XLA
    steps_per_execution: int = 1
    schedule: Code | None = None  # of the learning rate
    rates: dict[int, float] = field(default_factory=dict)  # what that gives, by step
    total_steps: int | None = None
    weights: tuple[Weight, ...] = ()
    training: Stream | None = None
    validation: Stream | None = None
    computation: Computation | None = None
    obstacle: str | None = None  # why it could not be looked at

    def stream(self, which: Data) -> Stream | None:
        return self.training if which == "training" else self.validation

    def with_stream(self, which: Data, stream: Stream) -> "Observation":
        if which == "training":
            return replace(self, training=stream)
        return replace(self, validation=stream)
