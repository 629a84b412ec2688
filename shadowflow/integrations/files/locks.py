"""Preserves live code's POSIX locks: closing any descriptor of a file releases the process's."""

import os
import struct
import sys
import weakref
from contextlib import suppress
lazy import fcntl

from ..web.uploads import FileDescriptor

_LINUX_FLOCK = struct.Struct("hhqqi4x")  # `l_type` is the first field
_idle_descriptors: dict[int, os.stat_result] = {}  # popping one transfers its ownership


def _has_lock(number: int) -> bool:
    """Unlike `F_GETLK`, `F_OFD_GETLK` also reports the locks of this process."""
    if sys.platform == "linux":
        with suppress(OSError):
            query = _LINUX_FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)
            lock_type: int = _LINUX_FLOCK.unpack(fcntl.fcntl(number, fcntl.F_OFD_GETLK, query))[0]
            return lock_type != fcntl.F_UNLCK
    return False


def _release_descriptor(number: int, status: os.stat_result) -> None:
    _idle_descriptors[number] = status
    for idle_number in _idle_descriptors.copy():
        if idle_status := _idle_descriptors.pop(idle_number, None):
            if _has_lock(idle_number):
                _idle_descriptors[idle_number] = idle_status
            else:
                os.close(idle_number)


class LockSafeDescriptor(FileDescriptor):
    """A descriptor for reading. While its file is locked, it is kept for reuse and not closed."""

    def __init__(self, file: str | int) -> None:
        status = os.stat(file)
        for number, idle_status in _idle_descriptors.copy().items():
            is_same_file = os.path.samestat(status, idle_status)
            if is_same_file and _idle_descriptors.pop(number, None) is not None:
                break
        else:
            number = os.dup(file) if isinstance(file, int) else os.open(file, os.O_RDONLY)
        self.number = number
        weakref.finalize(self, _release_descriptor, number, os.fstat(number))


def is_locked(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            descriptor = LockSafeDescriptor(path)
            return _has_lock(descriptor.number)
    return False
