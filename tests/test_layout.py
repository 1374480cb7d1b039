"""What import-linter cannot hold."""

import ast
import functools
import re
from pathlib import Path

import keras_gpuwatch

PACKAGE = Path(keras_gpuwatch.__file__).parent
OF_NAMED_TUPLES = {"_replace", "_make", "_asdict", "_fields"}
OF_PYTHON = {"_getframe", "_exit", "_repr_html_"}


@functools.cache
def nodes():
    return [
        (path.relative_to(PACKAGE), node)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]


def test_private_names_are_read_only_through_the_accessor():
    def is_private(name):
        return re.match("_[a-z]", str(name)) and name not in OF_NAMED_TUPLES | OF_PYTHON

    def read_directly(node):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            return is_private(node.attr)
        is_getattr = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr"
        return is_getattr and is_private(getattr(node.args[1], "value", None))

    assert [f"{path}:{node.lineno}" for path, node in nodes() if read_directly(node)] == []


def test_the_accessor_is_used_only_where_frameworks_are_known():
    users = {path.parts[0] for path, node in nodes() if getattr(node, "id", None) == "private"}
    assert users == {"backends", "tune"}


def test_nothing_changes_the_interpreter_or_reads_other_threads_stacks():
    """But for the script's process under `try`, which is thrown away."""
    names = {getattr(node, "attr", None) for path, node in nodes() if path.name != "child.py"}
    assert not names & {"setswitchinterval", "_current_frames", "PyDLL", "pythonapi", "freeze"}
