"""The figures of the starter's model card, beyond `limpet evaluate`: volumes and stability.

Usage: python check.py [MODEL], after prepare.py.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.md.bussi import Bussi
from ase.md.velocitydistribution import Stationary, thermalize_momenta
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from scipy.optimize import minimize_scalar

import limpet
from limpet.io.structures import read_structures

CRYSTALS = {
    "Si": bulk("Si", a=5.47, cubic=True) * 2,
    "Al": bulk("Al", a=4.04, cubic=True) * 2,
    "Cu": bulk("Cu", a=3.63, cubic=True) * 2,
    "MgO": bulk("MgO", "rocksalt", a=4.25, cubic=True) * 2,
    "NaCl": bulk("NaCl", "rocksalt", a=5.70, cubic=True) * 2,
}


def equilibrium_volume(potential: limpet.Potential, atoms: Atoms) -> float:
    """The lowest energy under uniform scaling, from half to twice the given volume."""

    def energy(factor: float) -> float:
        scaled = atoms.copy()
        scaled.set_cell(atoms.cell * factor ** (1 / 3), scale_atoms=True)
        return potential.predict(scaled)[0].energy

    best = minimize_scalar(energy, bounds=(0.5, 2.0), options={"xatol": 1e-3})
    return best.x * atoms.get_volume()


def volumes(potential: limpet.Potential) -> None:
    curves = defaultdict(list)
    for atoms in read_structures(Path(__file__).parent / "data/eos-held-out.xyz"):
        curves[atoms.info["system"]].append(atoms)
    errors = defaultdict(list)
    for system, frames in curves.items():
        sizes = np.array([atoms.get_volume() for atoms in frames])
        fit = np.polynomial.Polynomial.fit(sizes, [a.get_potential_energy() for a in frames], 3)
        grid = np.linspace(sizes.min(), sizes.max(), 1000)
        reference = grid[fit(grid).argmin()]
        kind = "oxides" if "O" in system.partition("-")[2].replace("Diamond", "") else "elements"
        errors[kind].append(100 * abs(equilibrium_volume(potential, frames[0]) / reference - 1))
    for kind, values in errors.items():
        print(
            f"{len(values)} held-out {kind}: volume error median {np.median(values):.1f}%, "
            f"90th percentile {np.percentile(values, 90):.1f}%, largest {max(values):.1f}%"
        )


def dynamics(calculator: limpet.Calculator, name: str, crystal: Atoms) -> None:
    """5 ps at 600 K in steps of 2 fs: 1 ps with a thermostat, then at constant energy."""
    atoms, random = crystal.copy(), np.random.default_rng(0)
    atoms.calc = calculator
    thermalize_momenta(atoms, 600, rng=random)
    Stationary(atoms)
    Bussi(atoms, 2 * units.fs, 600, taut=50 * units.fs, rng=random).run(500)
    start, temperatures, closest = atoms.get_total_energy(), [], np.inf
    for step, _ in enumerate(VelocityVerlet(atoms, 2 * units.fs).irun(2000)):
        temperatures.append(atoms.get_temperature())
        if step % 50 == 0:
            closest = min(closest, neighbor_list("d", atoms, 3.2).min())
    moved = np.sqrt(((atoms.positions - crystal.positions) ** 2).sum(axis=1))
    lattice = equilibrium_volume(calculator.potential, crystal) ** (1 / 3) / 2
    print(
        f"{name}: lattice constant {lattice:.3f} Å; {np.mean(temperatures):.0f} K, energy change "
        f"{1000 * (atoms.get_total_energy() - start) / len(atoms):.2f} meV/atom, closest pair "
        f"{closest:.2f} Å, farthest from its site {moved.max():.2f} Å"
    )


if __name__ == "__main__":
    calculator = limpet.Calculator(sys.argv[1] if len(sys.argv) > 1 else "starter")
    volumes(calculator.potential)
    for name, crystal in CRYSTALS.items():
        dynamics(calculator, name, crystal)
