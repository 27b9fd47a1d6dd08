"""PET as a sequence of stages, each local to a block of centre atoms.

Between two stages lies the one exchange: whatever a stage hands on under the name `REVERSE`
reaches the next one reordered, so that edge ij receives the row of edge ji.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from limpet.kernels.ops import Ops, T
from limpet.network.folding import Weights
from limpet.network.hypers import Hypers
from limpet.network.layers import Combination, Conditioning, GraphLayer, HeadMLP, last_layer
from limpet.network.spin import MAGNITUDES
from limpet.network.transformer import settle

REVERSE = "reverse edges"


class Feature(NamedTuple):
    """Where a piece of a target's last-layer features belongs."""

    target: str
    column: int


class PET:
    """The network for some of a model's targets, with its weights folded.

    An atom's features for one target are, for each readout, the node head's and then the pooled
    edge head's; a last column, the sum of its edge weights, carries the edge readout's bias.
    """

    def __init__(self, weights: Weights, hypers: Hypers, targets: Sequence[str]) -> None:
        self.hypers, self.targets = hypers, tuple(targets)
        self.num_stages = hypers.num_gnn_layers + 1
        self.num_features = hypers.num_features + 1
        self.num_inputs = 4 + 2 * MAGNITUDES * weights.has("moment_embedder")  # of an edge
        self.last_layers = {t: last_layer(weights, t, hypers.num_readouts) for t in targets}

        self._residual = hypers.featurizer_type == "residual"
        self._first_messages = weights.matrix("edge_embedder")
        self._ones = torch.ones_like(self._first_messages[:, :1])
        self._halves = torch.full_like(self._first_messages[0], 0.5)
        conditioning = None
        if hypers.system_conditioning:
            conditioning = Conditioning(weights.under("system_conditioning"))
        self._layers = [
            GraphLayer(
                weights.under(f"gnn_layers.{n}"),
                hypers,
                weights.matrix(f"node_embedders.{n}") if n < hypers.num_readouts else None,
                None if n else self._first_messages,
                conditioning,
            )
            for n in range(hypers.num_gnn_layers)
        ]
        self._combinations = [
            Combination(weights, n) for n in range(0 if self._residual else hypers.num_gnn_layers)
        ]
        read_layers = self._layers[-hypers.num_readouts :]
        self._node_heads = [
            {t: HeadMLP(weights.under(f"node_heads.{t}.{n}"), layer.pending) for t in targets}
            for n, layer in enumerate(read_layers)
        ]
        self._edge_heads = [
            {t: HeadMLP(weights.under(f"edge_heads.{t}.{n}")) for t in targets}
            for n in range(hypers.num_readouts)
        ]

    def stage(
        self, number: int, ops: Ops[T], geometry: T, weight: T, received: Mapping[str, T]
    ) -> tuple[dict[str, T], dict[Feature, T]]:
        """Run one stage. Returns what it hands on, and the features that it finishes.

        `geometry` is each edge's (x, y, z, length) and `weight` its taper. With spins, the
        `spin.magnitudes` of its centre and of its neighbour follow the length.
        """
        d_head, layers = self.hypers.d_head, len(self._layers)
        handed: dict[str, T] = {}
        features: dict[Feature, T] = {}

        def read_edges(readout: int, edges: T) -> None:
            for target, head in self._edge_heads[readout].items():
                column = (2 * readout + 1) * d_head
                features[Feature(target, column)] = ops.pool(head(ops, edges), weight)

        if number == layers:
            if not self._residual:
                read_edges(0, self._messages(number, ops, received))
            total_weight = ops.pool(ops.lookup(self._ones, "neighbor_element"), weight)
            features |= {Feature(t, self.hypers.num_features): total_weight for t in self.targets}
            return handed, features

        layer, is_last = self._layers[number], number == layers - 1
        messages = self._messages(number, ops, received)
        nodes, edges = layer(ops, received.get("nodes"), messages, geometry, weight)
        if self._residual or is_last:
            readout = number if self._residual else 0
            for target, head in self._node_heads[readout].items():
                features[Feature(target, 2 * readout * d_head)] = head(ops, *nodes)
        else:
            handed["nodes"] = settle(ops, nodes, layer.pending)
        if self._residual:
            read_edges(number, edges)
        else:
            handed["edges"] = edges
        if not (self._residual and is_last):
            handed[REVERSE] = edges
            if number > 0:  # the first messages are cheaper to look up again than to keep
                handed["messages"] = messages
        return handed, features

    def _messages(self, number: int, ops: Ops[T], received: Mapping[str, T]) -> T:
        messages = received.get("messages")
        if messages is None:
            messages = ops.lookup(self._first_messages, "neighbor_element")
        if number == 0:
            return messages
        if self._residual:
            return ops.scale(ops.add(messages, received[REVERSE]), self._halves)
        return self._combinations[number - 1](ops, messages, received["edges"], received[REVERSE])
