"""Pairs and edges in plain PyTorch, on any device. `edges` is the CPU's compiled counterpart.

Gathers use `index_select`, whose derivative a GPU takes without sorting.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from limpet.graph.cutoffs import Cutoffs, atomic_radii, edge_weights
from limpet.graph.edges import refuse_too_many
from limpet.graph.halo import WHOLE, Halo
from limpet.graph.pairs import SAME_SPOT, Pairs, measured
from limpet.kernels.transfer import to_device


class PlacedEdges(NamedTuple):
    """As in `edges.Edges`, but of the own atoms alone. Only `reverses` reaches the copied edges."""

    starts: NDArray[np.int64]  # on the host
    centers: Tensor
    neighbors: Tensor
    reverses: Tensor
    geometry: Tensor
    weights: Tensor
    halo: Halo


class PlacedPairs:
    """A pair list on a device. While the list serves, only positions and cells are sent."""

    def __init__(self, pairs: Pairs, device: torch.device) -> None:
        self._source, self._device = pairs.neighbors, device
        self._starts = to_device(pairs.starts, device)
        self.centers = torch.repeat_interleave(self._starts.diff(), output_size=len(self._source))
        self.neighbors = to_device(pairs.neighbors, device).long()
        self._mirrors = to_device(pairs.mirrors, device)
        self._shifts = to_device(pairs.shifts, device)
        self._structures = to_device(pairs.structure_of_atom, device).index_select(0, self.centers)

    def holds(self, pairs: Pairs) -> bool:
        return pairs.neighbors is self._source

    def vectors(self, pairs: Pairs) -> Tensor:
        """(pairs, 3), in float64."""
        points, lattices = (to_device(x, self._device) for x in (pairs.points, pairs.lattices))
        vectors = points.index_select(0, self.neighbors) - points.index_select(0, self.centers)
        for shifts, rows in zip(self._shifts.unbind(1), lattices.unbind(1), strict=True):
            vectors.addcmul_(shifts[:, None].double(), rows.index_select(0, self._structures))
        return vectors

    def select(
        self, pairs: Pairs, vectors: Tensor, cutoffs: Cutoffs, bounds: Sequence[int]
    ) -> PlacedEdges:
        """Differentiable by `vectors`. Radii are found for one block of atoms at a time.

        The host waits here once, as the numbers of edges set every later shape.
        """
        distances, halo = vectors.norm(dim=1), pairs.halo
        radii = extended(self._radii(pairs, distances, cutoffs, bounds), halo)
        with torch.no_grad():
            # Two devices might round differently, and so disagree about an edge between them.
            lengths = to_device(pairs.distances, self._device) if halo.copies else distances
            inside = lengths <= _mean_of_ends(radii, self.centers, self.neighbors)
            inside &= inside.index_select(0, self._mirrors)  # whatever the round-off
            before = torch.nn.functional.pad(inside.cumsum(0), (1, 0))  # edges, before each pair
            overlaps = (distances < SAME_SPOT).sum(0, keepdim=True)
            fetched = torch.cat([before.index_select(0, self._starts), overlaps]).cpu().numpy()
        starts = fetched[:-1]
        if fetched[-1]:
            measured(pairs)  # which names the atoms
        refuse_too_many(np.diff(starts), pairs.structure_of_atom)

        kept = torch.searchsorted(before[1:], torch.arange(1, starts[-1] + 1, device=self._device))
        edge_halo = WHOLE
        if halo.copies:
            edge_halo = halo.of_edges(starts, pairs.neighbors[kept.numpy(force=True)])
            starts, kept = starts[: -halo.copies], kept[: len(kept) - edge_halo.copies]
        centers, neighbors, mirrors, vectors, distances = (
            x.index_select(0, kept)
            for x in (self.centers, self.neighbors, self._mirrors, vectors, distances)
        )
        weights = edge_weights(distances, _mean_of_ends(radii, centers, neighbors), cutoffs)
        geometry = torch.cat([vectors, distances[:, None]], dim=1)
        reverses = before.index_select(0, mirrors)
        return PlacedEdges(
            starts, centers, neighbors, reverses, geometry, weights[:, None], edge_halo
        )

    def _radii(
        self, pairs: Pairs, distances: Tensor, cutoffs: Cutoffs, bounds: Sequence[int]
    ) -> Tensor:
        centers = self.centers
        if pairs.halo.copies:
            distances, centers = (x[: pairs.starts[bounds[-1]]] for x in (distances, centers))
        if len(bounds) == 2 or cutoffs.neighbors is None:
            return atomic_radii(distances, centers, bounds[-1], cutoffs)

        def of_block(distances: Tensor, centers: Tensor, first: int, last: int) -> Tensor:
            return atomic_radii(distances, centers - first, last - first, cutoffs)

        sizes = np.diff(pairs.starts[list(bounds)]).tolist()
        blocks = zip(distances.split(sizes), centers.split(sizes), pairwise(bounds), strict=True)
        return torch.cat([recomputed(of_block, *inputs, *ends) for *inputs, ends in blocks])


def _mean_of_ends(values: Tensor, centers: Tensor, neighbors: Tensor) -> Tensor:
    return (values.index_select(0, centers) + values.index_select(0, neighbors)) / 2


class _Send(torch.autograd.Function):
    """`Halo.send` for tensors, through the host's memory."""

    @staticmethod
    def forward(context: Any, values: Tensor, halo: Halo) -> Tensor:
        context.halo = halo
        return to_device(halo.send(values.numpy(force=True)), values.device)

    @staticmethod
    def backward(context: Any, copies_g: Tensor) -> Any:
        return to_device(context.halo.send_back(copies_g.numpy(force=True)), copies_g.device), None


def extended(values: Tensor, halo: Halo) -> Tensor:
    """`Halo.extend`, differentiable. Only the rows on the boundary leave the device."""
    if not halo.copies:
        return values
    boundary = values.index_select(0, to_device(halo.rows, values.device))
    return torch.cat([values, _Send.apply(boundary, halo)])


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which keeps no activations and runs again on the way back."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def sum_over_pairs(
    atoms: int, centers: Tensor, neighbors: Tensor, vectors: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Forces and per-atom virials from an energy's gradient by pair vectors."""
    forces = vectors.new_zeros(atoms, 3).index_add(0, centers, gradient)
    outer = gradient[:, :, None] * vectors[:, None, :]
    virials = vectors.new_zeros(atoms, 3, 3).index_add(0, centers, outer)
    return forces.index_add(0, neighbors, gradient, alpha=-1), virials
