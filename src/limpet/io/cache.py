"""The folder of parsed data sets: files that are whole or absent, built once, and not for ever."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from limpet.errors import LimpetError
from limpet.io.locks import lock

MAX_BYTES = 10 * 2**30
MAX_FILES = 100
ALWAYS_KEPT = 3  # the training, validation and test sets of one run, however large

_ENTRY = re.compile(r"[0-9a-f]{32}\.dataset")
_LEFTOVER = re.compile(r"(\.[0-9a-f]{8}-)?[0-9a-f]{32}\.(dataset|lock)")  # of a killed process


def entry_path(digest: str) -> Path:
    """Where the data set with this hexadecimal digest belongs."""
    root = os.environ.get("LIMPET_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "limpet"
    )
    return Path(root, "datasets", f"{digest[:32]}.dataset").expanduser()


@contextmanager
def building(entry: Path) -> Iterator[None]:
    """Wait for any other process that is building `entry`, and afterwards drop old entries.

    The lock only saves work. Entries appear by renaming, so it is safe to build one twice.
    """
    lock_file = entry.with_suffix(".lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with lock_file.open("ab") as file:
            lock(file, wait=True)
            yield
    except OSError as error:
        raise LimpetError(
            f"cannot write the data cache in {entry.parent}: {error.strerror or error}; "
            "set LIMPET_CACHE to another folder"
        ) from error
    finally:
        with suppress(OSError):
            lock_file.unlink()
    _prune(entry.parent)


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # a cache may be shared and read-only
        os.utime(entry)


def _prune(folder: Path) -> None:
    """Remove the entries that were used longest ago. Processes that have one open keep its data."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _LEFTOVER.fullmatch(path.name) and time.time() - status.st_mtime > 86400:
                path.unlink()
    total = 0
    for rank, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        total += size
        if rank >= ALWAYS_KEPT and (total > MAX_BYTES or rank >= MAX_FILES):
            with suppress(OSError):
                path.unlink()
