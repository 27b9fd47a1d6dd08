"""Write the unlabelled NiO and MnO structures of the starter-spin set: `structures.py OUT.xyz`.

Each geometry comes in all the magnetic orderings that its cell has, up to the symmetry of the
ideal crystal. Any first part of the file is a balanced set.
"""

import sys
from collections.abc import Iterator

import numpy as np
from ase import Atoms

from limpet.io.xyz_output import write_structures

# The metal, the lattice constant (Å) and the moment to start from (μB).
MATERIALS = {"NiO": ("Ni", 4.24, 2.0), "MnO": ("Mn", 4.50, 5.0)}
MAX_STRAIN, MAX_RATTLE = 0.03, 0.1  # the largest principal strain; Å
# The vectors and the metal sites, in halves of the lattice constant, and each ordering's signs.
CELLS = {
    "type-I": (
        [[1, -1, 0], [1, 1, 0], [0, 0, 2]],
        [[0, 0, 0], [1, 0, 1]],
        {"FM": "++", "AFM-I": "+-"},
    ),
    "type-II": (
        [[1, 0, -1], [0, 1, -1], [1, 1, 2]],
        [[0, 0, 0], [1, 1, 0]],
        {"FM": "++", "AFM-II": "+-"},
    ),
    "cubic": (
        [[2, 0, 0], [0, 2, 0], [0, 0, 2]],
        [[0, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]],
        {"FM": "++++", "AFM-I": "++--", "FiM-cubic": "+++-"},
    ),
    # Four (201) planes. Two up and two down is type III.
    "type-III": (
        [[2, 0, 0], [0, 2, 0], [1, 1, 2]],
        [[0, 0, 0], [1, 0, 1], [1, 1, 0], [2, 1, 1]],
        {"FM": "++++", "AFM-I": "+-+-", "AFM-III": "++--", "FiM-201": "+++-"},
    ),
}
ORDER = 5 * ["type-II", "type-I"]
ORDER = [*ORDER[:6], "type-III", *ORDER[6:], *ORDER, "cubic", *ORDER[:7]]


def geometry(material: str, kind: str, random: np.random.Generator | None) -> Atoms:
    metal, constant, _ = MATERIALS[material]
    vectors, sites, _ = CELLS[kind]
    positions = np.vstack([sites, np.add(sites, [0, 0, 1])])
    symbols = [metal] * len(sites) + ["O"] * len(sites)
    atoms = Atoms(symbols, positions * constant / 2, cell=np.multiply(vectors, constant / 2))
    atoms.pbc = True
    if random is not None:
        shear = random.normal(size=(3, 3))
        strain = (shear + shear.T) / 4 + random.normal() * np.eye(3)
        strain *= MAX_STRAIN * random.uniform(0.2, 1) / np.abs(np.linalg.eigvalsh(strain)).max()
        atoms.set_cell(atoms.cell.array @ (np.eye(3) + strain), scale_atoms=True)
        moves = random.normal(size=(len(atoms), 3))
        moves *= MAX_RATTLE * random.uniform(0.2, 1) / np.linalg.norm(moves, axis=1).max()
        atoms.positions += moves
    atoms.cell, atoms.positions = atoms.cell.array.round(6), atoms.positions.round(6)
    return atoms


def structures() -> Iterator[Atoms]:
    random = np.random.default_rng(0)
    for number, kind in enumerate(ORDER):
        for material, (_, _, moment) in MATERIALS.items():
            atoms = geometry(material, kind, random if number >= 2 else None)
            name = f"{material}-{number:02}" if number >= 2 else f"{material}-ideal-{kind}"
            for ordering, signs in CELLS[kind][2].items():
                frame = atoms.copy()
                moments = [moment if sign == "+" else -moment for sign in signs]
                frame.set_initial_magnetic_moments(moments + [0.0] * len(signs))
                frame.info = {"material": material, "geometry": name, "ordering": ordering}
                frame.info["cell_kind"] = kind
                yield frame


if __name__ == "__main__":
    print(f"Wrote {write_structures(sys.argv[1], structures())} structures")
