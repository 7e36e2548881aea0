"""Exact comparison of expressions with sympy. Only workers import this.

Numerical evaluation may show that two values differ. Only algebra may show that they are equal.
"""

from contextlib import suppress

import sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.polys.polyerrors import NotAlgebraic

from .expression import Unreadable, parse_expression


class SymbolicAlgebra:
    def equal(self, first: str, second: str) -> bool:
        try:
            one, other = parse_expression(first), parse_expression(second)
        except Unreadable:
            return False
        return bool(one == other) or _is_zero(one - other)

    def proportional(self, first: str, second: str, *, keep_sign: bool) -> bool:
        try:
            one, other = parse_expression(first), parse_expression(second)
        except Unreadable:
            return False
        if not other.free_symbols or _is_zero(one) or _is_zero(other):
            return False
        ratio = sympy.cancel(one / other)
        if ratio.free_symbols:
            ratio = sympy.simplify(ratio)
        return bool(ratio.is_number and ratio.is_finite and (ratio.is_positive or not keep_sign))


def _is_zero(difference: sympy.Expr) -> bool:
    if difference.is_Atom:
        return bool(difference == 0)
    if difference.has(sympy.oo, -sympy.oo) or _is_visibly_nonzero(difference):
        return False
    if sympy.expand(difference) == 0 or sympy.simplify(difference) == 0:
        return True
    if difference.is_number:
        with suppress(NotAlgebraic, NotImplementedError):
            return bool(sympy.minimal_polynomial(difference).is_Symbol)
    return bool(sympy.simplify(sympy.expand_log(difference, factor=True).rewrite(sympy.exp)) == 0)


def _is_visibly_nonzero(difference: sympy.Expr) -> bool:
    """Evaluate at one point. This settles nearly every wrong answer without any algebra."""
    variables = sorted(difference.free_symbols, key=lambda variable: variable.name)
    point = {variable: sympy.Rational(13 + 6 * index, 7) for index, variable in enumerate(variables)}
    try:
        value = difference.evalf(15, subs=point, strict=True)
    except (PrecisionExhausted, ZeroDivisionError):
        return False
    # Tiny values are left to algebra, as sympy's error bounds do not cover every function.
    return bool(value.is_number and value.is_finite and abs(value) > 1e-9)
