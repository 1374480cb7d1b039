"""One Python file, and small edits to it that keep everything else byte for byte."""

import ast
import io
import itertools
import tokenize
from collections.abc import Iterator

from keras_gpuwatch.record.source import Site

_LAYOUT = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.ENDMARKER)


class ByHand(Exception):
    """An edit cannot be made safely. The message is a clause that says why."""


class SourceFile:
    """Edits are collected, and all refer to the file as it was read."""

    def __init__(self, data: bytes) -> None:
        self.data, self._encoding = data, tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.text = data.decode(self._encoding)
        self._lines = io.StringIO(self.text, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._newline = "\r\n" if self._lines and self._lines[0].endswith("\r\n") else "\n"
        self.tree = ast.parse(self.text)
        self._parents = {
            inner: node for node in ast.walk(self.tree) for inner in ast.iter_child_nodes(node)
        }
        self.splices: list[tuple[int, int, str]] = []
        self.keywords: dict[tuple[ast.Call, str], str] = {}  # to be added

    def edited(self) -> bytes:
        splices, text = list(dict.fromkeys(self.splices)), self.text
        for call in dict.fromkeys(call for call, _ in self.keywords):
            added = [
                f"{name}={value}" for (one, name), value in self.keywords.items() if one is call
            ]
            splices += self._adding(call, added)
        for start, end, new in sorted(splices, key=lambda splice: splice[:2])[::-1]:
            text = text[:start] + new + text[end:]
        return text.encode(self._encoding)

    def call_at(self, site: Site) -> ast.Call:
        calls = [one for one in self.calls() if name_of(one) == site.name]
        if site.column is not None:
            found = [
                one
                for one in calls
                if (one.end_lineno, one.end_col_offset) == (site.line, site.column)
            ]
        else:
            found = [one for one in calls if one.lineno <= site.line <= (one.end_lineno or 0)]
            found = [one for one in found if one.func.end_lineno == site.line] or found
        if len(found) != 1:
            raise ByHand(f"its call of `{site.name}` could not be told in the source")
        return found[0]

    def calls(self) -> list[ast.Call]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(one for one in self.ancestors(node) if isinstance(one, ast.stmt))

    def function_of(self, node: ast.AST) -> ast.FunctionDef | None:
        return next((one for one in self.ancestors(node) if isinstance(one, ast.FunctionDef)), None)

    def mentions(self, name: str) -> int:
        return sum(
            name in (getattr(node, "id", None), getattr(node, "attr", None))
            for node in ast.walk(self.tree)
        )

    def quote(self, node: ast.expr) -> str:
        return self.text[self._start(node) : self._end(node)]

    def unused_name(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        taken = {
            getattr(node, "id", None) or getattr(node, "arg", None) for node in ast.walk(self.tree)
        }
        return next(one for one in names if one not in taken)

    def module_name(self, module: str, near: ast.AST) -> str:
        """What the file calls that module. An import is added if it has none."""
        for node in ast.walk(self.tree):
            in_scope = self.function_of(node) in (None, self.function_of(near))
            for alias in (
                node.names if isinstance(node, (ast.Import, ast.ImportFrom)) and in_scope else ()
            ):
                if alias.name.removeprefix("tf_") == module:
                    return alias.asname or alias.name
        name = "tf" if module == "tensorflow" else module
        self.add_after_imports(f"import {module}{' as tf' if name == 'tf' else ''}", near)
        return name

    def add_after_imports(self, line: str, near: ast.AST) -> None:
        top = [one for one in self.ancestors(near) if isinstance(one, ast.stmt)][-1]
        earlier = self.tree.body[: self.tree.body.index(top)]
        imports = [one for one in earlier if isinstance(one, (ast.Import, ast.ImportFrom))]
        position = self._starts[imports[-1].end_lineno or 0] if imports else self._above(top)
        self.splices.append((position, position, line + self._newline))

    def add_before(self, node: ast.AST, lines: list[str]) -> None:
        """Before the statement that `node` is in, and before the comments above that."""
        statement = self.statement_of(node)
        indent = self._indent(self._start(statement))
        if indent is None or self.text.startswith("elif", self._start(statement)):
            raise ByHand("its statement shares a line with another")
        position = self._above(statement)
        self.splices += [(position, position, f"{indent}{line}{self._newline}") for line in lines]

    def replace(self, node: ast.expr, text: str) -> None:
        self.splices.append((self._start(node), self._end(node), text))

    def append_to(self, node: ast.expr, code: str) -> None:
        """Add method calls to an expression."""
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Call, ast.Subscript)):
            raise ByHand("its data is an expression that would need brackets")
        end = self._end(node)
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        indent = self._chain_indent(node) if is_method and not self._rest_of_line(end) else None  # type: ignore[arg-type]
        self.splices.append(
            (end, end, code if indent is None else f"{self._newline}{indent}{code}")
        )

    def insert_before(self, call: ast.Call, code: str) -> None:
        """Add method calls just before that one, in the style of its chain."""
        dot, indent = self._dot(call), self._chain_indent(call)
        self.splices.append(
            (dot, dot, code if indent is None else f"{code}{self._newline}{indent}")
        )

    def remove_method(self, call: ast.Call) -> str:
        """Take a method's call out of its chain, and return its code."""
        start, end, statement = self._dot(call), self._end(call), self.statement_of(call)
        code, name = self.text[start:end], getattr(getattr(call.func, "value", None), "id", None)
        is_all = isinstance(statement, ast.Assign) and statement.value is call
        if is_all and ast.unparse(statement).startswith(f"{name} = {name}.{name_of(call)}("):
            start, end = self._start(statement), self._end(statement)  # or `data = data` is left
        self._remove(start, end)
        return code

    def argument(self, call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
        if given := next((one.value for one in call.keywords if one.arg == name), None):
            return given
        if any(one.arg is None for one in call.keywords) or any(
            isinstance(one, ast.Starred) for one in call.args
        ):
            raise ByHand(f"`{name_of(call)}` gets its arguments through `*` or `**`")
        return call.args[position] if position is not None and position < len(call.args) else None

    def set_argument(
        self, call: ast.Call, name: str, value: str, position: int | None = None
    ) -> None:
        given = self.argument(call, name, position)
        if given is None:
            self.keywords.setdefault((call, name), value)
        elif not isinstance(given, ast.Constant) and "AUTOTUNE" not in self.quote(given):
            raise self._set_elsewhere(name, given)
        elif not any(
            splice[:2] == (self._start(given), self._end(given)) for splice in self.splices
        ):
            self.replace(given, value)

    def remove_keyword(self, call: ast.Call, name: str, in_its_place: str = "") -> None:
        keyword = next(one for one in call.keywords if one.arg == name)
        if not isinstance(keyword.value, ast.Constant):
            raise self._set_elsewhere(name, keyword.value)
        start, end = self._start(keyword), self._end(keyword)
        if in_its_place:
            self.splices.append((start, end, in_its_place))
        elif (after := self.text[end:]).lstrip(" ").startswith(","):
            self._remove(start, end + len(after) - len(after.lstrip(" ")[1:].lstrip(" ")))
        else:
            before = self.text[:start].rstrip(" ")
            self._remove(len(before) - 1 if before.endswith(",") else start, end)

    def _set_elsewhere(self, name: str, value: ast.expr) -> ByHand:
        return ByHand(f"`{name}` comes from `{self.quote(value):.40}`, which is set elsewhere")

    def _remove(self, start: int, end: int) -> None:
        indent, rest = self._indent(start), self._rest_of_line(end)
        if indent is not None and rest.startswith("#"):
            raise ByHand("a comment would lose the code that it is about")
        if indent is not None and not rest:  # the whole line goes
            start, end = start - len(indent), next((one for one in self._starts if one > end), end)
        self.splices.append((start, end, ""))

    def _adding(self, call: ast.Call, keywords: list[str]) -> list[tuple[int, int, str]]:
        opening, closing = self._end(call.func), self._end(call) - 1
        inside = self.text[opening : closing + 1]
        tokens = [
            one
            for one in tokenize.generate_tokens(io.StringIO(inside, newline="").readline)
            if one.type not in _LAYOUT
        ]
        last, lines = tokens[-2], io.StringIO(inside, newline="").readlines()
        end = opening + sum(map(len, lines[: last.end[0] - 1])) + last.end[1]
        given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        arguments = sorted(given, key=self._start)
        indent = self._indent(self._start(arguments[-1])) if arguments else None
        has_comma, text = last.string == ",", ", ".join(keywords)
        if indent is None:
            return [
                (end, end, text if not arguments else f" {text}," if has_comma else f", {text}")
            ]
        own_lines = "".join(f"{self._newline}{indent}{one}," for one in keywords)
        if self._indent(closing) is None:
            return [(end, end, "," * (not has_comma) + own_lines[:-1])]
        line_end = end + len(self.text[end:].splitlines()[0])  # past any comment
        return [
            (end, end, "," * (not has_comma)),
            (line_end, line_end, own_lines if has_comma else own_lines[:-1]),
        ]

    def _above(self, statement: ast.stmt) -> int:
        line = min(one.lineno for one in (statement, *getattr(statement, "decorator_list", ()))) - 1
        while line > 2 and self._lines[line - 1].lstrip().startswith("#"):
            line -= 1
        return self._starts[line]

    def _dot(self, call: ast.Call) -> int:
        return self.text.rindex(".", 0, self._end(call.func))

    def _chain_indent(self, call: ast.Call) -> str | None:
        """Where each call of a chain has a line of its own, inside brackets."""
        dot = self._dot(call)
        return None if self.text[:dot].rstrip().endswith("\\") else self._indent(dot)

    def _indent(self, position: int) -> str | None:
        """What comes before it on its line, if that is only white space."""
        before = self.text[max(one for one in self._starts if one <= position) : position]
        return None if before.strip() else before

    def _rest_of_line(self, position: int) -> str:
        return "".join(self.text[position:].splitlines()[:1]).strip()

    def _start(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: ast.expr | ast.stmt | ast.keyword) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


def name_of(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)
