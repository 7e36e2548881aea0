"""What contest sites give a solver beside the problem."""

# LeetCode runs solutions with these already imported, and its starter code counts on that.
LEETCODE_PRELUDE = """\
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, floor, gcd, inf, isqrt, log, log2, sqrt
from typing import *
from collections import Counter, OrderedDict
"""


def with_starter(question: str, starter: str) -> str:
    if not starter.strip():
        return f"{question.strip()}\n\nRead from standard input, and write to standard output."
    return f"{question.strip()}\n\nComplete this code:\n```python\n{starter.strip()}\n```"
