"""What keeps a job from reaching the processes that supervise it, which run as the same user."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys

_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 4, 22, 38
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Numbers on x86_64 and aarch64. These calls hold memory that no limit counts, or outlive the episode.
_REFUSED = {
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
}
# Allowed only with a process id of 0, which means the caller.
_ONLY_ON_ITSELF = {
    "prlimit64": (302, 261),
    "sched_setaffinity": (203, 122),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x00050000 | errno.EPERM)
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_SOCKET, _UNIX_FAMILY = (41, 198), 1
_X32_CALLS = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def set_private(private: bool) -> None:
    """Hide this process's memory and descriptors from the same user's other processes. Forks inherit it."""
    if sys.platform == "linux":
        _prctl(_SET_DUMPABLE, int(not private))


def filter_system_calls(has_network: bool) -> None:
    column, architecture = _ARCHITECTURES[os.uname().machine]
    steps = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    steps += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), _REFUSE]
    for numbers in _REFUSED.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), _REFUSE]
    for numbers in _ONLY_ON_ITSELF.values():
        steps += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)]
        steps += [(_IF_EQUAL, 0, 1, 0), _ALLOW, _REFUSE]
    if has_network:
        steps += [(_IF_EQUAL, 0, 4, _SOCKET[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)]
        steps += [(_IF_EQUAL, 0, 1, _UNIX_FAMILY), _ALLOW, _REFUSE]
    steps.append(_ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _prctl(_SET_SECCOMP, 2, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int = 0) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")
