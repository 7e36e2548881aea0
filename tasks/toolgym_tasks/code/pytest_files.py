"""Reading tests that are written for pytest. `harness.pytests` runs them."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from toolgym_tasks.code.steps import Step, is_check
from toolgym_tasks.python_syntax import parse_python

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_HINT = re.compile(r"pytest|def\s+(?:test|setup_)")
_SET_UPS = ("setup_module", "setup_function", "setup_class")
_OWN_FIXTURES = {"tmp_path", "tmpdir", "monkeypatch", "capsys", "capfd", "caplog", "recwarn", "subtests"}
_SKIPPING = re.compile(
    r"(?:pytest\.)?mark\.(?P<mark>skip|skipif|xfail)|unittest\.(?P<case>skip|skipIf|skipUnless|expectedFailure)"
)
_FIXED_NAMES = {"sys", "platform", "True", "False"}
_LEFT_OUT = "_pytest_mark.left_out({})"  # the harness supplies the name


@dataclass(frozen=True)
class PytestStep(Step):
    """A top-level statement of a pytest file. `shown` is what the model may see of a sample test."""

    shown: str = ""


@functools.lru_cache(maxsize=1024)
def pytest_steps(source: str, conftest: str) -> tuple[PytestStep, ...] | None:
    """Return None if the tests need no pytest to run them. `conftest` joins the tests' own module."""
    if not (conftest or _HINT.search(source)):
        return None
    body = parse_python(source := source.removeprefix("\ufeff"))
    if not (any(_tests_in(body)) and (conftest or _needs_pytest(body))):
        return None
    body = [node for node in _joined(parse_python(conftest), body) if not _starts_a_runner(node)]
    _settle_marks(body)
    tests = set(filter(_count, _tests_in(body)))
    return tuple(PytestStep(ast.unparse(node), not tests.isdisjoint(ast.walk(node)), False) for node in body)


@functools.lru_cache(maxsize=1024)
def uses_pytest(steps: tuple[Step, ...]) -> bool:
    mentions = (step.source for step in steps if "pytest" in step.source)
    return isinstance(steps[0], PytestStep) or any(_mentions_pytest(parse_python(text)) for text in mentions)


@functools.lru_cache(maxsize=1024)
def plan_of(steps: tuple[Step, ...]) -> dict[str, list[str]]:
    """Return the names that pytest may collect from, and the fixtures and modules that it must supply."""
    body = _body(steps)
    nodes = _walk(body)
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    foreign = [alias for node in imports if getattr(node, "module", "") != "solution" for alias in node.names]
    names = {alias.asname or alias.name for alias in foreign} | _bound(nodes)
    words = {word for text in _texts(nodes) for word in re.findall(r"\w+", text)}  # as in `parametrize`
    collected = [node for node in body if _is_collected(node)]
    helpers = _called_tests(body)
    asking = [test for test in _tests_in(collected) if test.name not in helpers and _has_only_marks(test)]
    asking += [node for node in nodes if isinstance(node, _Function) and _fixture_call(node)]
    fixtures = {name for function in asking for name in _requests(function)} - names - words
    optional = [
        node for node in nodes if isinstance(node, ast.Call) and "importorskip" in ast.dump(node.func)
    ]
    return {
        "names": sorted(names - helpers),
        "fixtures": [] if "*" in names else sorted(fixtures),
        "modules": sorted({name for call in optional for name in _texts(call.args[:1])} - {"solution"}),
    }


@functools.lru_cache(maxsize=1024)
def sample_steps(steps: tuple[Step, ...], count: int) -> tuple[PytestStep, ...]:
    """Return a file with only the first `count` tests, counting each parameter set. One test stays hidden."""
    body = _body(steps)
    sampler = _Sampler(body, min(count, sum(map(_count, _tests_in(body))) - 1))
    kept = [node for node in body if sampler.keeps(node)]
    samples = tuple(PytestStep(ast.unparse(node), False, False, shown=_shown(node)) for node in kept)
    return samples if any(step.shown for step in samples) else ()


class _Sampler:
    """Cuts a file down in place. Set-up code and a fixture's parameters may hold the hidden tests' data."""

    def __init__(self, body: list[ast.stmt], count: int) -> None:
        self._left, self._tests = count, set(_tests_in(body))
        self._hidden = _bound(_walk(node for node in body if _is_set_up(node))) - {"_"}
        definitions = [node for node in body if isinstance(node, _Function | ast.ClassDef)]
        while more := {node.name for node in definitions if self._uses_hidden(node)} - self._hidden:
            self._hidden |= more

    def keeps(self, node: ast.stmt) -> bool:
        if _is_set_up(node):
            self._left *= isinstance(node, ast.Assign | ast.AnnAssign | _Function)  # others may have effects
            return False
        if self._uses_hidden(node):
            return False
        if isinstance(node, ast.ClassDef) and any(_tests_in([node])):
            if any(map(_is_set_up, node.body)):
                return False
            node.body = [member for member in node.body if self.keeps(member)] or [ast.Pass()]
        if not isinstance(node, _Function) or node not in self._tests:
            return True
        taken = min(_count(node), self._left)
        if cases := _cases(node):
            del cases.elts[taken:]
        self._left -= taken
        return taken > 0

    def _uses_hidden(self, node: ast.stmt) -> bool:
        names = {getattr(part, "id", None) or getattr(part, "arg", None) for part in ast.walk(node)}
        return not self._hidden.isdisjoint(names)


def _shown(node: ast.stmt) -> str:
    """Only the tests themselves: a helper may work out the right answer."""
    tests = list(_tests_in([node]))
    if tests and isinstance(node, ast.ClassDef):
        node.body = list(tests)
    return ast.unparse(node) if tests else ""


def _is_set_up(node: ast.stmt) -> bool:
    if isinstance(node, _Function):
        return "params=" in _fixture_call(node)
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not (is_text or isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef | ast.Pass))


def _count(test: _Function) -> int:
    if _LEFT_OUT.format(True) in map(ast.unparse, test.decorator_list):
        return 0
    return len(cases.elts) if (cases := _cases(test)) else 1


def _cases(test: _Function) -> ast.List | ast.Tuple | None:
    """Return the parameter sets, if they are one list that can be cut."""
    match [mark for mark in test.decorator_list if "parametrize" in ast.unparse(mark)]:
        case [ast.Call(args=[_, ast.List() | ast.Tuple() as cases], keywords=[])]:
            return None if any(isinstance(case, ast.Starred) for case in cases.elts) else cases
    return None


def _joined(conftest: list[ast.stmt], tests: list[ast.stmt]) -> list[ast.stmt]:
    """In one module a name has one meaning, so the tests may redefine only a fixture, and not extend it."""
    for node in conftest:
        if isinstance(node, _Function) and re.match("pytest_(?!generate_tests)", node.name):
            raise ValueError(f"its conftest.py has the hook {node.name}, and only fixtures are supported")
    fixtures = [node for node in tests if isinstance(node, _Function) and _fixture_call(node)]
    replaced = {node.name for node in fixtures if node.name not in _requests(node)}
    if both := (_top_names(conftest) & _top_names(tests)) - replaced:
        raise ValueError(f"they and conftest.py both define {min(both)}; rename one")
    return [*conftest, *(node for node in tests if not (conftest and _imports_from_conftest(node)))]


def _top_names(body: list[ast.stmt]) -> set[str]:
    assignments = (node for node in body if isinstance(node, ast.Assign | ast.AnnAssign))
    targets = [target for node in assignments for target in getattr(node, "targets", [node])]
    return _bound([*body, *_walk(targets)])


def _imports_from_conftest(node: ast.stmt) -> bool:
    is_import = isinstance(node, ast.ImportFrom) and node.module == "conftest"
    return is_import and " as " not in ast.unparse(node)


def _needs_pytest(body: list[ast.stmt]) -> bool:
    """A script that checks at its top level is run as one, unless it has what only pytest can run."""
    used = {node.id for node in _walk(body) if isinstance(node, ast.Name)}
    unused = [node for node in body if isinstance(node, _Function | ast.ClassDef) and node.name not in used]
    classes = [node for node in unused if node.name.startswith("Test") and not node.decorator_list]
    methods = [node for kind in classes for node in kind.body if isinstance(node, _Function)]
    for node in (*unused, *methods):
        is_patched = node in methods and node.decorator_list  # `mock.patch` may give the arguments
        wanted = _requests(node) if isinstance(node, _Function) and node.name.startswith("test") else []
        wants_fixtures = wanted and (node.name.startswith("test_") or _OWN_FIXTURES.issuperset(wanted))
        if node.name in _SET_UPS or (wants_fixtures and not is_patched):
            return True
    defined = {node.name for node in body if isinstance(node, _Function)}
    is_script = any(is_check(node, defined) and not _starts_a_runner(node) for node in body)
    return _mentions_pytest(body) and not is_script


def _mentions_pytest(body: list[ast.stmt]) -> bool:
    fields = {ast.Name: "id", ast.alias: "name", ast.ImportFrom: "module"}
    return any(getattr(node, fields.get(type(node), ""), None) == "pytest" for node in _walk(body))


def _starts_a_runner(node: ast.stmt) -> bool:
    calls = (ast.unparse(part.func) for part in ast.walk(node) if isinstance(part, ast.Call))
    return not isinstance(node, _Function | ast.ClassDef) and bool(
        {*calls} & {"pytest.main", "unittest.main"}
    )


def _settle_marks(body: list[ast.stmt]) -> None:
    """Mark the tests that are skipped whatever the solution is. Any other skip is a failure."""
    for node in _walk(body):
        if isinstance(node, _Function | ast.ClassDef):
            node.decorator_list = [*map(_settled, node.decorator_list)]
        elif (isinstance(node, ast.keyword) and node.arg == "marks") or (
            isinstance(node, ast.Assign) and node in body
        ):
            node.value = _settled(node.value)


def _settled(mark: ast.expr) -> ast.expr:
    if isinstance(mark, ast.List | ast.Tuple):
        mark.elts = [*map(_settled, mark.elts)]
    call = mark if isinstance(mark, ast.Call) else ast.Call(mark, [], [])
    if not (found := _SKIPPING.fullmatch(ast.unparse(call.func))):
        return mark
    kind = found["mark"] or found["case"]
    given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "condition")]
    condition = given[0] if given and kind != "skip" else ast.Constant(True)
    text = condition.value if isinstance(condition, ast.Constant) else None
    text = text if isinstance(text, str) else ast.unparse(condition)
    if {node.id for node in _walk(parse_python(text)) if isinstance(node, ast.Name)} - _FIXED_NAMES:
        return mark
    return ast.Name(_LEFT_OUT.format(f"not ({text})" if kind == "skipUnless" else text))  # unparsed as it is


def _tests_in(body: Sequence[ast.stmt]) -> Iterator[_Function]:
    called = _called_tests(body)
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _tests_in(node.body)
        elif isinstance(node, _Function) and node.name.startswith("test"):
            yield from [node] * (node.name not in called and not _fixture_call(node))


def _is_collected(node: ast.stmt) -> bool:
    """A helper class may have a method such as `test(self, value)`."""
    return not isinstance(node, ast.ClassDef) or (node.name.startswith("Test") and _has_only_marks(node))


def _has_only_marks(node: _Function | ast.ClassDef) -> bool:
    """Another decorator, such as `mock.patch`, may supply the arguments."""
    return all("mark." in ast.unparse(decorator) for decorator in node.decorator_list)


def _called_tests(body: Sequence[ast.stmt]) -> set[str]:
    """A `test_case(given, expected)` that the file calls is a helper, and its arguments are no fixtures."""
    names = {node.id for node in _walk(body) if isinstance(node, ast.Name)}
    functions = [node for node in body if isinstance(node, _Function)]
    return {node.name for node in functions if node.name.startswith("test") and _requests(node)} & names


def _requests(function: _Function) -> list[str]:
    arguments = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return [argument.arg for argument in arguments if argument.arg not in ("self", "cls")]


def _fixture_call(function: _Function) -> str:
    decorators = map(ast.unparse, function.decorator_list)
    return next((text for text in decorators if re.match(r"[\w.]*fixture\b", text)), "")


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    stored = [
        node for node in nodes if isinstance(getattr(node, "ctx", node), ast.Store | _Function | ast.ClassDef)
    ]
    return {getattr(node, "id", "") or getattr(node, "name", "") for node in stored} - {""}


def _texts(nodes: Iterable[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _body(steps: tuple[Step, ...]) -> list[ast.stmt]:
    return parse_python("\n".join(step.source for step in steps))


def _walk(body: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for statement in body for node in ast.walk(statement)]
