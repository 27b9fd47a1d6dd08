"""Split nio-mno.xyz.gz by geometry, into data/ beside this script."""

from pathlib import Path

from limpet.io.structures import read_structures
from limpet.io.xyz_output import write_structures

HERE = Path(__file__).parent
# By the number that ends a geometry's name. 06 is the only cell with the orderings III and 201.
HELD_OUT = {"test": ("04", "05", "06", "13", "14"), "validation": ("09", "10")}

if __name__ == "__main__":
    parts = {"train": [], "validation": [], "test": []}
    for atoms in read_structures(HERE / "nio-mno.xyz.gz"):
        held = (part for part, ends in HELD_OUT.items() if atoms.info["geometry"].endswith(ends))
        parts[next(held, "train")].append(atoms)
    (HERE / "data").mkdir(exist_ok=True)
    for part, frames in parts.items():
        print(part, write_structures(HERE / f"data/{part}.xyz", frames))
