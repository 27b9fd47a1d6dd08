"""Telling which of ASE's formats a file is in."""

import codecs
import io
import re
from pathlib import Path

from ase.io.formats import PEEK_BYTES, UnknownFileTypeError, filetype, ioformats

from limpet.errors import LimpetError
from limpet.io.compression import is_archive, open_bytes, plain_name

# These outrank ASE's name patterns, by which POSCAR_relaxed.xyz would be a POSCAR.
_SUFFIXES = {".xyz": "extxyz", ".extxyz": "extxyz", ".cif": "cif", ".mcif": "cif"}
_LAMMPS_DATA = re.compile(rb"^[ \t]*\d+[ \t]+atom[ \t]+types\b", re.MULTILINE)


def detect_format(path: Path) -> str:
    """ASE's name for the format. Errors give the cause alone; the caller names the file."""
    if not path.exists():
        hint = " (@ is read as part of the name, not as a frame index)" if "@" in path.name else ""
        raise LimpetError(f"no such file{hint}")
    if (path / "metadata.json").is_file():
        return "bundletrajectory"
    if not path.is_file():
        raise LimpetError("this is a folder" if path.is_dir() else "this is not a regular file")

    with open_bytes(path) as file:
        head = file.read(PEEK_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise LimpetError("the text is UTF-16; save it as UTF-8")
    if head.startswith(b"\x1f\x8b"):
        raise LimpetError("the file is compressed with gzip; add .gz to its name")
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        raise LimpetError("the file is compressed with Zstandard; add .zst to its name")
    if head[257:262] == b"ustar":
        raise LimpetError("a tar archive is read only if compressed, and named as in *.tar.zst")
    head = head.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not head.strip():
        raise LimpetError("the file is empty")

    if is_archive(path):
        return "extxyz"
    name = plain_name(path)
    if known := _SUFFIXES.get(Path(name).suffix.lower()):
        return known
    if _LAMMPS_DATA.search(head):  # ASE has no test for it, and takes *.data for RuNNer's
        return "lammps-data"
    if b"<modeling>" in head[:200]:  # as in vasprun.xml.relax1
        return "vasp-xml"
    if name.lower().startswith("geometry.in"):  # as in FHI-aims's own geometry.in.next_step
        return "aims"
    for spelling in (name, name.upper(), name.lower()):
        if found := _ask_ase(spelling, head):
            return found
    if head.lstrip().partition(b"\n")[0].strip().isdigit():
        return "extxyz"
    raise LimpetError(
        "unknown format; give the file its usual name, such as *.xyz, *.cif or POSCAR"
    )


def _ask_ase(name: str, head: bytes) -> str | None:
    file = io.BytesIO(head)
    file.name = f"/{name}"  # ASE takes a bare name that starts with "mysql" for a server
    try:
        found = filetype(file)
        return found if found in ioformats and ioformats[found].can_read else None
    except UnknownFileTypeError:
        return None
