"""Boxes and k-point meshes, for programs that treat every axis as periodic."""

import numpy as np
from ase import Atoms
from ase.cell import Cell


def boxed(atoms: Atoms, vacuum: float) -> Atoms:
    """A periodic copy whose open axes are normal to the others. The atoms do not move."""
    box = atoms.copy()
    cell = Cell(atoms.cell.array * atoms.pbc[:, None]).complete().array
    cell[~atoms.pbc] *= np.ptp(atoms.positions @ cell[~atoms.pbc].T, axis=0)[:, None] + vacuum
    box.cell, box.pbc = cell, True
    return box


def k_mesh(atoms: Atoms, density: float) -> list[int]:
    lengths = 2 * np.pi * boxed(atoms, 1).cell.reciprocal().lengths()
    return np.where(atoms.pbc, np.ceil(density * lengths - 1e-9), 1).astype(int).tolist()
