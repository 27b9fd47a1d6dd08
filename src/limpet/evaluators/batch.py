"""Several structures after one pass through a model, before the results are dealt out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from limpet.evaluators.moments import SpinState
from limpet.graph.geometry import Floats, Geometry, Integers
from limpet.graph.pairs import Pairs
from limpet.kernels.ops import Index


class Batch(NamedTuple):
    geometry: Geometry
    pairs: Pairs
    indices: Mapping[Index, Integers]
    features: NDArray[np.floating]  # (atoms, features): the energy's last layer, in its dtype
    energies: Floats  # (atoms,)
    forces: Floats | None  # (atoms, 3)
    virials: Floats | None  # (atoms, 3, 3)
    spins: SpinState | None

    def total_energies(self) -> Floats:
        return np.add.reduceat(self.energies, self.geometry.starts[:-1])

    def total_features(self) -> Floats:
        """(structures, features)."""
        parts = (self.features[atoms] for atoms in self.geometry.slices)
        return np.array([part.sum(axis=0, dtype=np.float64) for part in parts])
