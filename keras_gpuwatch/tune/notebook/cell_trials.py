"""Runs a kernel's cell up to its fit, and has the trials run on that fit in place of training."""

import contextlib
import functools
import sys
from ast import Module
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends import sites
from keras_gpuwatch.backends.keras.model import is_keras2
from keras_gpuwatch.record.changes import Change
from keras_gpuwatch.tune.in_process import Request, data_of, try_here
from keras_gpuwatch.tune.live.fit_setup import arguments_of
from keras_gpuwatch.tune.live.job import Surroundings
from keras_gpuwatch.tune.notebook.kernel_cells import KernelCells
from keras_gpuwatch.tune.notebook.ready_cell import OF_COMPILE, compile_settings, ready_cell
from keras_gpuwatch.tune.patch.patch import FitEdits, Patch, make_patch
from keras_gpuwatch.tune.patch.source_file import ByHand
from keras_gpuwatch.tune.progress import SearchProgress
from keras_gpuwatch.tune.results import Results

Edits = Sequence[tuple[str, tuple[Change, ...]]]  # each with its words


class CannotTry(Exception):
    """The message says why, and what to do."""


class _AtTheFit(BaseException):
    """Ends the cell. It is no `Exception`, so that the cell's own handlers let it pass."""


@dataclass(frozen=True)
class Tried:
    """What came of a cell's trials.

    Attributes:
        cell: The source of a cell that fits with the plan's edits, if there is one.
        why_no_cell: A clause, where there is a plan and no such cell.
    """

    results: Results
    cell: str | None = None
    why_no_cell: str | None = None


class CellTrials:
    """The trials on the first fit of one cell.

    Args:
        shell: IPython's.
        cell: The one that is running, with its first line.
    """

    def __init__(self, shell: Any, cell: str, request: Request) -> None:
        self._variables: dict[str, Any] = shell.user_ns
        self._request = request
        self._cells = KernelCells(shell, cell)
        self._left = 0  # of the cell's statements, counting the one that is running
        self._compiled: list[Any] = []  # the models that this statement has compiled
        self._model: Any = None
        self._is_trying = False
        self._outcome: tuple[SearchProgress, Results] | BaseException | None = None

    def run(self) -> Tried:
        """Run the cell and its trials, and write the plan as a new cell."""
        with _taking(fit=self._fit, compile=self._compile), contextlib.suppress(_AtTheFit):
            self._run_cell()
        if self._outcome is None:
            raise CannotTry(
                "This cell ran to its end without a fit. Put the magic in one that fits."
            )
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        progress, results = self._outcome
        edits = [
            (kept.advice.text, tuple(map(self._cells.change, kept.advice.changes)))
            for kept in progress.plan
        ]
        patch = self._patch(progress, edits)
        try:
            results = results.with_trials(patch=self._cells.diff(patch), by_hand=patch.by_hand)
            cell = self._ready_cell(progress, edits) if edits else None
        except ByHand as why:
            return Tried(results.saved(progress.log_dir), why_no_cell=str(why))
        return Tried(results.saved(progress.log_dir), cell)

    def _run_cell(self) -> None:
        """Run the cell's statements one by one, up to the one that fits."""
        statements = self._cells.statements
        for index, statement in enumerate(statements):
            self._left = len(statements) - index
            self._compiled = []
            exec(compile(Module([statement], []), self._cells.filename, "exec"), self._variables)
            if self._outcome is not None:  # a bare `except` has caught `_AtTheFit`
                return

    def _compile(self, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
        """Compile as usual, and note a model that the cell's own statement compiles."""
        if not self._is_trying:
            self._compiled.append(model)
        return method(model, *args, **kwargs)

    def _fit(self, method: Any, model: Any, args: Any, kwargs: Any) -> Any:
        """Run the trials in place of the cell's fit, and end the cell.

        The trials run inside the call, and so under any `with` block that is around it.
        """
        if self._is_trying:
            return method(model, *args, **kwargs)
        if self._outcome is None:
            arguments = {"epochs": 1, **arguments_of(method, model, args, kwargs)}
            frame = sys._getframe()
            source = sites.source_of(frame)
            found = self._cells.sites(sites.sites_of(frame, model, data_of(arguments)), source)
            self._model = model
            self._is_trying = True
            try:
                origin = Surroundings(source, found)
                self._outcome = try_here(model, method, arguments, origin, self._request)
            except BaseException as error:  # noqa: BLE001
                self._outcome = error  # it is ours, and not for the cell to handle
            self._is_trying = False
        raise _AtTheFit

    def _patch(self, progress: SearchProgress, edits: Edits) -> Patch:
        assert progress.report is not None
        return make_patch([FitEdits(progress.sites, progress.report, edits)], (), self._cells.read)

    def _ready_cell(self, progress: SearchProgress, edits: Edits) -> str:
        """Return the cell that fits with these edits, or raise `ByHand`.

        A model that was compiled before the fit's own statement is not compiled again.
        """
        name, settings = None, []
        if not any(model is self._model for model in self._compiled):
            name = self._name_of_model(progress)
            changes = [change for _, changes in edits for change in changes]
            settings = compile_settings(name, changes, is_keras2(self._model))
            edits = [
                (words, tuple(change for change in changes if not isinstance(change, OF_COMPILE)))
                for words, changes in edits
            ]
        patch = self._patch(progress, edits)
        if patch.by_hand:
            raise ByHand("an edit needs your own hand")
        if patch.files.keys() - {self._cells.filename}:
            raise ByHand("an edit is in a file, which the kernel has read already")
        old = new = self._cells.script
        if patch.files:
            _, edited = patch.files[self._cells.filename]
            new = edited.decode()
        return ready_cell(old, new, self._left, name, settings)

    def _name_of_model(self, progress: SearchProgress) -> str:
        """Return a variable that holds the model, if possible the one that the fit names."""
        assert progress.report is not None
        names = [name for name, value in self._variables.items() if value is self._model]
        if not names:
            raise ByHand("no variable of the notebook holds the model")
        in_fit = progress.report.source.model
        return min(names, key=lambda name: (name != in_fit, name.startswith("_")))


@contextlib.contextmanager
def _taking(**takers: Callable[..., Any]) -> Iterator[None]:
    """Send those methods of every Keras model through a function, even if Keras is imported later.

    Each takes the method, the model, the arguments and the keywords.
    """

    def take(models: type, name: str) -> None:
        method, own = getattr(models, name), vars(models).get(name)

        @functools.wraps(method)
        def taken(model: Any, *args: Any, **kwargs: Any) -> Any:
            if name in takers:
                return takers[name](method, model, args, kwargs)
            return method(model, *args, **kwargs)

        def give_back() -> None:
            if vars(models).get(name) is not taken:  # something has wrapped it in turn
                return
            if own is None:
                delattr(models, name)
            else:
                setattr(models, name, own)

        setattr(models, name, taken)
        undo.callback(give_back)

    def take_all(keras: Any) -> None:
        for name in takers:
            take(keras.Model, name)

    with contextlib.ExitStack() as undo:
        undo.callback(takers.clear)
        for package in ("keras", "tf_keras"):
            after_import(package, take_all)
        yield
