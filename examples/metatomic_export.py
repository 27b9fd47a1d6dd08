"""Write a model as model.pt for the metatomic engines, and use it in metatomic's own calculator.

Needs the export extra. Usage: python examples/metatomic_export.py [MODEL]
"""

import sys

from ase.build import bulk
from metatomic_ase import MetatomicCalculator

import limpet
from limpet.engines.metatomic import export

model = sys.argv[1] if len(sys.argv) > 1 else "starter"
export(model, "model.pt")

atoms = bulk("Si", cubic=True)
calculators = {"limpet": limpet.Calculator(model), "metatomic": MetatomicCalculator("model.pt")}
for name, calculator in calculators.items():
    atoms.calc = calculator
    print(f"{name:10} {atoms.get_potential_energy():.4f} eV")
