"""The network under PyTorch's autograd: for float64, for GPUs, and as the reference."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from limpet.evaluators.base import Evaluation, Seeds, cutoffs_of, split_blocks
from limpet.graph.cutoffs import atomic_radii, edge_weights
from limpet.graph.edges import refuse_too_many
from limpet.graph.geometry import Floats, Integers
from limpet.graph.pairs import Pairs, centers_of, vectors_of
from limpet.kernels.ops import Index
from limpet.kernels.plain import PlainOps
from limpet.network.pet import PET, REVERSE, Feature

# Edges times layer width in one block; about 0.5 GB of activations in float32.
BLOCK_NUMBERS = 2**22


def run_network(
    network: PET,
    edge_counts: Tensor,
    reverses: Tensor,
    geometry: Tensor,
    weights: Tensor,
    indices: Mapping[Index, Tensor],
    bounds: Sequence[int],
) -> dict[str, Tensor]:
    """Each target's (atoms, features). With several blocks, the backward pass recomputes each."""
    atom_sizes = [last - first for first, last in pairwise(bounds)]
    counts = edge_counts.split(atom_sizes)
    edge_sizes = [int(part.sum()) for part in counts]
    index_parts = {
        name: index.split(edge_sizes if name == "neighbor_element" else atom_sizes)
        for name, index in indices.items()
    }
    blocks = [
        (PlainOps(counts[n], {name: parts[n] for name, parts in index_parts.items()}), *inputs)
        for n, inputs in enumerate(
            zip(geometry.split(edge_sizes), weights.split(edge_sizes), strict=True)
        )
    ]
    received: list[dict[str, Tensor]] = [{} for _ in blocks]
    features: dict[Feature, Tensor] = {}
    for stage in range(network.num_stages):
        calls = [(stage, *block, values) for block, values in zip(blocks, received, strict=True)]
        if len(blocks) > 1 and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint

            results = [checkpoint(network.stage, *call, use_reentrant=False) for call in calls]
        else:
            results = [network.stage(*call) for call in calls]
        received = [handed for handed, _ in results]
        if REVERSE in received[0]:
            exchanged = torch.cat([handed[REVERSE] for handed in received])[reverses]
            for handed, part in zip(received, exchanged.split(edge_sizes), strict=True):
                handed[REVERSE] = part
        features |= {key: torch.cat([made[key] for _, made in results]) for key in results[0][1]}
    return {
        target: torch.cat([features[key] for key in sorted(features) if key.target == target], 1)
        for target in network.targets
    }


class PlainEvaluator:
    def __init__(self, network: PET, dtype: torch.dtype, device: torch.device) -> None:
        self._network, self._dtype, self._device = network, dtype, device
        self._cutoffs = cutoffs_of(network.hypers)

    def evaluate(
        self,
        pairs: Pairs,
        indices: Mapping[Index, Integers],
        seeds: Seeds | None,
        magnitudes: Floats | None = None,
    ) -> Evaluation:
        full_precision = torch.autocast(self._device.type, enabled=False)
        with full_precision, torch.inference_mode(False), torch.set_grad_enabled(seeds is not None):
            return self._evaluate(pairs, indices, seeds, magnitudes)

    def _evaluate(
        self,
        pairs: Pairs,
        indices: Mapping[Index, Integers],
        seeds: Seeds | None,
        magnitudes: Floats | None = None,
    ) -> Evaluation:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self._device)

        atoms, everything = len(pairs.points), np.arange(len(pairs.distances))
        owners = centers_of(pairs, everything)
        vectors = tensor(vectors_of(pairs, everything, owners)).requires_grad_(seeds is not None)
        centers, neighbors = tensor(owners), tensor(pairs.neighbors).long()
        distances = vectors.norm(dim=1)
        radii = atomic_radii(distances, centers, atoms, self._cutoffs)
        pair_radii = (radii[centers] + radii[neighbors]) / 2
        # The list's own distances are exactly symmetric, so every edge keeps its reverse.
        kept = torch.nonzero(tensor(pairs.distances) <= pair_radii)[:, 0]
        counts = torch.bincount(centers[kept], minlength=atoms)
        refuse_too_many(counts.cpu().numpy(), pairs.structure_of_atom)

        rows = {name: tensor(index) for name, index in indices.items()}
        rows["neighbor_element"] = rows["element"][neighbors[kept]]
        edge_starts = np.concatenate([[0], counts.cumsum(0).cpu().numpy()])
        inputs, columns = [vectors], [vectors[kept], distances[kept, None]]
        if magnitudes is not None:
            inputs.append(tensor(magnitudes).requires_grad_(seeds is not None))
            columns += [inputs[1][centers[kept]], inputs[1][neighbors[kept]]]
        features = run_network(
            self._network,
            counts,
            torch.searchsorted(kept, tensor(pairs.mirrors)[kept].long()),
            torch.cat(columns, dim=1).to(self._dtype),
            edge_weights(distances[kept], pair_radii[kept], self._cutoffs)[:, None].to(self._dtype),
            rows,
            split_blocks(edge_starts, BLOCK_NUMBERS // max(self._network.hypers.d_pet, 64)),
        )
        arrays = {target: values.detach().cpu().numpy() for target, values in features.items()}
        if seeds is None:
            return Evaluation(arrays)

        cotangents = [tensor(seed).to(self._dtype) for seed in seeds.values()]
        gradient, *others = torch.autograd.grad([features[t] for t in seeds], inputs, cotangents)
        forces, virials = sum_over_pairs(atoms, centers, neighbors, vectors.detach(), gradient)
        return Evaluation(arrays, *(x.cpu().numpy() for x in (forces, virials, *others)))


def sum_over_pairs(
    atoms: int, centers: Tensor, neighbors: Tensor, vectors: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Forces and per-atom virials from an energy's gradient by pair vectors."""
    forces = vectors.new_zeros(atoms, 3).index_add(0, centers, gradient)
    outer = gradient[:, :, None] * vectors[:, None, :]
    virials = vectors.new_zeros(atoms, 3, 3).index_add(0, centers, outer)
    return forces.index_add(0, neighbors, -gradient), virials
