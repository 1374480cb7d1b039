"""Writes the one cell that makes a plan's edits to a kernel's objects as they are, and fits."""

import ast
import difflib
from collections.abc import Sequence

from keras_gpuwatch.record.changes import Change, Compile, StepsPerExecution
from keras_gpuwatch.tune.notebook.cells import as_in_cell
from keras_gpuwatch.tune.observe.statements import DEFINITIONS
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, name_of

OF_COMPILE = (Compile, StepsPerExecution)


def compile_settings(model: str, changes: Sequence[Change], is_keras2: bool) -> list[str]:
    """Return lines that set on the model what an edit of its `compile` would."""
    own = f"{model}._" if is_keras2 else f"{model}."  # early versions of Keras 2 have no setters
    lines = []
    for change in changes:
        if isinstance(change, Compile):
            if change.was_eager:
                lines.append(f"{model}.run_eagerly = False")
            lines.append(f"{own}jit_compile = {change.jit}")
        elif isinstance(change, StepsPerExecution) and is_keras2:
            lines.append(f"{own}steps_per_execution.assign({change.count})")
        elif isinstance(change, StepsPerExecution):
            lines.append(f"{own}steps_per_execution = {change.count}")
    if not lines:
        return []
    return [
        "# These stand for the edit of `compile`, which would reset the optimizer if it ran again.",
        *lines,
        f"{model}.train_function = {model}.test_function = {model}.predict_function = None",
    ]


def ready_cell(old: str, new: str, left: int, model: str | None, settings: list[str]) -> str:
    """Return the edited statements, those that must run again with them, and the rest of the cell.

    Args:
        old: The script of the kernel's cells, and `new` the same with the edits.
        left: How many of its last statements have yet to run. The first of them fits.
        model: The variable that holds the model, if that has been compiled already.
        settings: Lines to put before the fit.

    Raises:
        ByHand: The model would have to be made, compiled or trained again.
    """
    file = SourceFile(new.encode())
    earlier, fit = file.tree.body[:-left], file.tree.body[-left]
    edited = _edited(SourceFile(old.encode()).tree.body[:-left], earlier)
    training = _training(earlier)
    chosen = _with_dependents(earlier, edited - training, training, _read_by(fit), model)
    if chosen & training:
        raise ByHand("an earlier `fit` or `compile` would have to run again")
    again = [earlier[index] for index in sorted(chosen)]
    if any(model in _set_by(statement) for statement in again):
        raise ByHand(f"`{model}` itself would have to be made again")
    lines = [line for statement in again for line in _source(file, statement)]
    lines += [*settings, *file.text[file.start(fit) :].rstrip().split("\n")]
    return "\n".join(as_in_cell(line, "") for line in lines)


def _source(file: SourceFile, statement: ast.stmt) -> list[str]:
    """Return a statement's lines, with its decorators."""
    decorators = [f"@{file.quote(node)}" for node in getattr(statement, "decorator_list", ())]
    lines = [*decorators, *file.text[file.start(statement) : file.end(statement)].split("\n")]
    return [*lines, ""] if isinstance(statement, DEFINITIONS) else lines


def _edited(old: list[ast.stmt], new: list[ast.stmt]) -> set[int]:
    """Return the positions in `new` of the statements that `old` lacks."""
    before, after = ([ast.dump(statement) for statement in statements] for statements in (old, new))
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    kept = {block.b + offset for block in blocks for offset in range(block.size)}
    return set(range(len(new))) - kept


def _training(statements: list[ast.stmt]) -> set[int]:
    """Return the positions of those that may fit or compile, be it through a function."""
    names = {"fit", "compile"}
    found = set()
    for index, statement in [*enumerate(statements)] * 2:  # a function may call a later one
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        if names.isdisjoint(map(name_of, calls)):
            continue
        if isinstance(statement, DEFINITIONS):
            names.add(statement.name)
        else:
            found.add(index)
    return found


def _with_dependents(
    statements: list[ast.stmt],
    edited: set[int],
    training: set[int],
    inputs: set[str],
    model: str | None,
) -> set[int]:
    """Add what carries the edits on to the fit's `inputs`, and what that starts from.

    The results of `training` statements, such as an earlier fit's history, stay as they are.
    """
    sets = [_set_by(statement) for statement in statements]
    reads = [_read_by(statement) for statement in statements]
    needed = inputs - {model}
    for index in reversed(range(len(statements))):
        if sets[index] & needed and index not in training:
            needed |= reads[index] - {model}
    chosen = set(edited)
    chosen_before = None
    while chosen != chosen_before:
        chosen_before = set(chosen)
        set_again: set[str] = set()  # the variables that get a new value, so far in this pass
        for index, statement in enumerate(statements):
            is_stale = reads[index] & set_again and sets[index] & needed and index not in training
            if is_stale or (sets[index] | _altered_by(statement)) & set_again:
                chosen.add(index)
            if index not in chosen:
                continue
            for name in reads[index] - set_again - {model}:
                setters = [other for other, names in enumerate(sets) if name in names]
                # `data = data.map(load)` and `callbacks.append(saving)` must not happen twice.
                is_set_since = any(other >= index for other in setters)
                is_added_to = isinstance(statement, ast.Expr) and name in _altered_by(statement)
                if is_set_since or is_added_to:
                    chosen.update([other for other in setters if other < index][-1:])
            set_again |= sets[index]
    return chosen


def _read_by(statement: ast.stmt) -> set[str]:
    """Return the notebook's variables that a statement reads."""
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    if isinstance(statement, DEFINITIONS):
        own = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
        return read - own - {name.id for name in names if isinstance(name.ctx, ast.Store)}
    if isinstance(statement, ast.AugAssign):
        return {name.id for name in names}
    return read


def _set_by(statement: ast.stmt) -> set[str]:
    """Return the notebook's variables that a statement sets."""
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in nodes if isinstance(node.ctx, ast.Store)}


def _altered_by(statement: ast.stmt) -> set[str]:
    """Return the variable of `data.workers = 4` or of `callbacks.append(stopping)`."""
    target: ast.AST | None = None
    if isinstance(statement, ast.Assign):
        target = statement.targets[0]
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        target = statement.value.func
    owner = getattr(target, "value", None)
    return {owner.id} if isinstance(owner, ast.Name) else set()
