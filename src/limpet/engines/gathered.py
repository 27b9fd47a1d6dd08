"""From one MPI rank's atoms to that rank's results, by evaluating the whole system on rank 0."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from limpet.errors import StructureError
from limpet.potential import Potential
from limpet.prediction import Floats


@dataclass(frozen=True)
class LocalAtoms:
    """The atoms of one rank, in any order. There may be none."""

    ids: NDArray[np.int64]  # unique over all ranks, and kept when an atom changes rank
    numbers: NDArray[np.int64]
    positions: Floats  # (atoms, 3), Å; they may lie a little outside the cell
    moments: Floats | None  # (atoms,) or (atoms, 3), for a spin model
    cell: Floats  # (3, 3), of the whole system
    pbc: NDArray[np.bool_]


@dataclass(frozen=True)
class LocalResults:
    """In ASE's units and signs. The first three are in the order of the rank's atoms."""

    forces: Floats  # (atoms, 3)
    energies: Floats  # (atoms,)
    virials: Floats  # (atoms, 3, 3): dE/d(strain)
    energy: float  # this and the rest are the whole system's, on every rank
    virial: Floats  # (3, 3)
    uncertainty: float | None

    @classmethod
    def blank(cls, atoms: int, energy: float) -> "LocalResults":
        arrays = np.zeros((atoms, 3)), np.full(atoms, energy), np.zeros((atoms, 3, 3))
        return cls(*arrays, energy, np.zeros((3, 3)), energy)


class Gathered:
    """All ranks call it together. Where one raises, the caller must abort the others.

    `comm` is mpi4py's communicator, or None for a single rank. `info` is the system's `atoms.info`.
    """

    def __init__(self, potential: Potential, comm: Any, info: Mapping[str, Any]) -> None:
        self._potential, self._comm, self._info = potential, comm, dict(info)

    def __call__(self, local: LocalAtoms) -> LocalResults:
        if self._comm is None:
            return self._evaluate([local])[0]
        parts = self._comm.gather(local)
        results: LocalResults = self._comm.scatter(parts and self._evaluate(parts))
        return results

    def _evaluate(self, parts: Sequence[LocalAtoms]) -> list[LocalResults]:
        # The order of the IDs does not depend on the ranks, and lets the pair list be reused.
        order = np.argsort(np.concatenate([part.ids for part in parts]), kind="stable")
        if not len(order):
            return [LocalResults.blank(0, 0.0)] * len(parts)

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts])[order]

        atoms = Atoms(cell=parts[0].cell, pbc=parts[0].pbc, info=self._info)
        atoms.arrays = {"numbers": joined("numbers"), "positions": joined("positions")}
        if parts[0].moments is not None:
            atoms.arrays["initial_magmoms"] = joined("moments")
        try:
            (found,) = self._potential.predict(atoms)
        except StructureError as error:
            names_atoms = re.search(r"atoms? \d", error.cause)
            note = " (counted from 0, in the order of the IDs)" if names_atoms else ""
            raise StructureError(error.cause + note) from None
        assert found.virials is not None
        totals = found.energy, found.virials.sum(axis=0), found.energy_uncertainty
        ends = np.cumsum([len(part.ids) for part in parts])
        return [
            LocalResults(found.forces[own], found.energies[own], found.virials[own], *totals)
            for own in np.split(np.argsort(order), ends[:-1])
        ]
