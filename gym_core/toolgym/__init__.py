"""Tool-use tasks for language models, as Gymnasium environments.

Importing this package registers the tasks of every installed task pack.
"""

from toolgym import verifiers
from toolgym.chat.calls import tool_calls
from toolgym.chat.images import image_part
from toolgym.chat.spaces import MessagesSpace, ReplySpace
from toolgym.checks.audit.run import audit
from toolgym.checks.running import conformance
from toolgym.data.task import Task
from toolgym.env import ChatEnv, Turn
from toolgym.envs.games import wrap_env
from toolgym.envs.state import StateEnv
from toolgym.envs.users import ModelUser, SimulatedUser
from toolgym.errors import InfrastructureError, InputError, ToolgymError
from toolgym.registry import load_packs as _load_packs
from toolgym.registry import register
from toolgym.tools.mcp import mcp_tools
from toolgym.vector.env import ChatVectorEnv
from toolgym.verdict import Verdict

__all__ = [
    "ChatEnv",
    "ChatVectorEnv",
    "InfrastructureError",
    "InputError",
    "MessagesSpace",
    "ModelUser",
    "ReplySpace",
    "SimulatedUser",
    "StateEnv",
    "Task",
    "ToolgymError",
    "Turn",
    "Verdict",
    "audit",
    "conformance",
    "image_part",
    "mcp_tools",
    "register",
    "tool_calls",
    "verifiers",
    "wrap_env",
]

_load_packs()  # last, since a pack imports the names above
