"""Turns cells into one Python script, line for line, and takes edits of that back into the cells.

IPython is imported only for a cell that is not plain Python.
"""

import ast
import contextlib
import difflib
import linecache
import re
import warnings
from collections.abc import Mapping

from keras_gpuwatch.backends.cells import CELL_START, LINES_BEFORE_CODE
from keras_gpuwatch.tune.patch.source_file import ByHand

Cells = Mapping[str, str]  # each cell's source, by what follows "cell" in its name

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_CELL_MAGIC = re.compile(r"%%(\w+)")
_TIMED_LINE = re.compile(r"(\s*)%time\s+(\S.*)")
_TIMED = "  # %time"  # ends the statement of such a line
_LINE_MAGIC = re.compile(r"(\s*)get_ipython\(\)\.run_line_magic\('(\w+)'")
_ASSIGNS_OUTPUT = re.compile(r"^(\s*\w+\s*=\s*)!")  # which IPython 7 misses on Python 3.12 and up
_OURS = re.compile(r"(\s*)(%gpuwatch|%\w*load_ext\s+keras_gpuwatch|!\s*keras-gpuwatch)\b")
# IPython takes these for magics where they are all of a cell.
_WITHOUT_PERCENT = re.compile(
    r"(pip|conda|cd|ls|pwd|cat|cp|mv|rm|mkdir|env|run|matplotlib|load_ext)(\s+[^\s=(,].*)?"
)
_AROUND_PYTHON = ("time", "capture", "prun", "gpuwatch")  # cell magics that run their body once
_FOR_A_FRONT_END = ("matplotlib", "tensorboard", "tensorflow_version", "pinfo", "pinfo2", "debug")
_FUTURE = "from __future__ import annotations\n"
_LATE_ANNOTATIONS = re.compile(r"(?m)^from __future__ import .*\bannotations\b")


def script_of(cells: Cells) -> str:
    """Return the cells as Python. A cell that cannot run becomes a statement that says why."""
    parts = []
    if any(map(_LATE_ANNOTATIONS.search, cells.values())):
        parts.append(_FUTURE)
    for name, source in cells.items():
        parts.append(CELL_START + name + "\n" * LINES_BEFORE_CODE)
        parts += [f"{line}\n" for line in _python_lines(source)]
    return "".join(parts)


def is_script(data: bytes) -> bool:
    """Return whether it is what `script_of` gives."""
    return data.startswith((CELL_START.encode(), _FUTURE.encode()))


def remember(script: str, filename: str) -> None:
    """Have Python give this as the source of the code that is compiled under that name."""
    linecache.cache[filename] = len(script), None, lines_of(script), filename  # None: for good


def edited_cells(cells: Cells, script: str) -> dict[str, str]:
    """Return the new source of each cell that differs in an edited `script_of(cells)`."""
    edited = {}
    for part in re.split(f"(?m)^{re.escape(CELL_START)}", script)[1:]:
        name, *lines = _bare_lines(part)
        old, new = _python_lines(cells[name]), lines[LINES_BEFORE_CODE - 1 :]
        if new != old:
            edited[name] = _with_lines(cells[name], old, new)
    if _tree_of(script_of({**cells, **edited})) != _tree_of(script):
        raise ByHand("the edit would disturb one of the notebook's `%` or `!` lines")
    return edited


def cell_diff(title: str, old: str, new: str) -> str:
    """Return a unified diff of one cell."""
    old_lines, new_lines = ([f"{line}\n" for line in _bare_lines(text)] for text in (old, new))
    return "".join(difflib.unified_diff(old_lines, new_lines, title, title))


def lines_of(text: str) -> list[str]:
    """Return its lines with their ends, as Python counts them."""
    return _LINE.findall(text)


def _bare_lines(text: str) -> list[str]:
    """Return its lines without their ends."""
    return [line.rstrip("\r\n") for line in lines_of(text)]


def _tree_of(script: str) -> str:
    """Return text that is equal for two scripts if their code is."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.dump(ast.parse(script))


def _python_lines(source: str) -> list[str]:
    """Return a line of Python for each line of a cell."""
    indent = _indent_of(source)
    lines = [line.removeprefix(indent) for line in _bare_lines(source)]
    code = [line for line in lines if line.strip()]
    if len(code) == 1 and _WITHOUT_PERCENT.fullmatch(code[0].strip()):
        lines[lines.index(code[0])] = f"%{code[0]}"
    if _syntax_error(lines):
        with contextlib.suppress(SyntaxError):  # the next check tells of it
            lines = _without_magics(lines)
    if error := _syntax_error(lines):
        why = f"{error.msg}, in line {error.lineno} of this cell"
        return _padded([f"raise SyntaxError({why!r})"], len(lines))
    return _without_declarations(lines)


def _indent_of(source: str) -> str:
    """Return the first line's indent, which IPython takes from the whole cell."""
    first = next((line for line in _bare_lines(source) if line.strip()), "")
    if first.lstrip().startswith("#") and not _syntax_error([source]):
        return ""
    return first[: len(first) - len(first.lstrip())]


def _syntax_error(lines: list[str]) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile("\n".join(lines) + "\n", "<cell>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return error
    except ValueError as error:  # a null byte, or half of a surrogate pair
        return SyntaxError(str(error), ("<cell>", 1, 1, ""))
    return None


def _padded(lines: list[str], count: int) -> list[str]:
    """Return the lines, with empty ones added up to `count`."""
    return lines + [""] * (count - len(lines))


def _without_magics(lines: list[str]) -> list[str]:
    """Translate IPython's own syntax. Code under `%time` and the like stays in sight as code."""
    from IPython.core.inputtransformer2 import TransformerManager

    manager = TransformerManager()
    lines = list(lines)
    for number, line in enumerate(lines):
        if magic := _CELL_MAGIC.match(line):
            if magic[1] not in _AROUND_PYTHON:
                call = manager.transform_cell("\n".join(lines[number:])).strip()
                return _padded([*lines[:number], call], len(lines))
            lines[number] = "pass"
        elif line.strip():
            break
    lines = [_ASSIGNS_OUTPUT.sub(r"\1%sx ", line) for line in lines]
    for _ in range(len(lines)):
        has_changed, result = manager.do_one_token_transform([f"{line}\n" for line in lines])
        result = [line.rstrip("\n") for line in result]
        if not has_changed or result == lines:
            break
        # IPython joins a magic's continued lines into one.
        at = next(number for number, line in enumerate(result) if line != lines[number])
        count = len(lines) - len(result) + 1
        lines[at : at + count] = _padded([_in_place_of(lines[at], result[at], count)], count)
    return lines


def _in_place_of(line: str, translated: str, count: int) -> str:
    """Return the Python for a magic that begins with that line, and takes `count` lines."""
    if count == 1 and (timed := _TIMED_LINE.fullmatch(line)):
        return f"{timed[1]}{timed[2]}{_TIMED}"
    if ours := _OURS.match(line):
        return f"{ours[1]}pass"
    if (magic := _LINE_MAGIC.match(translated)) and magic[2] in _FOR_A_FRONT_END:
        return f"{magic[1]}pass"
    return translated


def _without_declarations(lines: list[str]) -> list[str]:
    """Leave out what a cell may begin with, but the middle of a script may not have."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse("\n".join(lines) + "\n")
    for node in tree.body:
        is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        if (is_future or isinstance(node, ast.Global)) and node.col_offset == 0:
            first, last = node.lineno - 1, node.end_lineno or 0
            rest = lines[last - 1].encode()[node.end_col_offset :].decode()
            lines[first:last] = _padded([f"pass{rest}"], last - first)
    return lines


def _with_lines(source: str, old: list[str], new: list[str]) -> str:
    """Return a cell with the edit from `old` to `new`. Its other lines stay as they are."""
    newline = "\r\n" if "\r\n" in source else "\n"
    has_last_end = source.endswith(("\r", "\n"))
    written = lines_of(source if has_last_end else source + newline)
    indent = _indent_of(source)
    lines = []
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for kind, old_start, old_end, start, end in matcher.get_opcodes():
        if kind == "equal":
            lines += written[old_start:old_end]
        else:
            lines += [as_in_cell(line, indent) + newline for line in new[start:end]]
    text = "".join(lines)
    return text if has_last_end else text.removesuffix(newline)


def as_in_cell(line: str, indent: str) -> str:
    """Return a line of the script as a cell has it."""
    if line.endswith(_TIMED):
        code = line.lstrip()
        line = f"{line.removesuffix(code)}%time {code.removesuffix(_TIMED)}"
    return indent + line if line else ""
