"""Parsing Python from the threads of a vector env."""

import ast
import threading
import warnings

# The warnings filter belongs to the whole process, and so does the parser's depth count in Python 3.11.
_parsing = threading.Lock()


def parse_python(source: str) -> list[ast.stmt]:
    """Return the statements, with no warning about the odd escapes that published tests have."""
    with _parsing, warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body
