"""What a contained script is about to do, and the answer that it gets."""

import enum
from typing import Literal, NamedTuple

VARIABLE = "KERAS_GPUWATCH_TRY"  # holds the address at which the command answers

Action = Literal["write", "create", "remove", "rename", "touch", "claim", "network", "program"]


class Effect(NamedTuple):
    """`touch` changes a file's mode or times. `claim` is for native code that picks the names of
    its files itself, and its target is a glob pattern."""

    action: Action
    target: str  # an absolute path, or for the last two actions an address or a command
    destination: str = ""  # of a rename
    flags: int = 0  # of a write, as for `os.open`
    place: str | None = None  # the user's line, where that is known
    is_repeated: bool = False  # whether a callback or the body of a training loop is doing it


class Answer(enum.Enum):
    ALLOW = "let it happen"
    REFUSE = "make it fail with a permission error"
    DISCARD = "let it seem to happen where that is possible, and otherwise refuse it"


class Hello(NamedTuple):
    """What each Python of the script says first."""

    pid: int


class Terms(NamedTuple):
    """The answer to `Hello`."""

    scratch: str
    log: str
    root: int  # the process that was launched
    watch_files: bool  # whether Python must announce changes of files, as the kernel does not
    allow_network: bool
