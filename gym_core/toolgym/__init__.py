from toolgym.errors import InfrastructureError, InputError, ToolgymError
from toolgym.verdict import Verdict

__all__ = ["InfrastructureError", "InputError", "ToolgymError", "Verdict"]
