"""The cells that a kernel has run, as one script in which a patch can find what it edits."""

import ast
import itertools
import os
from dataclasses import replace
from typing import Any

from keras_gpuwatch.backends.cells import (
    CELL_START,
    KERNELS_CELLS,
    LINES_BEFORE_CODE,
    cell_line,
)
from keras_gpuwatch.record.changes import Change, KeepDecoded
from keras_gpuwatch.record.look import Reader
from keras_gpuwatch.record.source import Site, Sites, Source
from keras_gpuwatch.tune.notebook.cells import cell_diff, edited_cells, remember, script_of
from keras_gpuwatch.tune.patch.patch import Patch, reader
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, name_of

_numbers = itertools.count(1)


class KernelCells:
    """The latest run of each of a kernel's cells, joined into one script.

    Args:
        shell: IPython's.
        cell: The one that is running, with its first line. It ends the script.

    Attributes:
        filename: Under which Python has the script's source.
    """

    def __init__(self, shell: Any, cell: str) -> None:
        *earlier, last = shell.history_manager.input_hist_raw
        if _code_in(last) == _code_in(cell):
            cell = last
        else:  # it is not in the history, as when a program runs it
            earlier.append(last)
        history = [*earlier, cell]
        latest = {_code_in(source): count for count, source in enumerate(history)}
        self._cells = {f"[{count}]": history[count] for count in sorted(latest.values())}
        self.filename = f"{KERNELS_CELLS}-{next(_numbers)}>"
        self.script = script_of(self._cells)
        remember(self.script, self.filename)
        self._file = SourceFile(self.script.encode())
        self._starts = {
            line.removeprefix(CELL_START): number + LINES_BEFORE_CODE
            for number, line in enumerate(self.script.split("\n"))
            if line.startswith(CELL_START)
        }

    @property
    def statements(self) -> list[ast.stmt]:
        """The statements of the running cell."""
        start = max(self._starts.values())
        return [statement for statement in self._file.tree.body if statement.lineno > start]

    def read(self, name: str) -> bytes:
        """Return a source for the patcher."""
        if name == self.filename:
            return self.script.encode()
        if not os.path.isfile(name):
            raise ByHand("the code to change is in a cell that has been run again since")
        return reader(0)(name)

    def diff(self, patch: Patch) -> str | None:
        """Return the patch with a part for each cell, and then those of any files."""
        files, parts = dict(patch.files), []
        if versions := files.pop(self.filename, None):
            for name, source in edited_cells(self._cells, versions[1].decode()).items():
                parts.append(cell_diff(f"cell {name}", self._cells[name], source))
        return "".join([*parts, replace(patch, files=files).text or ""]) or None

    def sites(self, sites: Sites, source: Source) -> Sites:
        """Return a fit's sites within the script.

        Nothing noted where a model was compiled or a loader made as their cells ran, so those
        calls are found by the names that the fit is given.
        """
        stages = {data: tuple(map(self._site, found)) for data, found in sites.stages.items()}
        sites = replace(sites, stages=stages, command=())
        if sites.fit is None or sites.fit.file != self.filename:
            return sites
        fit = self._file.call_at(sites.fit)
        names = {"training": source.data, "validation": source.validation}
        loaders = {data: self._last_call("DataLoader", name, fit) for data, name in names.items()}
        return replace(
            sites,
            compile=self._last_call("compile", source.model, fit),
            loaders={data: site for data, site in loaders.items() if site},
        )

    def change(self, change: Change) -> Change:
        """Return a change with any code that it names as that stands in the script."""
        if isinstance(change, KeepDecoded):
            return replace(change, readers=tuple(map(self._reader, change.readers)))
        return change

    def _line(self, filename: str, line: int) -> int | None:
        """Return the script's line for one that IPython has compiled."""
        found = cell_line(filename, line)
        if found is None or found.line is None or f"[{found.number}]" not in self._starts:
            return None
        return self._starts[f"[{found.number}]"] + found.line

    def _site(self, site: Site | None) -> Site | None:
        """Return a site as it stands in the script. One in a file stays as it is."""
        if site is None or (line := self._line(site.file, site.line)) is None:
            return site
        return replace(site, file=self.filename, line=line)

    def _reader(self, found: Reader) -> Reader:
        """Return a reader as it stands in the script. One in a file stays as it is."""
        first, column, last, end_column = found.span
        if (line := self._line(found.file, first)) is None:
            return found
        span = line, column, line + last - first, end_column
        return replace(found, file=self.filename, span=span)

    def _last_call(self, called: str, variable: str | None, fit: ast.Call) -> Site | None:
        """Find the call that last set a variable up, be it in the function that gave its value."""
        file = self._file
        for name in reversed(file.names(variable or "", fit)):
            if file.start(name) >= file.start(fit):
                continue
            parent = file.parent_of(name)
            if isinstance(parent, ast.Attribute) and parent.attr == called:
                return self._only_call(called, [file.parent_of(parent)])
            if isinstance(name.ctx, ast.Store):
                statement = file.statement_of(name)
                return self._only_call(called, [statement, *self._functions_for(statement)])
        return None

    def _functions_for(self, statement: ast.stmt) -> list[ast.AST]:
        """Return the definitions, as they then were, of the functions that it calls."""
        called = {name_of(node) for node in ast.walk(statement) if isinstance(node, ast.Call)}
        latest: dict[str, ast.AST] = {
            node.name: node
            for node in self._file.tree.body
            if isinstance(node, ast.FunctionDef) and node.lineno < statement.lineno
        }
        return [node for name, node in latest.items() if name in called]

    def _only_call(self, called: str, within: list[ast.AST]) -> Site | None:
        """Return the site of the call of that name, if these nodes hold exactly one."""
        nodes = (node for outer in within for node in ast.walk(outer))
        calls = [node for node in nodes if isinstance(node, ast.Call) and name_of(node) == called]
        if len(calls) != 1:
            return None
        return Site(self.filename, called, calls[0].end_lineno or 0, calls[0].end_col_offset)


def _code_in(cell: str) -> str:
    """Return a cell without our magic, since it is the same cell with it as without it."""
    cell = cell.strip()
    return cell.partition("\n")[2].strip() if cell.startswith("%%gpuwatch") else cell
