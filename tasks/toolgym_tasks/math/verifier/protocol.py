"""What a caller and a worker say to each other: a request is a JSON line, and a reply is one byte."""

from enum import Enum

CPU_SECONDS = 0.75
MEMORY_BYTES = 1 << 30


class Reply(bytes, Enum):
    YES = b"y"
    NO = b"n"
    TOO_COSTLY = b"c"  # refused for its size; the worker lives on
    # The last two come from the server, on behalf of a worker that has died.
    CUT_OFF = b"k"  # it used up its processor time or its memory
    CRASHED = b"x"
