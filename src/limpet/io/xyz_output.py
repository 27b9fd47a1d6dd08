"""Whole files of extended XYZ, written as a stream."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path

from ase import Atoms

from limpet.errors import LimpetError
from limpet.io.atomic import atomic_path, check_output
from limpet.io.compression import compress, open_text, plain_name
from limpet.io.structures import read_structures, structure_format
from limpet.io.xyz import split_frames
from limpet.io.xyz_writer import format_frame

_CHUNK_FRAMES = 200


def check_xyz_output(output: Path, inputs: Iterable[Path] = (), what: str = "structures") -> None:
    check_output(output, inputs)
    if Path(plain_name(output)).suffix.lower() not in (".xyz", ".extxyz"):
        raise LimpetError(
            f"cannot write {output}: {what} are written as extended XYZ, so the name must end "
            "in .xyz or .extxyz, optionally followed by .gz, .bz2 or .xz"
        )


def write_structures(
    output: str | Path,
    structures: Iterable[Atoms],
    progress: Callable[[int], None] = lambda frames: None,
) -> int:
    """Write a file that appears only when it is complete, and return the number of frames."""
    output = Path(output)
    check_xyz_output(output)
    texts, done = map(format_frame, structures), 0
    with atomic_path(output) as temporary, temporary.open("wb") as file:
        while chunk := list(islice(texts, _CHUNK_FRAMES)):
            file.write(compress("".join(chunk).encode(), output))
            progress(done := done + len(chunk))
    return done


def frame_texts(path: Path) -> Generator[str, None, None]:
    """Each frame as XYZ text: its own lines if the file is XYZ, so that no digit changes."""
    if structure_format(path) == "extxyz":
        with open_text(path) as file:
            for _, lines in split_frames(file):
                yield "".join(lines).removesuffix("\n") + "\n"
    else:
        with closing(read_structures(path)) as structures:
            yield from map(format_frame, structures)
