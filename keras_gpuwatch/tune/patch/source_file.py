"""One Python file, and small edits to it that keep everything else byte for byte."""

import ast
import io
import itertools
import tokenize
import warnings
from collections.abc import Container, Iterator

from keras_gpuwatch.record.source import Site

_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.ENDMARKER)


class ByHand(Exception):
    """An edit cannot be made safely. The message is a clause that says why."""


class TextFile:
    """A file with the edits that were collected for it. All refer to it as it was read."""

    def __init__(self, data: bytes, encoding: str = "utf-8") -> None:
        self.data, self._encoding = data, encoding
        self.text = data.decode(encoding)
        self.splices: list[tuple[int, int, str]] = []  # each puts a text between two offsets

    def edited(self) -> bytes:
        return spliced(self.text, self._all_splices()).encode(self._encoding)

    def _all_splices(self) -> list[tuple[int, int, str]]:
        return self.splices


def spliced(text: str, splices: list[tuple[int, int, str]]) -> str:
    """Make each splice once. Insertions at one offset keep their order."""
    parts, done = [], 0
    for start, end, new in sorted(dict.fromkeys(splices), key=lambda splice: splice[:2]):
        if start < done:
            raise ByHand("another edit changes the same code")
        parts += [text[done:start], new]
        done = end
    return "".join(parts) + text[done:]


class SourceFile(TextFile):
    def __init__(self, data: bytes) -> None:
        try:
            super().__init__(data, tokenize.detect_encoding(io.BytesIO(data).readline)[0])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(self.text)
        except (SyntaxError, UnicodeError):
            raise ByHand("the edit would not be valid Python there") from None
        self._lines = io.StringIO(self.text, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._newline = "\r\n" if self._lines and self._lines[0].endswith("\r\n") else "\n"
        self._parents = {
            inner: node for node in ast.walk(self.tree) for inner in ast.iter_child_nodes(node)
        }
        self._keywords: dict[tuple[ast.Call, str], str] = {}  # to be added
        self._new_names: dict[object, str] = {}

    def _all_splices(self) -> list[tuple[int, int, str]]:
        added: dict[ast.Call, list[str]] = {}
        for (call, name), value in self._keywords.items():
            added.setdefault(call, []).append(f"{name}={value}")
        more = (splice for call, names in added.items() for splice in self._adding(call, names))
        return [*self.splices, *more]

    def call_at(self, site: Site) -> ast.Call:
        """Find the one call that ends at that site, or raise `ByHand`."""
        calls = [each for each in self.calls() if name_of(each) == site.name]
        if site.column is not None:
            found = [
                each
                for each in calls
                if (each.end_lineno, each.end_col_offset) == (site.line, site.column)
            ]
        else:
            found = [each for each in calls if each.lineno <= site.line <= (each.end_lineno or 0)]
            found = [each for each in found if each.func.end_lineno == site.line] or found
        if len(found) != 1:
            raise ByHand(f"its call of `{site.name}` could not be told in the source")
        return found[0]

    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.ancestors(node) if isinstance(each, ast.stmt))

    def function_of(self, node: ast.AST) -> ast.FunctionDef | None:
        return next(
            (each for each in self.ancestors(node) if isinstance(each, ast.FunctionDef)), None
        )

    def top_statement_of(self, node: ast.AST) -> ast.stmt:
        return [each for each in (node, *self.ancestors(node)) if isinstance(each, ast.stmt)][-1]

    def parent_of(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements that it stands among."""
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def names(self, name: str, near: ast.AST) -> list[ast.Name]:
        """Return each mention of a name in the scope that `near` is in, in their order."""
        function = self.function_of(near)
        found = [
            node
            for node in ast.walk(function or self.tree)
            if isinstance(node, ast.Name) and node.id == name and self.function_of(node) is function
        ]
        return sorted(found, key=self.start)

    def indent_of(self, statement: ast.stmt) -> str:
        indent = self._indent(self.start(statement))
        if indent is None or self.text.startswith("elif", self.start(statement)):
            raise ByHand("its statement shares a line with another")
        return indent

    def indent_unit(self) -> str:
        """Return what the file indents one level with."""
        bodies = (getattr(statement, "body", None) for statement in self.tree.body)
        indents = (self._indent(self.start(body[0])) for body in bodies if body)
        return next(filter(None, indents), "    ")

    def quote(self, node: ast.expr) -> str:
        return self.text[self.start(node) : self.end(node)]

    def unused_name(self, name: str, purpose: object = None) -> str:
        """Return a name like that one, which the file lacks. One purpose always gets the same."""
        if (name, purpose) not in self._new_names:
            taken = {
                getattr(node, field, None)
                for node in ast.walk(self.tree)
                for field in ("id", "arg", "name", "asname")
            }
            taken.update(self._new_names.values())
            self._new_names[name, purpose] = numbered(name, taken)
        return self._new_names[name, purpose]

    def module_name(self, module: str, near: ast.AST) -> str:
        """Return what the file calls that module. An import is added if it has none."""
        for node in ast.walk(self.tree):
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                continue
            is_in_scope = self.function_of(node) in (None, self.function_of(near))
            for alias in node.names:
                if is_in_scope and alias.name.removeprefix("tf_") == module:
                    return alias.asname or alias.name
        if module == "tensorflow":
            self.add_after_imports("import tensorflow as tf", near)
            return "tf"
        self.add_after_imports(f"import {module}", near)
        return module

    def add_after_imports(self, line: str, near: ast.AST) -> None:
        top = self.top_statement_of(near)
        earlier = self.tree.body[: self.tree.body.index(top)]
        imports = [each for each in earlier if isinstance(each, (ast.Import, ast.ImportFrom))]
        if imports:
            position = self._starts[imports[-1].end_lineno or 0]
        else:
            position = self._above(self.tree.body[1 if ast.get_docstring(self.tree) else 0])
        self._insert(position, line + self._newline)

    def add_before(self, node: ast.AST, lines: list[str]) -> None:
        """Add lines before the statement that `node` is, or is in, and its comments."""
        statement = node if isinstance(node, ast.stmt) else self.statement_of(node)
        self._insert(self._above(statement), self._as_block(lines, statement))

    def add_after(self, statement: ast.stmt, lines: list[str]) -> None:
        self._insert(self._starts[statement.end_lineno or 0], self._as_block(lines, statement))

    def add_function(self, lines: list[str], near: ast.AST) -> None:
        """Add a function at the top level, before the statement that `near` is in."""
        top = self.top_statement_of(near)
        above = self.text[: self._above(top)]
        blank_lines = above[len(above.rstrip()) :].count("\n") - 1 if above.strip() else 2
        self.add_before(top, [*[""] * max(2 - blank_lines, 0), *lines, "", ""])

    def decorate(self, function: ast.FunctionDef, decorator: str) -> None:
        self._insert(self._starts[function.lineno - 1], self._as_block([f"@{decorator}"], function))

    def remove_statement(self, statement: ast.stmt) -> None:
        start, end = self.start(statement), self.end(statement)
        if "#" in self.text[start:end]:
            raise ByHand("a comment would lose the code that it is about")
        self._remove(start, end)

    def _as_block(self, lines: list[str], beside: ast.stmt) -> str:
        indent = self.indent_of(beside)
        return "".join(f"{indent if line else ''}{line}{self._newline}" for line in lines)

    def replace(self, node: ast.expr, text: str) -> None:
        """Put a text in a node's place, unless an earlier edit has replaced that node."""
        span = self.start(node), self.end(node)
        if all(splice[:2] != span for splice in self.splices):
            self.splices.append((*span, text))

    def append_to(self, node: ast.expr, code: str) -> None:
        """Add method calls to an expression, in the style of its chain."""
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript)):
            raise ByHand("its data is an expression that would need brackets")
        end = self.end(node)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            indent = self._chain_indent(node)
            if indent is not None and not self._rest_of_line(end):
                code = f"{self._newline}{indent}{code}"
        self._insert(end, code)

    def insert_before(self, call: ast.Call, code: str) -> None:
        """Add method calls just before that one, in the style of its chain."""
        if (indent := self._chain_indent(call)) is not None:
            code += self._newline + indent
        self._insert(self._dot(call), code)

    def remove_method(self, call: ast.Call) -> str:
        """Take a method's call out of its chain, and return its code."""
        start, end, statement = self._dot(call), self.end(call), self.statement_of(call)
        code = self.text[start:end]
        name = getattr(getattr(call.func, "value", None), "id", None)
        is_all = isinstance(statement, ast.Assign) and statement.value is call
        if is_all and ast.unparse(statement).startswith(f"{name} = {name}.{name_of(call)}("):
            start, end = self.start(statement), self.end(statement)  # or `data = data` is left
        self._remove(start, end)
        return code

    def argument(self, call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
        """Return a call's argument. Raise `ByHand` if a `*` or `**` might hold it."""
        if given := next((each.value for each in call.keywords if each.arg == name), None):
            return given
        if any(each.arg is None for each in call.keywords) or any(
            isinstance(each, ast.Starred) for each in call.args
        ):
            raise ByHand(f"`{name_of(call)}` gets its arguments through `*` or `**`")
        return call.args[position] if position is not None and position < len(call.args) else None

    def set_argument(
        self, call: ast.Call, name: str, value: str, position: int | None = None
    ) -> None:
        given = self.argument(call, name, position)
        if given is None:
            self._keywords.setdefault((call, name), value)
        else:
            self.replace(given, value)

    def remove_keyword(self, call: ast.Call, name: str, in_its_place: str = "") -> None:
        """Take a keyword out of a call, with its comma unless another takes its place."""
        keyword = next(each for each in call.keywords if each.arg == name)
        start, end = self.start(keyword), self.end(keyword)
        if in_its_place:
            self.splices.append((start, end, in_its_place))
        elif (after := self.text[end:]).lstrip(" ").startswith(","):
            self._remove(start, end + len(after) - len(after.lstrip(" ")[1:].lstrip(" ")))
        else:
            before = self.text[:start].rstrip(" ")
            self._remove(len(before) - 1 if before.endswith(",") else start, end)

    def _insert(self, position: int, text: str) -> None:
        self.splices.append((position, position, text))

    def _remove(self, start: int, end: int) -> None:
        indent, rest = self._indent(start), self._rest_of_line(end)
        if indent is not None and rest.startswith("#"):
            raise ByHand("a comment would lose the code that it is about")
        if indent is not None and not rest:  # the whole line goes
            start -= len(indent)
            end = next((line_start for line_start in self._starts if line_start > end), end)
        self.splices.append((start, end, ""))

    def _adding(self, call: ast.Call, keywords: list[str]) -> list[tuple[int, int, str]]:
        """Return the splices that add those keywords to a call, in the style of its arguments."""
        end, has_comma = self._end_of_arguments(call)
        given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        in_line = ", ".join(keywords)
        if not given:
            return [(end, end, in_line)]
        indent = self._indent(max(map(self.start, given)))
        if indent is None:
            return [(end, end, f" {in_line}," if has_comma else f", {in_line}")]
        own_lines = ",".join(f"{self._newline}{indent}{keyword}" for keyword in keywords)
        comma = "" if has_comma else ","
        if self._indent(self.end(call) - 1) is None:  # the bracket closes on the last line
            return [(end, end, comma + own_lines)]
        if has_comma:
            own_lines += ","
        line_end = end + len(self.text[end:].splitlines()[0])  # past any comment
        return [(end, end, comma), (line_end, line_end, own_lines)]

    def _end_of_arguments(self, call: ast.Call) -> tuple[int, bool]:
        """Return the end of the last token inside a call's brackets, and whether it is a comma."""
        opening = self.end(call.func)
        lines = io.StringIO(self.text[opening : self.end(call)], newline="").readlines()
        tokens = tokenize.generate_tokens(iter(lines).__next__)
        last = [token for token in tokens if token.type not in _LAYOUT][-2]
        row, column = last.end
        return opening + sum(map(len, lines[: row - 1])) + column, last.string == ","

    def _above(self, statement: ast.stmt) -> int:
        """Return where its comments begin. The first two lines may be about the whole file."""
        decorators = getattr(statement, "decorator_list", ())
        line = min(node.lineno for node in (statement, *decorators)) - 1
        while line > 2 and self._lines[line - 1].lstrip().startswith("#"):
            line -= 1
        return self._starts[line]

    def _dot(self, call: ast.Call) -> int:
        return self.text.rindex(".", 0, self.end(call.func))

    def _chain_indent(self, call: ast.Call) -> str | None:
        """Return the indent of a method's call that has a line of its own, inside brackets."""
        dot = self._dot(call)
        return None if self.text[:dot].rstrip().endswith("\\") else self._indent(dot)

    def _indent(self, position: int) -> str | None:
        """Return what comes before a position on its line, if that is only white space."""
        before = self.text[max(each for each in self._starts if each <= position) : position]
        return None if before.strip() else before

    def _rest_of_line(self, position: int) -> str:
        return "".join(self.text[position:].splitlines()[:1]).strip()

    def start(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


def numbered(name: str, taken: Container[object]) -> str:
    """Return the name, with a number after it if it is taken."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)


def name_of(call: ast.Call) -> str | None:
    """Return the name of the function or method that is called."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)
