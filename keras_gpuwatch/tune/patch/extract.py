"""Makes a function of the code in a loader that turns one file into a sample.

The look at a loader, the trial and the patch all use this, so they run the same code.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from keras_gpuwatch.record.look import Reader
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, numbered, spliced

# Inside any other expression, a part may run often, or not at all.
_RUN_ONCE = (ast.Call, ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.keyword)
_LEAVING = (ast.Return, ast.Yield, ast.YieldFrom, ast.Break, ast.Continue, ast.Await, ast.NamedExpr)
_EQUALS = re.compile(r"\s*=\s*")


@dataclass(frozen=True)
class Region:
    """One expression, or some statements in a row that leave one variable behind.

    Attributes:
        path: The expression in it that names the file, as `ast.unparse` writes it.
    """

    file: SourceFile
    nodes: tuple[ast.expr | ast.stmt, ...]
    path: str

    @property
    def span(self) -> tuple[int, ...]:
        return _span(self.nodes[0], self.nodes[-1])

    @property
    def beginning(self) -> str:
        text = ast.unparse(self.nodes[0]).splitlines()[0]
        goes_on = len(self.nodes) > 1 or isinstance(self.nodes[0], ast.With)
        return f"{text} ..." if goes_on else text

    @cached_property
    def inputs(self) -> dict[str, str]:
        """For each expression that it takes from the code around it, a parameter's name."""
        names: dict[str, str] = {}
        kept = {node.id for node in self._walk() if isinstance(node, ast.Name)}
        for node in self._input_nodes:
            if (text := ast.unparse(node)) in names:
                continue
            words = re.findall(r"[A-Za-z]\w*", text)
            if isinstance(node, ast.Name):
                names[text] = text
            else:
                taken = kept | set(names.values())
                names[text] = numbered("path" if text == self.path else words[-1], taken)
        return names

    @property
    def called(self) -> ast.FunctionDef | None:
        """The plain function of the same file, if the region is only a call of that on the path."""
        call = self.nodes[0]
        if not isinstance(call, ast.Call) or self.path not in map(ast.unparse, call.args):
            return None
        functions = (each for each in self.file.tree.body if isinstance(each, ast.FunctionDef))
        named = [each for each in functions if each.name == ast.unparse(call.func)]
        return named[0] if len(named) == 1 and not named[0].decorator_list else None

    @cached_property
    def output(self) -> str | None:
        """The one variable that its statements set for the code around them."""
        own = set(self._walk())
        read_elsewhere = [
            name
            for name in self._assigned
            if any(
                each not in own and isinstance(each.ctx, ast.Load)
                for each in self.file.names(name, self.nodes[0])
            )
        ]
        return read_elsewhere[0] if len(read_elsewhere) == 1 else None

    def function(self, name: str) -> list[str]:
        """Return the lines of a function that does the region's work."""
        file = self.file
        body = [file.indent_unit() + line if line.strip() else "" for line in self._body()]
        return [f"def {name}({', '.join(self.inputs.values())}):", *body]

    def _body(self) -> list[str]:
        """Return the region's lines, with parameters for its inputs, and ending in a `return`."""
        file, first, last = self.file, self.nodes[0], self.nodes[-1]
        start = file.start(first)
        splices = [
            (file.start(node) - start, file.end(node) - start, self.inputs[ast.unparse(node)])
            for node in self._input_nodes
        ]
        ends_in_output = False
        if isinstance(last, ast.Assign) and ast.unparse(last.targets[0]) == self.output:
            ends_in_output = True
            if equals := _EQUALS.match(file.text, file.end(last.targets[0])):
                splices.append((file.start(last) - start, equals.end() - start, "return "))
        text = spliced(file.text[start : file.end(last)], splices)
        if isinstance(first, ast.expr):
            text = f"return {text}" if _is_whole(text) else f"return ({text})"
        elif not ends_in_output:
            text += f"\nreturn {self.output}"
        statement = first if isinstance(first, ast.stmt) else file.statement_of(first)
        return [line.removeprefix(file.indent_of(statement)) for line in text.splitlines()]

    def name(self) -> str:
        """Return a name for that function, which the file does not use yet."""
        first = self.nodes[0]
        if isinstance(first, ast.stmt):
            return self.file.unused_name(f"read_{self.output}", self.span)
        targets = getattr(self.file.statement_of(first), "targets", [None])
        return self.file.unused_name(f"read_{getattr(targets[0], 'id', 'sample')}", self.span)

    def call_in_its_place(self) -> None:
        call = f"{self.name()}({', '.join(self.inputs)})"
        text = call if isinstance(self.nodes[0], ast.expr) else f"{self.output} = {call}"
        file = self.file
        file.splices.append((file.start(self.nodes[0]), file.end(self.nodes[-1]), text))

    def _walk(self) -> Iterator[ast.AST]:
        return (inner for node in self.nodes for inner in ast.walk(node))

    @cached_property
    def _assigned(self) -> list[str]:
        return _stored_names(self._walk())

    @cached_property
    def _input_nodes(self) -> list[ast.expr]:
        outer = set()
        for function in self.file.ancestors(self.nodes[0]):
            if isinstance(function, ast.FunctionDef):
                inner = list(ast.walk(function))
                outer |= {node.arg for node in inner if isinstance(node, ast.arg)}
                outer |= set(_stored_names(iter(inner)))
        outer -= set(self._assigned)
        found = [each for node in self.nodes for each in self._inputs_in(node, outer)]
        return sorted(
            found, key=lambda node: (ast.unparse(node) != self.path, self.file.start(node))
        )

    def _inputs_in(self, node: ast.AST, outer: set[str]) -> Iterator[ast.expr]:
        if isinstance(node, ast.expr) and self._is_input(node, outer):
            yield node
            return
        for child in ast.iter_child_nodes(node):
            yield from self._inputs_in(child, outer)

    def _is_input(self, node: ast.expr, outer: set[str]) -> bool:
        """Whether it is the path, a variable from around the region, or a field of one."""
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        if ast.unparse(node) == self.path:
            return True
        is_method = getattr(self.file.parent_of(node), "func", None) is node
        if is_method and isinstance(node, ast.Attribute):
            return False
        root = node
        while isinstance(root, ast.Attribute) or _is_entry(root):
            root = root.value  # type: ignore[attr-defined]
        return isinstance(root, ast.Name) and root.id in outer


def regions_around(file: SourceFile, call: ast.Call, path: str) -> Iterator[Region]:
    """Yield the regions that begin with that call, from the smallest to the largest."""
    node: ast.AST = call
    while True:
        if isinstance(node, (ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp)):
            yield Region(file, (node,), path)
        if not isinstance(file.parent_of(node), _RUN_ONCE):
            break
        node = file.parent_of(node)
    if not isinstance(file.parent_of(node), (ast.Assign, ast.withitem)):
        return
    first = file.statement_of(node)
    block = file.block_of(first)
    statements: list[ast.stmt] = []
    for statement in block[block.index(first) :]:
        if not _only_assigns(statement):
            return
        statements.append(statement)
        region = Region(file, tuple(statements), path)
        if region.output and (len(statements) > 1 or isinstance(first, ast.With)):
            yield region


def region_of(file: SourceFile, reader: Reader) -> Region:
    """Find a reader's region in the source again, or raise `ByHand`."""
    for call in file.calls():
        if reader.span[0] <= call.lineno <= reader.span[2]:
            for region in regions_around(file, call, reader.path):
                if region.span == tuple(reader.span):
                    return region
    raise ByHand(f"`{reader.code:.40}` could not be told in the source")


def _only_assigns(statement: ast.stmt) -> bool:
    """Whether all that it leaves behind is in plain variables."""
    if any(isinstance(node, _LEAVING) for node in ast.walk(statement)):
        return False
    if isinstance(statement, ast.With):
        return all(map(_only_assigns, statement.body))
    if isinstance(statement, ast.Assign):
        return len(statement.targets) == 1 and isinstance(statement.targets[0], ast.Name)
    return isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)


def _stored_names(nodes: Iterator[ast.AST]) -> list[str]:
    names = (node for node in nodes if isinstance(node, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))


def _is_entry(node: ast.expr) -> bool:
    """Whether it is a dict's entry, such as `settings["size"]`."""
    return isinstance(node, ast.Subscript) and isinstance(getattr(node.slice, "value", 0), str)


def _is_whole(expression: str) -> bool:
    """Whether it needs no brackets around its lines."""
    try:
        ast.parse(expression, mode="eval")
    except SyntaxError:
        return False
    return True


def _span(first: ast.expr | ast.stmt, last: ast.expr | ast.stmt) -> tuple[int, ...]:
    return first.lineno, first.col_offset, last.end_lineno or 0, last.end_col_offset or 0
