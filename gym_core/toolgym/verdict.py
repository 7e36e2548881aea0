"""What a verifier says about a response."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """A score, and why it was given.

    The reason may name the right answer: it is shown only once the episode is over.
    """

    score: float
    reason: str = ""
