"""Sums over an atom's neighbours within a fixed radius, resolved by distance, in plain PyTorch.

`fused_fields` is tested against this.
"""

import torch
from torch import Tensor

SHELLS = 16  # cubic B-splines, centred on 0, 1, ... spacings; the last ends at the radius


def shell_spacing(radius: float) -> float:
    return radius / (SHELLS + 1)


def shell_shares(distances: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The four shells that each pair counts in, and how much. Both are (pairs, 4)."""
    place = distances[:, None] / shell_spacing(radius)
    shells = place.detach().floor() + torch.arange(-1, 3, device=place.device)
    away = (place - shells).abs()
    shares = ((2 - away) ** 3 - 4 * (1 - away).clamp(min=0) ** 3) / 6
    exists = (shells >= 0) & (shells < SHELLS)
    return shells.long().clamp(0, SHELLS - 1), shares * exists


def shell_sums(
    sources: Tensor, centers: Tensor, neighbors: Tensor, distances: Tensor, radius: float
) -> Tensor:
    """(atoms, SHELLS, width): the neighbours' `sources`, which are (atoms, width), by shell."""
    atoms, width = sources.shape
    shells, shares = shell_shares(distances, radius)
    terms = shares[:, :, None] * sources.index_select(0, neighbors)[:, None, :]
    slots = (centers[:, None] * SHELLS + shells).ravel()
    sums = sources.new_zeros(atoms * SHELLS, width).index_add(0, slots, terms.flatten(0, 1))
    return sums.view(atoms, SHELLS, width)
