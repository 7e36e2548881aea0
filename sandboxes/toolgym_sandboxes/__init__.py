"""Confined places to run a model's code: in Docker, or under bubblewrap with no daemon."""

from toolgym_sandboxes.limits import Limits
from toolgym_sandboxes.pool import SandboxPool
from toolgym_sandboxes.sandbox import Result, Sandbox, SandboxExhaustedError, Session

__all__ = ["Limits", "Result", "Sandbox", "SandboxExhaustedError", "SandboxPool", "Session"]
