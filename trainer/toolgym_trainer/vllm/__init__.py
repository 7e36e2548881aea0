"""Sampling on vLLM servers, which follow the learner's weights."""
