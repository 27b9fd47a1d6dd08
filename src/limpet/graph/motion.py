"""Forces and virials as a differentiable function of the edges' gradients, for training on them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from limpet.graph.edges import Edges, forces_and_virials
from limpet.graph.pairs import Pairs, over_atoms, pair_vector
from limpet.kernels.jit import compiled


def differentiable_forces(
    pairs: Pairs, edges: Edges, geometry_g: Tensor, weights_g: Tensor
) -> tuple[Tensor, Tensor]:
    """`edges.forces_and_virials`, on tensors."""
    forces, virials = _Forces.apply(pairs, edges, geometry_g.float().cpu(), weights_g.float().cpu())
    return forces.to(geometry_g), virials.to(geometry_g)


class _Forces(torch.autograd.Function):
    """A linear map. Its transpose tells how the edges change as atoms move and cells strain."""

    @staticmethod
    def forward(context: Any, pairs: Pairs, edges: Edges, *gradients: Tensor) -> Any:
        context.graph = pairs, edges
        arrays = (gradient.detach().contiguous().numpy() for gradient in gradients)
        return tuple(map(torch.from_numpy, forces_and_virials(pairs, edges, *arrays)))

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        pairs, edges = context.graph
        forces_g, strains = (cotangent.contiguous().numpy() for cotangent in cotangents)
        geometry, radii = np.empty_like(edges.geometry), np.zeros(len(forces_g))
        over_atoms(_move, pairs, edges, -forces_g, strains, geometry, radii)
        of_neighbors = radii[edges.neighbors]
        beyond = geometry[:, 3] - (of_neighbors + of_neighbors[edges.reverses]) / 2
        weights = (edges.weight_slopes * beyond).astype(np.float32)[:, None]
        return None, None, torch.from_numpy(geometry), torch.from_numpy(weights)


@compiled
def _move(
    first: int,
    last: int,
    pairs: Any,
    edges: Any,
    moves: Any,
    strains: Any,
    geometry: Any,
    radii: Any,
) -> None:
    """The changes of the edges' geometry and of the radii. A strain acts on one atom's pairs."""
    change = np.empty(4)
    for atom in range(first, last):
        edge = edges.starts[atom]
        for pair in range(pairs.starts[atom], pairs.starts[atom + 1]):
            vector = pair_vector(pairs, atom, pair)
            change[3] = 0.0
            for a in range(3):
                change[a] = moves[pairs.neighbors[pair], a] - moves[atom, a]
                for b in range(3):
                    change[a] += strains[atom, a, b] * vector[b]
                change[3] += change[a] * vector[a]
            change[3] /= pairs.distances[pair]
            radii[atom] += edges.radius_slopes[pair] * change[3]
            if edge < edges.starts[atom + 1] and edges.pairs[edge] == pair:
                for a in range(4):
                    geometry[edge, a] = change[a]
                edge += 1
