"""The errors that toolgym raises. A model's mistake is never one of them."""


class ToolgymError(Exception):
    """Base of every error that toolgym raises on purpose."""


class InputError(ToolgymError, ValueError):
    """The user's id, setting, data or model cannot be used. Trying again will not help."""


class InfrastructureError(ToolgymError, RuntimeError):
    """A verifier, worker or service failed. The episode has no reward, and may be tried again."""


def describe(error: BaseException, limit: int = 300) -> str:
    """Return an exception as one bounded line."""
    text = " ".join(str(error).split())
    if not isinstance(error, ToolgymError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= limit else text[:limit] + "…"
