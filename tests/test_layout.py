"""What import-linter cannot hold."""

import ast
import functools
import re
from pathlib import Path

import pytest

import keras_gpuwatch
from keras_gpuwatch.backends.private_names import TABLE

PACKAGE = Path(keras_gpuwatch.__file__).parent
OF_NAMED_TUPLES = {"_replace", "_make", "_asdict", "_fields"}
OF_PYTHON = {"_getframe", "_current_frames", "_exit", "_repr_html_"}
# Strings that look like private names, and are Python's own or no attribute at all.
OF_NO_FRAMEWORK = {
    "_normal_accessor",
    *("_poll", "_winapi", "_get_code_from_file", "_lru_cache_wrapper", "_pytest"),
    "_EagerConst",  # an op, in the text of an error
    "_r",  # a key in a capture
    "_exit_code",  # a variable that IPython sets after a `!` line
}
WITHOUT_FRAMEWORKS = ("diagnosis", "record", "store", "views")
PRIVATE_MODULE = re.compile(
    r"(tensorflow\.python|(tf_)?keras\.src|(jax|torch|h5py)\._[a-z]\w*)(\.\w+)+"
)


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


def listed_paths():
    """Each name in the table, after the dotted path of its owner."""
    return {
        f"{owner.replace(':', '.')}.{name}"
        for row in TABLE
        for owner in row.owner.split("|")
        for name in re.split("[ |]", row.names)
    }


def private_names_in(tree):
    """Yield the private names in a file's strings and keywords, and the methods it overrides."""
    own_classes = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    endings = endings_in(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            parts = str(node.value).split(".")
            if node in endings:
                del parts[0]
            yield from {part for part in parts if re.match("_[A-Za-z]", part)} - own_classes
        elif isinstance(node, ast.keyword) and re.match("_[a-z]", node.arg or ""):
            yield node.arg
        elif isinstance(node, ast.ClassDef) and is_of_a_framework(node):
            methods = (getattr(member, "name", "") for member in node.body)
            yield from (name for name in methods if re.match("_[a-z]", name))


def endings_in(tree):
    """The strings that only end a name, as in `f"{mode}_end"` and `name.endswith("_end")`."""
    endings = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            endings.update(node.values[1:])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("swith"):
            endings.update(node.args)
    return endings


def is_of_a_framework(class_node):
    return any(ast.unparse(base).startswith(("tf.", "jax.", "torch.")) for base in class_node.bases)


def private_paths_in(tree):
    """Yield the private modules that a file names, and what it takes from those that it imports."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {
                name.asname or name.name: f"{node.module}.{name.name}" for name in node.names
            }
    paths = list(imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths += [name.name for name in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            paths.append(f"{imported[node.value.id]}.{node.attr}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append(node.value)
    return filter(PRIVATE_MODULE.fullmatch, paths)


def unlisted_in(source):
    tree, paths = ast.parse(source), listed_paths()
    names = {part for path in paths for part in path.split(".")} | OF_NO_FRAMEWORK
    return {
        *(
            name
            for name in private_names_in(tree)
            # An f-string such as f"_async_{mode}" has only the start of its names.
            if name not in names
            and not (name[-1] == "_" and any(n.startswith(name) for n in names))
        ),
        *(
            module
            for module in private_paths_in(tree)
            if not any(f"{path}.".startswith(f"{module.removeprefix('tf_')}.") for path in paths)
        ),
    }


def test_every_private_name_has_a_row_in_the_table():
    unlisted = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in WITHOUT_FRAMEWORKS
        and path.name != "private_names.py"
        for name in unlisted_in(path.read_bytes())
    ]
    assert not unlisted, "Add to backends/private_names.py:\n" + "\n".join(unlisted)


@pytest.mark.parametrize(
    "source",
    [
        'private(model, "_model._new")',
        'vars(model)["_new"] = 1',
        'overrides.set(model, "_new", 1)',
        'private(model, f"_new_{mode}")',
        "SimpleNamespace(_new=1)",
        "class Spec(tf.TypeSpec):\n def _new(self): ...",
        "from tensorflow.python.eager import new",
        "from tensorflow.python.eager import context\ncontext.new()",
        'sys.modules.get("keras.src.new")',
        "import jax._src.new",
    ],
)
def test_each_way_to_use_an_unlisted_name_is_found(source):
    (found,) = unlisted_in(source)
    assert "new" in found


def test_the_accessor_is_used_only_where_frameworks_are_known():
    users = {path.parts[0] for path, node in nodes() if getattr(node, "id", None) == "private"}
    assert users == {"backends", "tune"}


def test_nothing_changes_the_interpreter_and_one_module_reads_other_threads_stacks():
    """But for the script's process under `try`, which is thrown away."""
    names = {getattr(node, "attr", None) for path, node in nodes() if path.name != "child.py"}
    assert not names & {"setswitchinterval", "PyDLL", "pythonapi", "freeze"}
    readers = {path for path, node in nodes() if getattr(node, "attr", None) == "_current_frames"}
    assert readers == {Path("system/stacks.py")}
