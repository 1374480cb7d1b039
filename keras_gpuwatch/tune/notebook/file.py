"""A `.ipynb` file: its code cells, and edits to them that keep every other byte."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_gpuwatch.tune.notebook.cells import Cells, cell_diff, edited_cells, script_of
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, spliced

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class NotANotebook(ValueError):
    """The message is a clause that says why, and begins with a verb."""


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def cells_of(data: bytes) -> dict[str, str]:
    """Return the code cells by their numbers, which count every kind of cell from 1."""
    import nbformat

    try:
        book = nbformat.convert(nbformat.reader.reads(data.decode("utf-8-sig")), 4)
        language = book.metadata.get("kernelspec", {}).get("language") or "python"
        cells = {
            str(number): "".join(cell.source)
            for number, cell in enumerate(book.cells, start=1)
            if cell.cell_type == "code"
        }
    except UnicodeError:
        raise NotANotebook("is not in UTF-8, as a notebook must be") from None
    except Exception as error:  # noqa: BLE001
        why = str(error.__cause__ or error).partition("\n")[0]
        raise NotANotebook(f"is not a notebook that Jupyter could open ({why:.200})") from None
    if not language.lower().startswith("python"):
        raise NotANotebook(f"is a notebook in {language:.40}, and not in Python")
    return cells


class NotebookFile(SourceFile):
    """A notebook that the patcher sees as a script. `data` and `edited` are its JSON."""

    def __init__(self, data: bytes) -> None:
        try:
            self._cells = cells_of(data)
        except NotANotebook as why:
            raise ByHand(f"the file {why}") from None
        super().__init__(script_of(self._cells).encode())
        self.data = data

    def edited(self) -> bytes:
        script = super().edited()
        SourceFile(script)  # it must still be Python
        return with_cells(self.data, edited_cells(self._cells, script.decode()))


def diff_by_cell(name: str, old: bytes, new: bytes) -> str:
    """Return a unified diff for each cell that differs."""
    old_cells, new_cells = cells_of(old), cells_of(new)
    return "".join(
        cell_diff(f"{name}, cell {number}", source, new_cells[number])
        for number, source in old_cells.items()
    )


def carried_over(old: bytes, new: bytes, now: bytes) -> bytes | None:
    """Make the edit from `old` to `new` in a notebook that has been saved again since.

    An editor that has it open saves new outputs by itself. Return None if the code has changed.
    """
    try:
        current = cells_of(now)
    except NotANotebook:
        return None
    before = cells_of(old)
    if _code_of(current) != _code_of(before):
        return None
    after = cells_of(new)
    edited = {
        number: after[earlier]
        for number, earlier in zip(_code_cells(current), _code_cells(before), strict=True)
        if after[earlier] != before[earlier]
    }
    return with_cells(now, edited)


def _code_cells(cells: Cells) -> list[str]:
    """Return the numbers of those that hold code. An editor adds an empty one after the last."""
    return [number for number, source in cells.items() if source.strip()]


def _code_of(cells: Cells) -> list[str]:
    return [cells[number] for number in _code_cells(cells)]


def with_cells(data: bytes, sources: Cells) -> bytes:
    """Return the notebook with these sources in place of those cells' own."""
    if not sources:
        return data
    text = data.decode("utf-8-sig")
    cells = _members(text, text.index("{")).get("cells")
    if cells is None:
        raise ByHand("the notebook is in a format from before 2015. Open it and save it first")
    splices = []
    for number, cell in enumerate(_values(text, cells.start), start=1):
        if (source := sources.get(str(number))) is not None:
            old = _members(text, cell.start)["source"]
            splices.append((old.start, old.end, _written_like(text, old, source)))
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    return mark + spliced(text, splices).encode()


class _Value(NamedTuple):
    """A value of JSON, and where it stands in the text."""

    content: Any
    start: int
    end: int


def _values(text: str, start: int) -> Iterator[_Value]:
    """Yield the items of the array that begins there, or an object's keys and values in turn."""
    decoder = json.JSONDecoder()
    end = start + 1
    while True:
        gap = _BETWEEN_VALUES.match(text, end)
        assert gap is not None
        if text[gap.end()] in "]}":
            return
        content, end = decoder.raw_decode(text, gap.end())
        yield _Value(content, gap.end(), end)


def _members(text: str, start: int) -> dict[str, _Value]:
    """Return the values, by key, of the object that begins there."""
    values = list(_values(text, start))
    return {key.content: value for key, value in zip(values[::2], values[1::2], strict=True)}


def _written_like(text: str, old: _Value, source: str) -> str:
    """Return a source as JSON in the form that `old` has: one string, or a list of its lines."""
    escapes = text.isascii() and "\\u" in text[old.start : old.end]
    items = [] if isinstance(old.content, str) else list(_values(text, old.start))
    if not items:
        return json.dumps(source, ensure_ascii=escapes)
    opening, closing = text[old.start : items[0].start], text[items[-1].end : old.end]
    if len(items) > 1:
        between = text[items[0].end : items[1].start]
    else:
        between = "," + opening.removeprefix("[")
    spelled = {item.content: text[item.start : item.end] for item in items}
    lines = [
        spelled.get(line) or json.dumps(line, ensure_ascii=escapes)
        for line in re.findall(".*\n|.+", source)
    ]
    return opening + between.join(lines) + closing
