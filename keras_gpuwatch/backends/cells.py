"""Finds the notebook cell, as the user sees it, that a piece of code came from."""

import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

_TIMED = ("<timed exec>", "<timed eval>")  # `%time` and `%%time` compile under these names
# Where we join cells into one script, each begins with this and its name. Empty lines follow, which
# keep an edit above a cell's first statement inside that cell.
CELL_START = "# keras-gpuwatch: cell "
LINES_BEFORE_CODE = 3
KERNELS_CELLS = "<ipython-input-gpuwatch"  # begins the name of such a script of a kernel's cells


class CellLine(NamedTuple):
    number: int | None  # the number in brackets beside the cell; None for an earlier `%%time` cell
    line: int | None  # as the editor numbers it; None where that is not known

    def __str__(self) -> str:
        if self.number is None:
            return "a cell with %time"
        cell = f"cell [{self.number}]"
        return cell if self.line is None else f"{cell}, line {self.line}"


def joined_place(filename: str, line: int) -> str | None:
    """Return a place such as "train.ipynb, cell 4, line 2", if `filename` is of joined cells."""
    if not filename.lower().endswith(".ipynb") and not filename.startswith(KERNELS_CELLS):
        return None
    return place_among_cells(filename, linecache.getlines(filename), line)


def place_among_cells(filename: str, script: Sequence[str], line: int) -> str | None:
    """Return the place of a line of joined cells. `script` has all their lines."""
    for start in reversed(range(min(line, len(script)))):
        if script[start].startswith(CELL_START):
            cell = script[start].removeprefix(CELL_START).strip()
            place = f"cell {cell}, line {line - start - LINES_BEFORE_CODE}"
            if filename.startswith(KERNELS_CELLS):
                return place
            return f"{os.path.basename(filename)}, {place}"
    return None


def cell_line(filename: str, line: int) -> CellLine | None:
    """Return the cell and line of code that IPython compiled, or None for any other code."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None or shell.history_manager is None:
        return None
    cells = shell.history_manager.input_hist_raw  # by their numbers
    if filename in _TIMED:
        return _timed_line(filename, line, cells)
    if (code := _source_without_file(filename)) is None:
        return None
    # A cell that was run again shows only its latest number.
    for count in reversed(range(1, len(cells))):
        if code in _as_compiled(shell, count):
            is_whole_cell = code == shell.history_manager.input_hist_parsed[count].strip()
            return CellLine(count, line + _lines_left_out(cells[count], not is_whole_cell))
    return None


def _source_without_file(filename: str) -> str | None:
    """Return the source that Python holds under this name, unless it read that from a file."""
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) < 3:
        return None
    _, file_time, lines, _ = entry
    if file_time is not None and os.path.exists(filename):  # IPython 7 gives its cells a time too
        return None
    return "".join(lines).strip()


def _as_compiled(shell: Any, count: int) -> list[str]:
    """Return a cell as Python. Under a cell magic, its body may be compiled by itself too."""
    history = shell.history_manager
    forms = [history.input_hist_parsed[count].strip()]
    if (cell := history.input_hist_raw[count].lstrip()).startswith("%%"):
        body = cell.partition("\n")[2]
        forms.append(shell.input_transformer_manager.transform_cell(body).strip())
    return forms


def _lines_left_out(cell: str, is_under_magic: bool) -> int:
    """Count the lines above the compiled code: empty ones, and any cell magic's."""
    code = cell.lstrip()
    if is_under_magic:
        code = code.partition("\n")[2].lstrip()
    return cell[: len(cell) - len(code)].count("\n")


def _timed_line(filename: str, line: int, cells: list[str]) -> CellLine:
    """Return the place of timed code. Its source is not kept, so it is known only as it runs."""
    is_running = any(
        (frame.f_code.co_filename, frame.f_code.co_name, number) == (filename, "<module>", line)
        for frame, number in traceback.walk_stack(sys._getframe())
    )
    if not is_running:
        return CellLine(None, None)
    count = len(cells) - 1
    cell = cells[count]
    if cell.lstrip().startswith("%%time"):
        return CellLine(count, line + _lines_left_out(cell, is_under_magic=True))
    return CellLine(count, None)
