"""The figures of starter-spin's model card, on the geometries that prepare.py holds out.

Usage: python check.py SPIN_MODEL [MODEL_WITHOUT_SPINS]
"""

import sys
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from structures import MATERIALS

import limpet
from limpet.io.moments import for_spin
from limpet.io.structures import read_structures
from limpet.magnetism.exchange import find_exchange
from limpet.magnetism.orderings import find_orderings

DATA = Path(__file__).parent / "data"
Energies = dict[str, dict[str, float]]  # meV/atom, by geometry and ordering


def by_geometry(frames: list[Atoms], energies: list[float]) -> Energies:
    table: Energies = defaultdict(dict)
    for atoms, energy in zip(frames, energies, strict=True):
        table[atoms.info["geometry"]][atoms.info["ordering"]] = 1000 * energy / len(atoms)
    return table


def of_dft(frames: list[Atoms]) -> Energies:
    return by_geometry(frames, [atoms.get_potential_energy() for atoms in frames])


def second_neighbors(energies: Energies, material: str) -> float:
    """Per metal atom, type I has -2 J1 + 3 J2, and type III -2 J1 + J2."""
    orderings = energies[f"{material}-06"]
    return orderings["AFM-I"] - orderings["AFM-III"]


def errors(model: str, spin: str | None, frames: list[Atoms]) -> None:
    predictions = limpet.load(model, spin=spin).predict([for_spin(a, spin) for a in frames])
    pairs = list(zip(frames, predictions, strict=True))
    ours, dft = by_geometry(frames, [p.energy for p in predictions]), of_dft(frames)
    misses = [[ours[name][o] - dft[name][o] for o in dft[name]] for name in dft]
    gaps = np.abs([a - b for row in misses for a, b in combinations(row, 2)])
    forces = np.concatenate([p.forces - a.get_forces() for a, p in pairs])
    line = (
        f"{spin or 'no spins'}: energy {np.abs(np.concatenate(misses)).mean():.2f} meV/atom, "
        f"differences {gaps.mean():.2f} (at most {gaps.max():.2f}), "
        f"forces {1000 * np.abs(forces).mean():.1f} meV/Å"
    )
    if spin:
        moments = np.concatenate([p.magmoms - a.get_magnetic_moments() for a, p in pairs])
        line += f", moments {np.abs(moments).mean():.3f} μB"
        for material in MATERIALS:
            both = (f"{second_neighbors(table, material):.2f}" for table in (ours, dft))
            line += f", J2 of {material} {' against '.join(both)} meV"
    print(line)


def ideal_crystals(model: str) -> None:
    """Per metal atom, FM has 6 J1 + 3 J2, type I -2 J1 + 3 J2, and type II -3 J2."""
    dft = of_dft(list(read_structures(DATA / "train.xyz")))
    for material, (_, constant, _) in MATERIALS.items():
        one, two = (dft[f"{material}-ideal-type-{kind}"] for kind in ("I", "II"))
        j1 = (one["FM"] - one["AFM-I"]) / 4
        j2 = (two["FM"] - two["AFM-II"]) / 3 - j1
        crystal = bulk(material, "rocksalt", a=constant)
        shells = find_exchange(crystal, model, monte_carlo=False).shells
        best = find_orderings(crystal, model).best
        print(
            f"{material}: lowest {best.name}; J1, J2, ... "
            f"{', '.join(f'{shell.j:.2f}' for shell in shells)} meV; DFT {j1:.2f}, {j2:.2f}"
        )


if __name__ == "__main__":
    test = list(read_structures(DATA / "test.xyz"))
    for other in sys.argv[2:]:
        errors(other, None, test)
    for mode in ("given", "predicted", "relaxed"):
        errors(sys.argv[1], mode, test)
    ideal_crystals(sys.argv[1])
