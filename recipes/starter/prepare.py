"""Write the starter's training files into data/ beside this script.

Usage: python prepare.py FOLDER, which holds broad-pbe, silicon and equations-of-state.
"""

import shutil
import sys
import zlib
from pathlib import Path

from limpet.io.structures import read_structures
from limpet.io.xyz_writer import format_frame


def is_held_out(system: str) -> bool:
    """A tenth of the equations of state, chosen by name, each with all of its volumes."""
    return zlib.crc32(system.encode()) % 10 == 0


def main(source: Path) -> None:
    target = Path(__file__).parent / "data"
    target.mkdir(exist_ok=True)
    for name in ("broad-pbe/train", "broad-pbe/val", "silicon/train"):
        shutil.copyfile(source / f"{name}.xyz.gz", target / f"{name.replace('/', '-')}.xyz.gz")
    broad = read_structures(source / "broad-pbe/train.xyz.gz")
    elements = {number for atoms in broad for number in atoms.numbers}
    curves = {"train": [], "held-out": []}
    for atoms in read_structures(source / "equations-of-state/acwf-pbe.xyz.gz"):
        if elements.issuperset(atoms.numbers):
            part = "held-out" if is_held_out(atoms.info["system"]) else "train"
            curves[part].append(format_frame(atoms))
    for part, frames in curves.items():
        (target / f"eos-{part}.xyz").write_text("".join(frames))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
