"""Math tasks, and the verifier and calculator that they are made of."""

from toolgym_tasks.math.calculator import calculator
from toolgym_tasks.math.env import MathEnv
from toolgym_tasks.math.verifier import verify_math

__all__ = ["MathEnv", "calculator", "verify_math"]
