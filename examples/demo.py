"""Predict a molecule, two crystals and a slab: python examples/demo.py [MODEL]"""

import sys

import numpy as np
from ase import units
from ase.build import bulk, fcc111, molecule

import limpet

model = sys.argv[1] if len(sys.argv) > 1 else "pet-mad-xs"
structures = {
    "water": molecule("H2O"),
    "silicon": bulk("Si"),
    "rock salt": bulk("NaCl", "rocksalt", a=5.64),
    "Pt(111) slab": fcc111("Pt", size=(2, 2, 3), vacuum=8.0),
}

try:
    potential = limpet.load(model)
    predictions = potential.predict(list(structures.values()))
except limpet.LimpetError as error:
    sys.exit(f"error: {error}\nTo use a model file that you have: make demo MODEL=path/to/file")

print(f"Model: {potential.model.name} ({potential.head.theory or 'level of theory not recorded'})")
print(f"{'':14}{'atoms':>6}{'eV/atom':>12}{'max force, eV/Å':>18}{'pressure, GPa':>16}")
for (name, atoms), prediction in zip(structures.items(), predictions, strict=True):
    force = np.linalg.norm(prediction.forces, axis=1).max()
    pressure = f"{-prediction.stress[:3].mean() / units.GPa:.2f}" if atoms.pbc.all() else "-"
    energy = prediction.energy / len(atoms)
    print(f"{name:14}{len(atoms):6}{energy:12.4f}{force:18.4f}{pressure:>16}")
