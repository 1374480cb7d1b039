"""What a contained script is about to do, and the answer that it gets."""

import enum
import os
from typing import Literal, NamedTuple

VARIABLE = "KERAS_GPUWATCH_TRY"  # holds the address at which the keeper answers
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

Action = Literal[
    "write", "create", "remove", "rename", "link", "touch", "claim", "network", "program"
]


class CannotContain(Exception):
    """No script may run, or its effects were not undone. The message says why, and what to do."""


class CannotUndo(Exception):
    """One change could not be undone, so it must not happen. The message says why, in a clause."""


class Effect(NamedTuple):
    """One thing that a script is about to do.

    `touch` changes a file's mode, owner, times or attributes. `claim` is for native code that picks
    the names of its files itself, and its target is a glob pattern. With no flags it makes,
    renames and removes files, but writes in none that is there already.
    """

    action: Action
    target: str  # an absolute path, or for the last two actions an address or a command
    destination: str = ""  # of a rename or a hard link
    flags: int = 0  # of a write, as for `os.open`
    place: str | None = None  # the user's line, where that is known
    is_repeated: bool = False  # whether a callback or the body of a training loop is doing it
    pid: int = 0

    @property
    def at_place(self) -> str:
        """The user's line in brackets, to follow a word in a sentence. Empty if it is not known."""
        return f" ({self.place})" if self.place else ""


class Decision(enum.Enum):
    """What is to become of an effect."""

    ALLOW = "let it happen"
    REFUSE = "make it fail with a permission error"
    PRETEND = "let it seem to happen where that is possible, and otherwise refuse it"
    READ_ONLY = "open the file for reading where that is possible, and otherwise refuse it"


class Terms(NamedTuple):
    """What the keeper tells each Python of the script as it starts."""

    scratch: str
    log: str
    command: str  # the address at which the command answers the engine's messages
    root: int  # the process that was launched
    has_filter: bool  # whether the kernel announces changes of files, so that Python need not
    allow_network: bool
    proof: str  # a folder in which the process must be seen trying to make a name
