"""Kernels in C, which are compiled for this CPU when a model loads."""
