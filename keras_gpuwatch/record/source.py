"""Where a call stands in the user's code, and what they named its parts."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    """None where the code could not be read, or has an expression that is too long to quote."""

    place: str | None = None  # "train.py:41"
    model: str | None = None  # the expression before `.fit`
    data: str | None = None
    validation: str | None = None
    library: str | None = None  # the package that calls `fit`; `place` is then the call to that
    passes_arguments: bool = True  # whether the user's call takes any argument of `fit`


@dataclass(frozen=True)
class Site:
    """One call in a source file. A column counts UTF-8 bytes, and is None where it is unknown.

    A route stands for the chain of the user's calls that led to it, so a helper has one for each
    of its callers.
    """

    file: str
    name: str  # of the function or method
    line: int  # with `column`, where the call ends
    column: int | None = None
    route: int = field(default=0, compare=False)  # by which this object was made
    routes: frozenset[int] = field(default=frozenset(), compare=False)  # all that were taken so far


@dataclass(frozen=True)
class Sites:
    """The calls that made one fit, for a patch. Keys are "training" and "validation"."""

    fit: Site | None = None
    compile: Site | None = None
    last_layer: str | None = None  # its class
    loaders: dict[str, Site] = field(default_factory=dict)  # of a `DataLoader`
    stages: dict[str, tuple[Site | None, ...]] = field(default_factory=dict)  # as `Loader.stages`
    lengths: dict[str, int] = field(default_factory=dict)  # of a pipeline, in batches, if known
    files: tuple[str, ...] = ()  # the user's modules, and the settings files that were read
    command: tuple[str, ...] = ()  # the script's arguments
