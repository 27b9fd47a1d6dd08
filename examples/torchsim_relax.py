"""Relax several crystals together in TorchSim, then run them at 300 K.

Needs Python 3.12 and the torchsim extra. Usage: python examples/torchsim_relax.py [MODEL]
"""

import sys

import torch_sim as ts
from ase.build import bulk

from limpet.engines.torchsim import TorchSimModel

model = TorchSimModel(sys.argv[1] if len(sys.argv) > 1 else "starter")
crystals = [bulk(symbol, cubic=True) for symbol in ("Si", "Cu", "Al")]

relaxed = ts.optimize(
    crystals, model, optimizer=ts.Optimizer.fire, cell_filter=ts.CellFilter.frechet, max_steps=100
)
for atoms, sigma in zip(relaxed.to_atoms(), relaxed.energy_uncertainty, strict=True):
    print(
        f"{atoms.get_chemical_formula()}: a = {atoms.cell.lengths()[0]:.3f} Å, σ = {sigma:.3f} eV"
    )

warm = ts.integrate(
    relaxed,
    model,
    integrator=ts.Integrator.nvt_langevin,
    n_steps=20,
    temperature=300,
    timestep=2e-3,
)
print("energy gained, eV:", (warm.energy - relaxed.energy).numpy(force=True).round(3))
