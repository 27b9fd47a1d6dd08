"""A structure as bare arrays. Building an Atoms and its calculator costs more than parsing one."""

from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.typing import NDArray

from limpet.errors import LimpetError

MAX_ATOMS = 5_000_000  # in one structure


def check_atom_count(count: int) -> None:
    """For the number that a file announces, before any memory is spent on it."""
    if count > MAX_ATOMS:
        raise LimpetError(f"it has {count:,} atoms; the limit is {MAX_ATOMS:,}")


STATE_KEYS = ("charge", "spin_multiplicity", "spin")  # of `atoms.info`: the electronic state


class Frame(NamedTuple):
    numbers: NDArray[np.int64]  # (atoms,)
    positions: NDArray[np.float64]  # (atoms, 3)
    cell: NDArray[np.float64]  # (3, 3), vectors as rows
    pbc: NDArray[np.bool_]  # (3,)
    results: dict[str, Any]  # the calculator's
    info: dict[str, Any]
    arrays: dict[str, Any]
    atoms: Atoms | None = None  # what it is a view of, if anything

    @classmethod
    def of(cls, atoms: "Atoms | Frame") -> "Frame":
        if isinstance(atoms, Frame):
            return atoms
        results = getattr(atoms.calc, "results", None) or {}
        geometry = atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc
        return cls(*geometry, results, atoms.info, atoms.arrays, atoms)

    def to_atoms(self) -> Atoms:
        if self.atoms is not None:
            return self.atoms
        atoms = Atoms(
            numbers=self.numbers,
            positions=self.positions,
            cell=self.cell,
            pbc=self.pbc,
            info=self.info,
        )
        for name, array in self.arrays.items():
            atoms.new_array(name, array)
        if self.results:
            atoms.calc = SinglePointCalculator(atoms, **self.results)
        return atoms
