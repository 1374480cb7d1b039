"""Shows a patch with every character as it is, so that a copy of it applies."""

import re

UNSHOWN = "?"
WHY_NOT_COPY = (
    "A copy of this patch would not apply: it has bytes that a clipboard would change, such as "
    "Latin-1 or Windows line ends."
)

# Control characters, which a terminal would act on, but for tabs and line ends.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # only a damaged report has these


def is_by_cell(diff: str) -> bool:
    """Whether it has the edit of a notebook's cell, which git cannot apply."""
    return re.search(r"(?im)^\+\+\+ .*\.ipynb, cell \d+$", diff) is not None


def as_bytes(diff: str) -> bytes:
    """Return the patch as a file holds it."""
    return _NO_BYTE.sub(UNSHOWN, diff).encode("utf-8", "surrogateescape")


def shown_lines(diff: str) -> list[str]:
    """Return its lines with their ends. A byte that is not UTF-8 is shown as Latin-1 reads it."""
    readable = _SURROGATE.sub(lambda found: as_bytes(found[0]).decode("latin-1"), diff)
    return re.findall(".*\n|.+", _CONTROL.sub(UNSHOWN, readable))


def survives_copying(diff: str, keeps_line_ends: bool = True) -> bool:
    """Whether the text that is shown, saved as UTF-8, is the patch."""
    is_shown_exactly = "".join(shown_lines(diff)) == diff
    return is_shown_exactly and (keeps_line_ends or "\r" not in diff)
