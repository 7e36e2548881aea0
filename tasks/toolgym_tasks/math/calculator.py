"""The calculator tool: exact arithmetic, with no way to run code or to take long."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal, localcontext
from fractions import Fraction

from toolgym_tasks.python_syntax import parse_python

MAX_CHARACTERS = 500
MAX_DIGITS = 300
_MAX_BITS = MAX_DIGITS * 10 // 3
_SIGNS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**"})
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")


def calculator(expression: str) -> str:
    """Evaluate arithmetic."""
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {MAX_CHARACTERS} characters")
    source = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), expression.translate(_SIGNS))
    source = _LEADING_ZEROS.sub("", " ".join(source.split()))
    try:
        if not re.fullmatch(r"[\d .eE+\-*/%()]+", source, re.ASCII):
            raise SyntaxError
        return _spelled(_value(parse_python(source)[0], source))
    except (SyntaxError, RecursionError):
        raise ValueError("use only numbers, + - * / % ^ and parentheses") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise ValueError("an exponent must be a whole number")
    _check_size((_bits(base) - 1) * abs(exponent.numerator))
    return base**exponent.numerator


_OPERATIONS: dict[type[ast.AST], Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _value(node: ast.AST, source: str) -> Fraction:
    match node:
        case ast.Expr(value=inner):
            return _value(inner, source)
        case ast.Constant(value=int() | float()):
            digits, _, exponent = source[node.col_offset : node.end_col_offset].lower().partition("e")
            value = Fraction(digits) * _power(Fraction(10), Fraction(exponent or 0))
        case ast.UnaryOp(op=op, operand=operand):
            value = _OPERATIONS[type(op)](_value(operand, source))
        case ast.BinOp(left=left, op=op, right=right):
            value = Fraction(_OPERATIONS[type(op)](_value(left, source), _value(right, source)))
        case _:
            raise SyntaxError
    _check_size(_bits(value))
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _check_size(bits: int) -> None:
    if bits > _MAX_BITS:
        raise ValueError(f"a number would have more than {MAX_DIGITS} digits")


def _spelled(value: Fraction) -> str:
    """Write a decimal where one is exact, and otherwise the fraction with its rounded value."""
    with localcontext(prec=2 * _MAX_BITS):
        decimal = Decimal(value.numerator) / value.denominator
        return f"{decimal:f}" if decimal == value else f"{value} (about {decimal:.10g})"
