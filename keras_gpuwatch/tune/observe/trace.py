"""What a witness saw in one run of the script. Imported as Python starts."""

from dataclasses import dataclass

from keras_gpuwatch.record.observation import Code, Observation, Pass
from keras_gpuwatch.tune.observe.marks import Mark


@dataclass(frozen=True)
class SeenFit:
    place: str | None
    glance: Observation  # only what can be read without running anything
    observation: Observation | None = None  # None for a call that was not sampled


@dataclass(frozen=True)
class SeenPass:
    """The first `evaluate` or `predict` from a line."""

    kind: str
    place: str
    code: Code  # of its data
    is_shuffled: bool
    samples: Pass | None = None  # the first few


@dataclass(frozen=True)
class Trace:
    fits: tuple[SeenFit, ...] = ()
    marks: frozenset[Mark] = frozenset()
    # Those that were first noted after the first fit was called, and before the last was.
    marks_between_fits: frozenset[Mark] = frozenset()
    passes: tuple[SeenPass, ...] = ()
