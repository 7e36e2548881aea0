"""Conformance: whether a task keeps the contract that the agent loop and the trainer count on."""
