"""How close the atoms of a structure have come."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from limpet.graph.search import find_pairs

CLOSE = 0.5  # of two atoms' covalent radii; shorter than any bond


class Contact(NamedTuple):
    ratio: float  # of the distance to the sum of the covalent radii
    text: str


def closest_contact(atoms: Atoms, within: float = CLOSE) -> Contact | None:
    """The pair with the lowest ratio, if that is under `within`."""
    radii = covalent_radii[atoms.numbers]
    found = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 2 * within * radii.max())
    lattice = found.basis @ atoms.cell.array
    points = atoms.positions - found.wraps @ lattice
    first, second = found.pairs.T
    distances = np.linalg.norm(points[second] - points[first] + found.shifts @ lattice, axis=1)
    ratios = distances / (radii[first] + radii[second])
    if not len(ratios) or ratios[pair := ratios.argmin()] >= within:
        return None
    names = " and ".join(f"{n} ({atoms.symbols[n]})" for n in sorted(found.pairs[pair].tolist()))
    return Contact(float(ratios[pair]), f"atoms {names} are {distances[pair]:.2f} Å apart")
