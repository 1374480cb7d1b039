"""Runs a notebook's cells in their order, as one script. `try` and `verify` start this."""

import ast
import linecache
import os
import sys
import tempfile
import traceback
from importlib.machinery import SourceFileLoader
from types import CodeType, TracebackType
from typing import Any

from keras_gpuwatch.backends.places import in_framework, place
from keras_gpuwatch.tune.contain.inside import enter
from keras_gpuwatch.tune.notebook.cells import remember, script_of
from keras_gpuwatch.tune.notebook.file import cells_of
from keras_gpuwatch.tune.notebook.shell import start_shell

_FROM_THE_TOP = 'A notebook is run from its first cell down, as by "Restart and run all".'


class NotebookLoader(SourceFileLoader):
    """Loads a notebook as Python loads a module, so `verify` swaps its versions as a module's."""

    def path_stats(self, path: str) -> Any:
        raise OSError  # so that no bytecode is kept

    def source_to_code(self, data: Any, path: Any, *args: Any, **kwargs: Any) -> CodeType:  # type: ignore[override]
        script = script_of(cells_of(data))
        remember(script, path)
        return compile(script, path, "exec", dont_inherit=True)


def main(path: str) -> None:
    """Run the notebook in a guarded IPython shell."""
    shell = start_shell(tempfile.mkdtemp(dir=enter().scratch))
    code = NotebookLoader("__main__", path).get_code("__main__")
    assert code is not None
    sys.argv = [path]
    sys.excepthook = _show_error
    with shell.builtin_trap:
        try:
            exec(code, shell.user_ns)
        except NameError as error:
            if explanation := _out_of_order(error, path):
                raise NameError(explanation).with_traceback(error.__traceback__) from None
            raise


def _out_of_order(error: NameError, path: str) -> str | None:
    """Explain a name that the notebook sets only further down, or nowhere."""
    steps = traceback.extract_tb(error.__traceback__)
    if error.name is None or steps[-1].filename != path:
        return None
    running = next(step.lineno or 0 for step in steps if step.filename == path)
    tree = ast.parse("".join(linecache.getlines(path)))
    lines = [getattr(node, "lineno", 0) for node in ast.walk(tree) if _sets(node, error.name)]
    if not lines:
        return f"no cell sets `{error.name}`. Perhaps that cell was deleted. {_FROM_THE_TOP}"
    if min(lines) <= running:
        return None
    return (
        f"`{error.name}` is set only further down, at {place(path, min(lines))}. {_FROM_THE_TOP} "
        "Put its cells in the order in which they must run."
    )


def _sets(node: ast.AST, name: str) -> bool:
    """Return whether the node gives that name a value."""
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.alias):
        return (node.asname or node.name.partition(".")[0]) == name
    return isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name


def _show_error(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Print a traceback that names cells, from the notebook's own frame on."""
    steps = traceback.extract_tb(trace)
    lines = ["Traceback (most recent call last):\n"]
    for step in steps:
        is_runner = step.filename.endswith(("runpy.py", "<frozen runpy>"))
        if not is_runner and not in_framework(step.filename):
            lines.append(f"  {place(step.filename, step.lineno or 0)}\n    {step.line}\n")
    sys.stderr.writelines([*lines, *traceback.format_exception_only(kind, error)])


if __name__ == "__main__":
    main(os.path.realpath(sys.argv[1]))
