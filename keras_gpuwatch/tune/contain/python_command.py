"""Reads a command line that starts Python."""

import os
import re
import shutil
from collections.abc import Sequence

_PYTHON = re.compile(r"(python|pypy|py)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_TAKE_A_VALUE = ("-X", "-W", "--check-hash-based-pycs")
_NAME_A_PYTHON = ("--python", "-p", "--name", "-n")  # options of uv and conda


def is_python(word: str) -> bool:
    """Return whether that program is a Python, by its name."""
    return bool(_PYTHON.fullmatch(os.path.basename(word)))


def split_options(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split Python's arguments into its options, and the rest from the file, `-m` or `-c` on."""
    options, rest = [], list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word in _TAKE_A_VALUE:
            options += [word, *rest[:1]]
            del rest[:1]
        elif joined := re.fullmatch(r"-([^-XWcm]*)([cm])(.*)", word, re.DOTALL):  # as in `-um`
            flags, kind, value = joined.groups()
            options += [f"-{flag}" for flag in flags]
            return options, [f"-{kind}", *filter(None, [value]), *rest]
        else:
            options.append(word)
    return options, rest


def up_to_python(words: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """Return a command's launcher, and its Python with its options. None if it names none."""
    words = [*_interpreter_of(words[0]), *words]
    for position, word in enumerate(words):
        if is_python(word) and not (position and words[position - 1] in _NAME_A_PYTHON):
            return words[:position], [word, *split_options(words[position + 1 :])[0]]
    return None


def _interpreter_of(program: str) -> list[str]:
    """Return the Python that a script's first line names, if it names one."""
    try:
        with open(shutil.which(program) or program, "rb") as file:
            line = os.fsdecode(file.readline(300)) if file.read(2) == b"#!" else ""
    except OSError:
        return []
    words = line.split()
    if words and os.path.basename(words[0]) == "env":
        del words[0]
    return words if words and is_python(words[0]) and not is_python(program) else []
