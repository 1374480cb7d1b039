"""The few kinds of block of which every result is made.

In a sentence, backticks mark code. Titles, labels and a table's cells are shown as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Mood = Literal["critical", "warning", "good", "info"]


@dataclass(frozen=True)
class Heading:
    """What a result is of, and its answer in one sentence."""

    title: str
    answer: str
    mood: Mood = "info"
    command: str = ""  # of ours that made the result, such as "try"
    device: str = ""
    state: str = ""  # of a fit that has not finished
    last_step: str | None = None  # its time, for such a fit
    facts: Sequence[str] = ()  # for a reader who has only this page, such as when it was run


@dataclass(frozen=True)
class Row:
    """A sentence with a label. A row without a sentence is not shown."""

    label: str
    text: str | None
    is_minor: bool = False  # in small print, where the format has that
    link: str = ""  # where the sentence leads
    continues: bool = False  # whether the row above has given the label already


def note(text: str | None) -> Row:
    """Return a remark in small print."""
    return Row("", text, is_minor=True)


@dataclass(frozen=True)
class Line:
    """One line of a table, with any rows that belong under it."""

    cells: Sequence[str]
    rows: Sequence[Row] = ()


@dataclass(frozen=True)
class Table:
    """A table without lines is not shown."""

    header: Sequence[str]
    lines: Sequence[Line]
    text_columns: int = 1  # those after these hold figures
    name_columns: int = 0  # these get a line of their own where the table would be too wide


@dataclass(frozen=True)
class Part:
    """One part of a bar."""

    name: str
    share: float  # of the bar's full length
    figure: str
    colour: str  # a class of the style sheet


@dataclass(frozen=True)
class Bar:
    """A whole, divided into its parts."""

    label: str
    figure: str
    parts: Sequence[Part]

    @property
    def named_parts(self) -> list[Part]:
        """Those of its legend. Input wait is worth naming even where there is next to none."""
        return [part for part in self.parts if part.share >= 0.01 or part.colour == "input_wait"]


@dataclass(frozen=True)
class Bars:
    """Several bars on one scale, with one legend."""

    bars: Sequence[Bar]


@dataclass(frozen=True)
class Patch:
    """A unified diff. A byte that is not UTF-8 is held as Python's surrogate for it."""

    diff: str
    is_to_apply: bool = False  # whether the reader may want it as a file


@dataclass(frozen=True)
class Card:
    """A finding or a plan: one sentence, and what to do about it."""

    key: str
    mood: Mood
    label: str
    summary: str
    blocks: Sequence["Block"] = ()
    gain: str | None = None
    flag: str = ""  # such as "Start here", on the one card that stands out


@dataclass(frozen=True)
class Series:
    colour: str  # a class of the style sheet
    points: Sequence[tuple[float, float]]  # (step, value)
    kind: Literal["area", "line"] = "line"


@dataclass(frozen=True)
class Band:
    """A range of steps, with the text that pointing at it shows."""

    first_step: int
    last_step: int
    text: str
    shaded: bool = False


@dataclass(frozen=True)
class Chart:
    """Values over a fit's steps. Later series are in front. Text has no form for it."""

    title: str
    series: Sequence[Series]
    bands: Sequence[Band]
    steps: int
    label: Callable[[float], str]  # words a value on the axis
    legend: Sequence[tuple[str, str]] = ()  # (colour, name)
    top: float | None = None  # of the axis, such as a card's capacity
    height: int = 110


@dataclass(frozen=True)
class Section:
    """Blocks under a title."""

    title: str
    blocks: Sequence["Block"]
    key: str = ""  # by which the tab knows it again, where its title changes


@dataclass(frozen=True)
class Fold:
    """Blocks that open on a click. Text leaves them out."""

    title: str
    blocks: Sequence["Block"]
    key: str


Block = Heading | Row | Table | Bar | Bars | Patch | Card | Chart | Section | Fold
