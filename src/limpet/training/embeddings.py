"""Starting values for element embeddings, so that similar elements begin close together."""

from collections.abc import Sequence

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

_NOBLE_GASES = np.array([0, 2, 10, 18, 36, 54, 86, 118])


def _coordinates(numbers: Sequence[int]) -> np.ndarray:
    """Group, period, f electrons and radius, in units over which chemistry changes."""
    z = np.array(numbers)
    period = np.searchsorted(_NOBLE_GASES, z)
    from_left, from_right = z - _NOBLE_GASES[period - 1], _NOBLE_GASES[period] - z
    group = np.where((from_left <= 2) & (z != 2), from_left, np.maximum(18 - from_right, 3))
    f_electrons = np.where(period >= 6, np.clip(from_left - 3, 0, 14), 0) * (group == 3)
    return np.column_stack(
        [group / 2.5, np.log(period) * 2.5, f_electrons / 8, covalent_radii[z] / 0.6]
    )


def _similarity(these: Sequence[int], those: Sequence[int]) -> np.ndarray:
    squares = ((_coordinates(these)[:, None] - _coordinates(those)) ** 2).sum(axis=2)
    return np.exp(-0.5 * squares)


def correlate(table: Tensor, elements: Sequence[int]) -> Tensor:
    """Turn independent normal rows into a draw that varies smoothly over the periodic table."""
    covariance = 0.98 * _similarity(elements, elements) + 0.02 * np.eye(len(elements))
    return torch.from_numpy(np.linalg.cholesky(covariance)).to(table.dtype) @ table


def interpolate(table: Tensor, known: Sequence[int], new: Sequence[int]) -> Tensor:
    """Rows for `new` elements, as a mean over the most similar of the `known` ones."""
    shares = _similarity(new, known) ** 2 + 1e-300
    return torch.from_numpy(shares / shares.sum(axis=1, keepdims=True)).to(table.dtype) @ table
