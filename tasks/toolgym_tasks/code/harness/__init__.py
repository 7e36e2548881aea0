"""Runs inside a sandbox, with Python 3.8's library alone.

The tests and the solution are two processes. The solution's is forked before the tests are read, and cannot
look into the other. Only plain values pass between them, so every comparison is the tests' own.
"""
