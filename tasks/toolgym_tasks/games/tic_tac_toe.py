"""PettingZoo's tic-tac-toe."""

from typing import Any

from toolgym.errors import require_choice, require_extra
from toolgym.games.env import GameEnv

RULES = "Play tic-tac-toe. The squares are 1 2 3, 4 5 6 and 7 8 9. Three in a line win."
EXAMPLES = (("Yours: 1 2. Theirs: 4 5.\nReply with one of: 3, 6, 7, 8, 9.", "3"),)


class TicTacToeEnv(GameEnv):
    """Tic-tac-toe, against random moves or against itself. A win earns 1, and a loss or an illegal move -1.

    Args:
        opponent: "random", and each task draws who begins; or "self", and the policy plays both seats.
    """

    def __init__(self, opponent: str = "random", **kwargs: Any) -> None:
        require_extra("games", "tic-tac-toe", ["pettingzoo", "pygame"])
        from pettingzoo.classic.tictactoe.tictactoe import raw_env

        opponents = "random" if require_choice("opponent", opponent, ("random", "self")) == "random" else None
        defaults: dict[str, Any] = {
            "rules": RULES,
            "examples": EXAMPLES,
            "describe": _describe,
            "retries": 0,
            "opponents": opponents,
        }
        super().__init__(raw_env, range(1, 10), **defaults | kwargs)


def _describe(observation: dict[str, Any]) -> str:
    marks = observation["observation"].reshape(9, 2)
    own, other = (" ".join(str(at + 1) for at in range(9) if marks[at, side]) or "none" for side in (0, 1))
    return f"Yours: {own}. Theirs: {other}."
