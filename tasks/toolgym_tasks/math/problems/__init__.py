"""Mathematics problems made from a seed, in four levels, with disjoint train and test splits."""

from toolgym_tasks.math.problems.generator import LEVELS, make_problem

__all__ = ["LEVELS", "make_problem"]
