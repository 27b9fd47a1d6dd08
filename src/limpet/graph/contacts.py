"""How close the atoms of a structure have come."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from limpet.graph.search import find_pairs
from limpet.io.frame import Frame

CLOSE = 0.5  # of two atoms' covalent radii; shorter than any bond


class Contact(NamedTuple):
    ratio: float  # of the distance to the sum of the covalent radii
    text: str


def closest_contact(atoms: Atoms | Frame, within: float = CLOSE) -> Contact | None:
    """The pair with the lowest ratio, if that is under `within`."""
    frame = Frame.of(atoms)
    radii = covalent_radii[frame.numbers]
    found = find_pairs(frame.positions, frame.cell, frame.pbc, 2 * within * radii.max())
    distances = np.linalg.norm(found.vectors(frame.positions, frame.cell), axis=1)
    ratios = distances / radii[found.pairs].sum(axis=1)
    if not len(ratios) or ratios[pair := ratios.argmin()] >= within:
        return None
    low, high = (f"{n} ({chemical_symbols[frame.numbers[n]]})" for n in sorted(found.pairs[pair]))
    text = f"atoms {low} and {high} are {distances[pair]:.2f} Å apart"
    if low == high:
        text = f"atom {low} is {distances[pair]:.2f} Å from its own image"
    return Contact(float(ratios[pair]), text)
