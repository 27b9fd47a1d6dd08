"""Keeping two processes away from one file or folder."""

import sys
from typing import IO, Any

if sys.platform != "win32":
    import fcntl


def lock(file: IO[Any] | int, *, wait: bool = False) -> bool:
    """Hold an open file until it is closed. False if another process does, and we may not `wait`.

    Windows and some cluster file systems have no such locks, and there the work goes on without.
    """
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
