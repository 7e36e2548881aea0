"""Small bugs, made by editing a function's text, so that nothing else in the file changes."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from toolgym_tasks.python_syntax import parse_python

Function = ast.FunctionDef | ast.AsyncFunctionDef

_OPERATORS: dict[type[ast.AST], str] = (
    {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
    | {ast.In: "not in", ast.NotIn: "in", ast.Is: "is not", ast.IsNot: "is", ast.And: "or", ast.Or: "and"}
    | {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//"}
    | {ast.BitAnd: "|", ast.BitOr: "&"}
)
_PAIRS = "min:max any:all startswith:endswith lower:upper lstrip:rstrip find:rfind split:rsplit keys:values"
_OPPOSITES = dict(pair.split(":")[::step] for pair in _PAIRS.split() for step in (1, -1))
_OPERATOR = re.compile(r"([\s()]*)[^()#\n]*?([\s()]*)")


@dataclass(frozen=True)
class Mutation:
    """`function` is the first line of the function that holds it, as a code object counts."""

    function: int
    start: int
    end: int
    text: str

    def applied(self, source: str) -> str:
        return source[: self.start] + self.text + source[self.end :]


@functools.lru_cache(maxsize=32)  # a test file is asked about once for each of its failing tests
def functions_in(source: str) -> dict[int, Function]:
    """By first line, which is a decorator's if there is one. A file that does not parse has none."""
    try:
        body = parse_python(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return {
        min(own.lineno for own in (node, *node.decorator_list)): node
        for statement in body
        for node in ast.walk(statement)
        if isinstance(node, Function)
    }


def mutations_of(source: str) -> list[Mutation]:
    text = _Text(source)
    return [
        Mutation(line, *edit)
        for line, function in sorted(functions_in(source).items())
        for node in _own_nodes(function.body)
        for edit in text.edits(node)
    ]


def _own_nodes(nodes: list[ast.stmt]) -> Iterator[ast.AST]:
    """Leave out inner functions, annotations, and messages, whose wording nobody could restore."""
    waiting: list[ast.AST] = [*nodes]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, Function | ast.ClassDef | ast.JoinedStr | ast.Raise | ast.Assert):
            yield node
            annotation = getattr(node, "annotation", None)
            waiting += (child for child in ast.iter_child_nodes(node) if child is not annotation)


class _Text:
    def __init__(self, source: str) -> None:
        self._source = source
        self._lines = source.encode().splitlines(keepends=True)
        self._starts = [0, *accumulate(len(line.decode()) for line in self._lines)]

    def edits(self, node: ast.AST) -> Iterator[tuple[int, int, str]]:
        match node:
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                yield from self._operator(left, operator, right)
            case ast.BoolOp(operator, [left, right, *_]):
                yield from self._operator(left, operator, right)
            case ast.AugAssign(left, operator, right):
                yield from self._operator(left, operator, right, "=")
            case ast.UnaryOp(ast.Not()):
                start, _ = self._span(node)
                yield start, start + len("not") + self._source.startswith("not ", start), ""
            case ast.Constant(bool(value)):
                yield *self._span(node), str(not value)
            case ast.Constant(int(value)) if self._of(node).isdecimal():
                yield from ((*self._span(node), str(other)) for other in (value + 1, value - 1) if other >= 0)
            case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()) if name in _OPPOSITES:
                _, end = self._span(node)
                yield end - len(name), end, _OPPOSITES[name]
            case ast.Call(args=[ast.Name() as left, ast.Name() as right]) if left.id != right.id:
                (start, after), (before, end) = self._span(left), self._span(right)
                yield start, end, right.id + self._source[after:before] + left.id
        for before, statement in pairwise(body if isinstance(body := getattr(node, "body", 0), list) else ()):
            if self._is_an_action(statement) and before.end_lineno < statement.lineno:
                yield self._starts[statement.lineno - 1], self._starts[statement.end_lineno], ""

    def _operator(
        self, left: ast.expr, operator: ast.AST, right: ast.expr, ending: str = ""
    ) -> Iterator[tuple[int, int, str]]:
        start, end = self._span(left)[1], self._span(right)[0]
        if type(operator) in _OPERATORS and (gap := _OPERATOR.fullmatch(self._source, start, end)):
            yield start, end, f"{gap[1] or ' '}{_OPERATORS[type(operator)]}{ending}{gap[2] or ' '}"

    def _is_an_action(self, statement: ast.stmt) -> bool:
        """One that can be left out with no name becoming undefined."""
        match statement:
            case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Break() | ast.Continue():
                return True
            case ast.Assign([ast.Attribute() | ast.Subscript()]):
                return True
        return False

    def _of(self, node: ast.expr) -> str:
        return self._source[slice(*self._span(node))]

    def _span(self, node: ast.expr) -> tuple[int, int]:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        """The parser counts a column in bytes."""
        return self._starts[line - 1] + len(self._lines[line - 1][:column].decode(errors="replace"))
