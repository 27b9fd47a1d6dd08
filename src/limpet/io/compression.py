"""Files that may be compressed, as their last suffix says, and tar archives of XYZ files."""

import bz2
import gzip
import io
import lzma
import tarfile
from collections.abc import Generator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from limpet.errors import LimpetError, require

_CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_ZSTANDARD = ".zst"
_BLOCK = 1 << 18  # bytes
_ZSTANDARD_BLOCK = 1 << 12  # small, since it may grow 30,000 times

Blocks = Generator[bytes, None, None]


def plain_name(path: Path) -> str:
    """The file's name without its compression suffix."""
    return path.stem if path.suffix.lower() in (*_CODECS, _ZSTANDARD) else path.name


def plain_stem(path: Path) -> str:
    """The name without its format's suffix either: a.xyz.gz gives "a"."""
    return Path(plain_name(path)).stem


def is_archive(path: Path) -> bool:
    """A compressed tar file. It reads as the XYZ files in it, one after the other."""
    return plain_name(path) != path.name and plain_name(path).lower().endswith(".tar")


def open_bytes(path: Path) -> IO[bytes]:
    return _stream(_members(path)) if is_archive(path) else _decompress(path)


def open_text(path: Path) -> IO[str]:
    # Only comments hold more than ASCII, so a stray byte is no reason to stop.
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="replace")


def compress(data: bytes, path: Path) -> bytes:
    """`data` as `path` would hold it. Such pieces can be joined into one valid file."""
    if path.suffix.lower() == _ZSTANDARD:
        return require("zstandard", "zstd").ZstdCompressor(write_checksum=True).compress(data)
    codec = _CODECS.get(path.suffix.lower())
    if codec is gzip:
        return gzip.compress(data, compresslevel=3)  # level 9 is ten times slower, for 10% less
    return codec.compress(data) if codec else data


def _decompress(path: Path) -> IO[bytes]:
    if path.suffix.lower() == _ZSTANDARD:
        return _stream(_zstandard_blocks(path))
    return _CODECS.get(path.suffix.lower(), io).open(path, "rb")


def _zstandard_blocks(path: Path) -> Blocks:
    """The library's own reader would take a file that is cut off for a whole one."""
    # The largest window, for files that were made with `zstd --long`.
    library = require("zstandard", "zstd").ZstdDecompressor(max_window_size=1 << 31)
    part, data = None, b""
    with path.open("rb") as file:
        while data := data or file.read(_ZSTANDARD_BLOCK):
            part = part or library.decompressobj()
            yield part.decompress(data)
            part, data = (None, part.unused_data) if part.eof else (part, b"")
    if part:
        raise EOFError


def _members(path: Path) -> Blocks:
    """Nothing is unpacked, so the members' names and links reach no file."""
    found = False
    with _decompress(path) as file:
        with tarfile.open(fileobj=file, mode="r|", bufsize=_BLOCK) as archive:
            for member in archive:
                name = PurePosixPath(member.name.lower())
                hidden = name.name.startswith(".")  # macOS adds ._NAME for each file
                if member.isfile() and name.suffix in (".xyz", ".extxyz") and not hidden:
                    content = archive.extractfile(member)
                    assert content is not None
                    if found:
                        yield b"\n"  # the one before may lack its last
                    found = True
                    while block := content.read(_BLOCK):
                        yield block
        while file.read(_BLOCK):  # the checksum is at the very end
            pass
    if not found:
        raise LimpetError("the archive has no .xyz or .extxyz file")


def _stream(blocks: Blocks) -> IO[bytes]:
    return io.BufferedReader(_Reader(blocks), _BLOCK)


class _Reader(io.RawIOBase):
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def close(self) -> None:
        self._blocks.close()
        super().close()
