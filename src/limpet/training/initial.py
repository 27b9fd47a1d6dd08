"""Starting weights for training from scratch.

With PyTorch's own start, the element embeddings drown out the geometry, and forces are not
learned for hundreds of steps. Here the first features already resolve distances, and the signal
keeps its size on the way to the readout.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from limpet.network.weights import Shape, random_weights
from limpet.training import embeddings

_KINKS = (0.8, 4.8)  # Å; the first features bend at distances spread over this range
_DISTANCE_GAIN, _DIRECTION_GAIN = 2.0, 0.4  # per Å
_EMBEDDING_SIZE = 0.7
_GAIN = 2.4  # on PyTorch's range, for the maps on the way from the geometry to the readout
_READOUT_GAIN = 0.1


def is_element_table(key: str, weights: Mapping[str, Tensor]) -> bool:
    return "embedder" in key and key.replace(".weight", ".bias") not in weights


def initial_weights(
    shapes: Mapping[str, Shape], elements: Sequence[int], seed: int
) -> dict[str, Tensor]:
    weights = random_weights(shapes, seed)
    generator = torch.Generator().manual_seed(seed + 1)
    for key, weight in weights.items():
        if is_element_table(key, weights):
            weights[key] = _EMBEDDING_SIZE * embeddings.correlate(weight, elements)
        elif "moment_embedding" in key or "_last_layers.spin" in key:
            weight.zero_()  # so that adding spins to a model changes none of its predictions
        elif "_last_layers" in key:
            # A direct head that starts as noise learns to silence its features for good.
            weight *= _READOUT_GAIN if len(weight) == 1 else 0.0
        elif key.endswith("edge_embedder.weight"):
            width = len(weight)
            weight.normal_(generator=generator)
            weight[:, :3] *= _DIRECTION_GAIN
            weight[::2, :3] = 0  # half of the features start out blind to direction
            # Most features fade with distance, as interactions do.
            weight[:, 3] = -_DISTANCE_GAIN * (0.25 + weight[:, 3].abs())
            kinks = torch.linspace(*_KINKS, width, dtype=weight.dtype)
            weights[key.replace(".weight", ".bias")].copy_(-weight[:, 3] * kinks)
        elif key.endswith("compress.0.weight"):
            weight[:, : len(weight)] = torch.eye(len(weight))  # the geometry passes unmixed
            weight[:, len(weight) :] *= _GAIN
        elif key.endswith("weight") and ("_heads" in key or "input_linear" in key):
            weight *= _GAIN
    return weights
