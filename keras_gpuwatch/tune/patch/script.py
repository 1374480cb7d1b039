"""The user's sources as a patch sees them, and the calls in them that made each fit."""

import ast
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.inputs import Loader
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Site, Sites
from keras_gpuwatch.tune.notebook.cells import is_script
from keras_gpuwatch.tune.notebook.file import NotebookFile, is_notebook
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, TextFile, name_of


class Script:
    """Opens each of the user's files once, and holds the edits to them.

    Args:
        calls: The sites of every Keras call that the script reached.
    """

    def __init__(self, calls: Sequence[Sites], read: Callable[[str], bytes]) -> None:
        self.calls, self._read = calls, read
        self.files: dict[str, TextFile] = {}  # those that were opened
        self.written: set[object] = set()  # what one fit's edit has done for later fits too

    def source(self, path: str) -> SourceFile:
        # In the notebook's own process, what is read under its name is its script already.
        is_json = is_notebook(path) and not is_script(self._read(path))
        file = self._open(path, NotebookFile if is_json else SourceFile)
        assert isinstance(file, SourceFile)
        return file

    def settings(self, path: str) -> TextFile:
        try:
            return self._open(path, TextFile)
        except UnicodeError:
            raise ByHand(f"{os.path.basename(path)} is not in UTF-8") from None

    def find(self, site: Site | None) -> tuple[SourceFile, ast.Call]:
        if site is None:
            raise ByHand("the call to change is not in your own source")
        file = self.source(site.file)
        return file, file.call_at(site)

    def users_of(self, site: Site) -> Iterator[tuple[Sites, str, Site]]:
        """Yield each call's data that has a stage from there, with the site as it met it."""
        for sites in self.calls:
            for data, stages in sites.stages.items():
                yield from ((sites, data, own) for own in stages if own and own == site)

    def _open(self, path: str, kind: Callable[[bytes], TextFile]) -> TextFile:
        real = os.path.realpath(path) if os.path.exists(path) else path
        if real not in self.files:
            self.files[real] = kind(self._read(real))
        return self.files[real]


@dataclass(frozen=True)
class Fit:
    """One fit of the script, and the changes that one edit makes to it."""

    script: Script
    sites: Sites
    report: Report
    changes: tuple[Change, ...]

    def call(self) -> tuple[SourceFile, ast.Call]:
        """Find the call of `fit`, or of the library that calls it."""
        return self.script.find(self.sites.fit)

    def modules(self, *words: str) -> list[SourceFile]:
        """Return the user's modules, and the fit's own source, that have any of those words."""
        paths = [path for path in self.sites.files if path.endswith(".py")]
        if self.sites.fit:
            paths.append(self.sites.fit.file)
        found = []
        for path in paths:
            with contextlib.suppress(ByHand):
                found.append(self.script.source(path))
        return [file for file in dict.fromkeys(found) if any(word in file.text for word in words)]

    def loader(self, data: Data) -> Loader:
        inputs = self.report.inputs
        return inputs.loader if data == "training" else inputs.validation_loader or Loader()

    def stage(self, data: Data, position: int) -> Site | None:
        stages = self.sites.stages.get(data, ())
        return stages[position] if position < len(stages) else None

    def data(self, data: Data) -> tuple[SourceFile, ast.expr]:
        """Find the argument that gives the fit that data."""
        file, call = self.call()
        source = self.report.source
        is_passed_on = source.library is not None and source.passes_arguments
        if data == "training":
            found = file.argument(call, "x", 1 if name_of(call) == "try_changes" else 0)
        else:
            found = file.argument(call, "validation_data")
        if found is None or not (is_passed_on or name_of(call) in ("fit", "try_changes")):
            raise ByHand(f"the data could not be told among the arguments of `{name_of(call)}`")
        return file, found
