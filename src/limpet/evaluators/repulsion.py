"""The ZBL core, summed over the pairs within its own range."""

import numpy as np
import torch

from limpet.evaluators.plain import sum_over_pairs
from limpet.graph.geometry import Floats
from limpet.graph.pairs import Pairs, centers_of, vectors_of
from limpet.network.zbl import zbl


def repulsion(pairs: Pairs, numbers: np.ndarray, radii: Floats) -> tuple[Floats, Floats, Floats]:
    """Per-atom energies, forces and virials, from each atom's atomic number and ZBL radius."""
    close = np.flatnonzero(pairs.distances < 2 * radii.max())
    centers, neighbors = centers_of(pairs, close), pairs.neighbors[close].astype(np.int64)
    reach = radii[centers] + radii[neighbors]
    inside = pairs.distances[close] < reach
    close, centers, neighbors, reach = (a[inside] for a in (close, centers, neighbors, reach))

    charges = numbers.astype(np.float64)
    r, z_i, z_j, ends, vectors, i, j = map(
        torch.from_numpy,
        (
            *(pairs.distances[close], charges[centers], charges[neighbors], reach),
            *(vectors_of(pairs, close, centers), centers, neighbors),
        ),
    )
    energy, slope = zbl(r, z_i, z_j, ends)
    # Every pair is listed from both of its ends, and each end takes half.
    gradient = (slope / (2 * r))[:, None] * vectors
    forces, virials = sum_over_pairs(len(numbers), i, j, vectors, gradient)
    energies = np.bincount(centers, energy.numpy() / 2, len(numbers)).astype(np.float64)
    return energies, forces.numpy(), virials.numpy()
