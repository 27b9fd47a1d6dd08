"""What a model says about one structure."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Prediction:
    """In ASE's units and signs, as float64. A quantity that does not exist is None."""

    energy: float  # eV
    energies: NDArray[np.float64]  # (atoms,), eV
    forces: NDArray[np.float64]  # (atoms, 3), eV/Å
    stress: NDArray[np.float64] | None  # (6,) in Voigt order, eV/Å³; needs a periodic cell
    energy_uncertainty: float | None  # eV, one standard deviation of `energy`
    energy_ensemble: NDArray[np.float64] | None  # (members,), eV; its mean is `energy`
