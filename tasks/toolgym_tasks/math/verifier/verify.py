"""Scores a response against a reference."""

from toolgym import InputError, Verdict

from .extraction import extract_answer
from .notation import tidy
from .rationals import parse_rational


def verify_math(response: str, reference: str) -> Verdict:
    """Score 1.0 if the response's final answer equals `reference` exactly, and 0.0 if not."""
    if not reference.strip():
        raise InputError("the reference answer is empty")
    answer = extract_answer(response)
    if answer is None:
        return Verdict(0.0, "no final answer")
    given, expected = (tidy(text).replace(",", "").replace("＄", "") for text in (answer, reference))
    value = parse_rational(given)
    if given == expected or (value is not None and value == parse_rational(expected)):
        return Verdict(1.0, "correct")
    return Verdict(0.0, f"expected {reference}")
