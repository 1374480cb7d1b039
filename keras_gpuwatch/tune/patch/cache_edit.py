"""Writes a cache so that each caller of a shared helper is right."""

import ast

from keras_gpuwatch.record.changes import HELPER, Cache
from keras_gpuwatch.record.source import Site
from keras_gpuwatch.tune.patch.script import Fit
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile


def write_cache(fit: Fit, change: Cache) -> None:
    """Write a cache once, though several fits or both kinds of data may ask for it."""
    own = fit.stage(change.data, change.position)
    twins = [
        other
        for other in fit.changes
        if isinstance(other, Cache) and own and fit.stage(other.data, other.position) == own
    ]
    if twins and twins[0] != change:
        return  # the edit for the first serves both
    if own and (own, own.route) in fit.script.written:
        return  # an earlier fit has the same data
    fit.script.written.add((own, own and own.route))
    if change.batch:
        file, data = fit.data(change.data)
        if f"len({file.quote(data)})" in file.text:
            raise ByHand(f"the script takes `len({file.quote(data)})`, which `unbatch` loses")
    if change.moves is not None:
        _with_moved_shuffle(fit, change)
    elif len(twins) > 1 and own:
        _require_suits_all(fit, change, own)
        file, call = fit.script.find(own)
        file.append_to(call, _code(file, call, change))
    else:
        _at_best_place(fit, change)


def _at_best_place(fit: Fit, change: Cache) -> None:
    """Write the cache, if possible at a place that only this data passes.

    Just before the next call, the cache touches no other branch of the pipeline.
    """
    own, following = (fit.stage(change.data, change.position + n) for n in (0, 1))
    if following and following.name == "concatenate":
        following = None
    is_last = change.position == len(fit.sites.stages.get(change.data, ())) - 1
    sites = list(filter(None, (following, own)))
    site = next((site for site in sites if _serves_only(fit, change, site)), None)
    if site is None and is_last:
        _at_end(fit, change)
        return
    if site is None:
        if not sites:
            raise ByHand("the stage is inside a library's helper")
        site = sites[0]
        _require_suits_all(fit, change, site)
    file, call = fit.script.find(site)
    if site is following:
        file.insert_before(call, _code(file, call, change))
    else:
        file.append_to(call, _code(file, call, change))


def _serves_only(fit: Fit, change: Cache, site: Site) -> bool:
    """Whether every caller that came by there was making that kind of data for a fit."""
    wanted, others = {site.route}, set(site.routes)
    for sites, data, met in fit.script.users_of(site):
        others |= met.routes
        is_of_fit = sites.fit is not None and sites.fit.name not in ("evaluate", "predict")
        if is_of_fit and data != change.data:
            return False
        if is_of_fit:
            wanted.add(met.route)
    return others <= wanted


def _require_suits_all(fit: Fit, change: Cache, site: Site) -> None:
    """Raise `ByHand` unless a cache there is right for each caller.

    A cache alone changes no caller's batches, but verifying cannot see it outgrow its room.
    """
    if change.shuffle:
        raise ByHand(f"line {site.line} serves another caller, whose data must not be shuffled")
    own = fit.sites.lengths.get("training") or 0
    for sites, data, _ in fit.script.users_of(site):
        if sites.lengths.get(data, 0) > own > 0 and sites is not fit.sites:
            raise ByHand(f"line {site.line} also serves a larger data set, which may not fit")


def _at_end(fit: Fit, change: Cache) -> None:
    """Write the cache at the pipeline's end, so that all later uses of the data share it."""
    file, data = fit.data(change.data)
    code = _code(file, data, change)
    assignment = _assignment_to_share(file, data) if isinstance(data, ast.Name) else None
    if assignment is None:
        file.append_to(data, code)
    elif isinstance(assignment.value, ast.Call) and isinstance(assignment.targets[0], ast.Name):
        file.append_to(assignment.value, code)
    else:
        file.add_after(assignment, [f"{file.quote(data)} = {file.quote(data)}{code}"])


def _assignment_to_share(file: SourceFile, data: ast.Name) -> ast.Assign | None:
    """Return the variable's last assignment, if it is read again, and only as a dataset."""
    mentions = file.names(data.id, data)
    stores = [name for name in mentions if isinstance(name.ctx, ast.Store)]
    if not stores or file.start(stores[-1]) > file.start(data):
        return None
    assignment, around = file.statement_of(stores[-1]), list(file.ancestors(data))
    if not isinstance(assignment, ast.Assign) or file.parent_of(assignment) not in around:
        return None
    reads = [name for name in mentions if file.start(name) > file.end(assignment)]
    if any(isinstance(file.parent_of(name), ast.Attribute) for name in reads):
        return None  # the new dataset would lack attributes such as `class_names`
    inside = around[: around.index(file.parent_of(assignment))]
    is_repeated = any(isinstance(node, (ast.For, ast.While)) for node in inside)
    return assignment if len(reads) > 1 or is_repeated else None


def _with_moved_shuffle(fit: Fit, change: Cache) -> None:
    """Write the cache for every caller, and the shuffle behind it for those that had it."""
    assert change.moves is not None
    site = fit.stage(change.data, change.position)
    file, stage = fit.script.find(site)
    other_file, shuffle = fit.script.find(fit.stage(change.data, change.moves))
    assert site is not None
    _require_suits_all(fit, change, site)
    if other_file is not file:
        raise ByHand("the shuffle is in another file")
    first, last = file.statement_of(shuffle), file.statement_of(stage)
    code, guard = _code(file, stage, change), file.parent_of(first)
    if first is not last:
        _require_only_passed_on(file, first, last)
    if first in file.block_of(last):
        file.append_to(stage, code + file.remove_method(shuffle))
    elif isinstance(guard, ast.If) and not guard.orelse and guard in file.block_of(last):
        _move_guarded(file, guard, shuffle, stage, code)
    else:
        raise ByHand("the shuffle and the stage are too far apart in the source")


def _require_only_passed_on(file: SourceFile, first: ast.stmt, last: ast.stmt) -> None:
    """Raise `ByHand` if the shuffled dataset goes anywhere but on to the stage."""
    name = _assigned_name(first)
    reads = [
        each
        for each in file.names(name or "", first)
        if isinstance(each.ctx, ast.Load) and file.start(each) > file.end(first)
    ]
    if _assigned_name(last) == name:
        reads = [each for each in reads if file.start(each) < file.end(last)]
    statements = {file.statement_of(each) for each in reads} - {last}
    if name is None or any(_assigned_name(statement) != name for statement in statements):
        raise ByHand("other code may use the dataset between those two stages")


def _move_guarded(
    file: SourceFile, guard: ast.If, shuffle: ast.Call, stage: ast.Call, code: str
) -> None:
    """Move a shuffle that stands under an `if` behind the cache, under the same test."""
    first, last = file.statement_of(shuffle), file.statement_of(stage)
    name = _assigned_name(first)
    if ast.unparse(first) != f"{name} = {ast.unparse(shuffle)}" or (
        ast.unparse(shuffle.func) != f"{name}.shuffle"
    ):
        raise ByHand("the shuffle shares its statement with other stages")
    file.remove_statement(first if len(guard.body) > 1 else guard)
    line = f"{name} = {file.quote(shuffle)}"
    guarded = [f"if {file.quote(guard.test)}:", file.indent_unit() + line]
    if _assigned_name(last) != name or getattr(last, "value", None) is not stage:
        file.add_before(last, [f"{name} = {file.quote(stage)}{code}", *guarded])
        file.replace(stage, str(name))
        return
    file.append_to(stage, code)
    block = file.block_of(last)
    following = next(iter(block[block.index(last) + 1 :]), None)
    if isinstance(following, ast.If) and ast.dump(following.test) == ast.dump(guard.test):
        file.add_before(following.body[0], [line])
    else:
        file.add_after(last, guarded)


def _assigned_name(statement: ast.stmt) -> str | None:
    return ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else None


def _code(file: SourceFile, near: ast.AST, change: Cache) -> str:
    if not change.folder:
        return change.code
    return change.code.replace(HELPER, helper_name(file, near))


def helper_name(file: SourceFile, near: ast.AST) -> str:
    """Return what the file can call our helper. An import is added if it has none."""
    package, _, name = HELPER.partition(".")
    return f"{file.module_name(package, near)}.{name}"
