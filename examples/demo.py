"""Predict a few real materials, with uncertainties: python examples/demo.py [MODEL]"""

import sys

import numpy as np
from ase import units
from ase.build import bulk, fcc111, molecule

import limpet

model = sys.argv[1] if len(sys.argv) > 1 else "starter"
structures = {  # at their measured geometries
    "silicon": bulk("Si", a=5.431),
    "copper": bulk("Cu", a=3.615),
    "rock salt": bulk("NaCl", "rocksalt", a=5.640),
    "magnesia": bulk("MgO", "rocksalt", a=4.212),
    "Pt(111) slab": fcc111("Pt", size=(2, 2, 3), a=3.924, vacuum=8.0),
    "water": molecule("H2O"),
}

try:
    potential = limpet.load(model)
    predictions = potential.predict(list(structures.values()))
except limpet.LimpetError as error:
    sys.exit(f"error: {error}")

print(f"Model: {potential.model.name} ({potential.head.theory or 'level of theory not recorded'})")
print(f"{'':14}{'atoms':>6}{'eV/atom':>10}{'± σ':>8}{'max force, eV/Å':>18}{'pressure, GPa':>16}")
for (name, atoms), prediction in zip(structures.items(), predictions, strict=True):
    force = np.linalg.norm(prediction.forces, axis=1).max()
    pressure = f"{-prediction.stress[:3].mean() / units.GPa:.2f}" if atoms.pbc.all() else "-"
    energy, sigma = prediction.energy / len(atoms), prediction.energy_uncertainty
    spread = "-" if sigma is None else f"{sigma / len(atoms):.3f}"
    print(f"{name:14}{len(atoms):6}{energy:10.3f}{spread:>8}{force:18.3f}{pressure:>16}")

if model == "starter":
    print(
        "\nThe starter is a small model for trying limpet out. For real work use PET-MAD, which is"
        "\ndownloaded on first use:\n"
        "\n    make demo MODEL=pet-mad-s"
        '\n    atoms.calc = limpet.Calculator("pet-mad-s")'
    )
