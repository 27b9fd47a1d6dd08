"""Every ordering of two elements on fcc and bcc cells of up to three sites."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk, make_supercell
from ase.geometry import minkowski_reduce

from limpet.datasets.few_body import Catalogue
from limpet.datasets.radii import VAN_DER_WAALS, sphere_volume
from limpet.errors import LimpetError


class Ordering(NamedTuple):
    lattice: str
    cell: np.ndarray  # (3, 3), for 1 Å³ per site
    positions: np.ndarray  # (sites, 3)
    species: np.ndarray  # (sites,): 0 or 1


def binaries(elements: Sequence[int]) -> Catalogue:
    if len(elements) < 2:
        raise LimpetError("binary_random needs at least two elements")
    pairs = np.array(list(combinations(elements, 2)))
    patterns = orderings()

    def make(index: int) -> Atoms:
        pair, pattern = divmod(index, len(patterns))
        lattice, cell, positions, species = patterns[pattern]
        numbers = pairs[pair][species]
        scale = (sphere_volume(VAN_DER_WAALS[numbers]) / len(numbers)) ** (1 / 3)
        info = {"parent_lattice": lattice}
        return Atoms(numbers, positions * scale, cell=cell * scale, pbc=True, info=info)

    return len(pairs) * len(patterns), make


@cache
def orderings() -> list[Ordering]:
    """For each lattice: two AB, three AB2 and three A2B."""
    found = []
    for lattice, per_cube in (("fcc", 4), ("bcc", 2)):
        primitive = bulk("H", lattice, a=per_cube ** (1 / 3))
        for sites in (2, 3):
            for matrix in _superlattices(primitive.cell.array, sites):
                atoms = make_supercell(primitive, matrix)
                atoms.cell = minkowski_reduce(atoms.cell)[0]
                atoms.wrap()
                # With two or three sites, translations relate all orderings of one composition.
                for first in range(1, sites):
                    species = (np.arange(sites) >= first).astype(int)
                    found.append(Ordering(lattice, atoms.cell.array, atoms.positions, species))
    return found


def _superlattices(cell: np.ndarray, sites: int) -> Iterator[np.ndarray]:
    """The Hermite normal forms of a prime determinant that no symmetry of the cube relates."""
    axes, signs = permutations(np.eye(3)), product((1, -1), repeat=3)
    rotations = np.array([np.array(rows) * sign for rows, sign in product(axes, signs)])
    inverses: list[np.ndarray] = []
    for axis in range(3):
        for above in product(range(sites), repeat=axis):
            matrix = np.eye(3, dtype=int)
            matrix[: axis + 1, axis] = *above, sites
            # Two bases span one lattice if a matrix of whole numbers takes one to the other.
            changes = (matrix @ cell @ rotations @ inverse for inverse in inverses)
            if not any((abs(x - x.round()).max(axis=(1, 2)) < 1e-6).any() for x in changes):
                inverses.append(np.linalg.inv(matrix @ cell))
                yield matrix
