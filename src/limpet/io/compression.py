"""Files that may be compressed, as their last suffix says."""

import bz2
import gzip
import io
import lzma
from pathlib import Path
from typing import IO, Any

_CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


def plain_name(path: Path) -> str:
    """The file's name without its compression suffix."""
    return path.stem if path.suffix.lower() in _CODECS else path.name


def open_bytes(path: Path) -> IO[bytes]:
    return _CODECS.get(path.suffix.lower(), io).open(path, "rb")


def open_text(path: Path) -> IO[str]:
    # Only comments hold more than ASCII, so a stray byte is no reason to stop.
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="replace")


def compress(data: bytes, path: Path) -> bytes:
    """`data` as `path` would hold it. Such pieces can be joined into one valid file."""
    codec = _CODECS.get(path.suffix.lower())
    if codec is gzip:
        return gzip.compress(data, compresslevel=3)  # level 9 is ten times slower, for 10% less
    return codec.compress(data) if codec else data
