"""Tests that import the solution under a name of their own, rewritten to import `solution`."""

import ast
import functools

from toolgym_tasks.python_syntax import parse_python

_TAKE_A_PATH = {"patch", "dict", "multiple", "setattr", "delattr", "import_module", "importorskip"}


@functools.lru_cache(maxsize=1024)
def importing_solution(source: str, module: str) -> str:
    """Return `source` itself if it never refers to `module`."""
    tree = ast.Module(parse_python(source.removeprefix("\ufeff")), [])
    renamer = _Renamer(module)
    renamer.visit(tree)
    return ast.unparse(tree) if renamer.found else source


class _Renamer(ast.NodeTransformer):
    def __init__(self, module: str) -> None:
        self._module = module
        self.found = False

    def visit_Import(self, node: ast.Import) -> ast.Import:
        for alias in (alias for alias in node.names if alias.name == self._module):
            if "." in alias.name and not alias.asname:
                raise ValueError(f"write `import {alias.name}` with `from` or `as`")
            alias.name, alias.asname, self.found = "solution", alias.asname or alias.name, True
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.module == self._module:
            node.module, node.level, self.found = "solution", 0, True
            return [node]
        package, _, name = self._module.rpartition(".")
        whole = [alias for alias in node.names if (node.module or "", alias.name) == (package, name)]
        node.names = [alias for alias in node.names if alias not in whole]
        self.found |= bool(whole)
        imports: list[ast.stmt] = [ast.Import([ast.alias("solution", own.asname or name)]) for own in whole]
        return [node, *imports] if node.names else imports

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [ast.Constant(str(path)) as first, *_]):
                if name in _TAKE_A_PATH and f"{path}.".startswith(f"{self._module}."):
                    first.value, self.found = "solution" + path.removeprefix(self._module), True
        return self.generic_visit(node)
