"""The spin terms. Moments are (atoms, 1) or (atoms, 3), in μB, as NumPy arrays or as tensors.

The network sees only the squares of the moments, through `magnitudes` on its edges. Its "spin"
readout gives each atom coefficients, in which the energy and the predicted moments are linear:

    field_ik = sum_j shell_b(r_ij) channel_c(Z_j) saturated(m_j),  with k = (b, c)
    energy_i = sum_k exchange_ik saturated(m_i) . field_ik + sum_n onsite_in well_n(m_i)
    predicted m_i = (1 + gain_i) m_i + sum_k response_ik field_ik

So the readout's share of the gradient is known before the network runs, and one pass there and
back serves, as without spins.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from limpet.errors import LimpetError
from limpet.graph.fields import SHELLS, shell_spacing
from limpet.kernels.transfer import to_device

Array = Any  # a NumPy array or a tensor

MODES = ("given", "predicted", "relaxed")
EXCHANGE_CUTOFF = 6.0  # Å, of new models
MAGNETIC = 0.5  # μB; a smaller moment is taken to be induced
D_AND_F_BLOCKS = {*range(21, 31), *range(39, 49), *range(57, 81), *range(89, 104)}
# By atomic number. pymatgen, and so many a file, starts every site that is not magnetic at 0.6 μB.
_LEAST_SEED = np.array([MAGNETIC if number in D_AND_F_BLOCKS else 0.65 for number in range(119)])
CHANNELS = 4  # by which a neighbour's element enters; the first is the same for all
_HALF_WAY = (0.5, 1.5, 4.0, 10.0, 25.0, 60.0)  # μB², where each magnitude feature reaches 1/2
MAGNITUDES = len(_HALF_WAY)

# The columns of the readout.
FIELDS = SHELLS * CHANNELS
EXCHANGE, ONSITE = slice(0, FIELDS), slice(FIELDS, FIELDS + 3)
RESPONSE, GAIN = slice(ONSITE.stop, ONSITE.stop + FIELDS), slice(-1, None)
OUTPUTS = RESPONSE.stop + 1
OF_ENERGY, OF_MOMENTS = slice(0, ONSITE.stop), slice(ONSITE.stop, OUTPUTS)


def check_mode(spin: str | None) -> None:
    if spin is not None and spin not in MODES:
        raise LimpetError(f"spin must be one of {', '.join(MODES)}, not {spin!r}")


def output_units(cutoff: float) -> NDArray[np.float64]:
    """(OUTPUTS,): sizes at which all columns learn about equally fast, and near shells first."""
    distances = shell_spacing(cutoff) * np.arange(SHELLS)
    fading = np.repeat((3 / np.maximum(distances, 2.5)) ** 2, CHANNELS)
    return np.concatenate([0.01 * fading, [0.05, 0.1, 0.2], 0.005 * fading, [0.03]])


def _like(x: Array, numbers: Sequence[float]) -> Array:
    return np.array(numbers) if isinstance(x, np.ndarray) else to_device(numbers, x.device, x.dtype)


def magnitudes(moments: Array) -> Array:
    """(atoms, MAGNITUDES): smooth, bounded, and zero for no moment."""
    squares = (moments * moments).sum(1)[:, None]
    return squares / (squares + _like(moments, _HALF_WAY))


def magnitudes_vjp(moments: Array, magnitudes_g: Array) -> Array:
    squares, half_way = (moments * moments).sum(1)[:, None], _like(moments, _HALF_WAY)
    return 2 * moments * (magnitudes_g * half_way / (squares + half_way) ** 2).sum(1)[:, None]


def _excess(moments: Array, scales: Array) -> Array:
    """Runs from -1, for no moment, through 0 at the size 1 / scale, towards 1."""
    return 1 - 2 / (1 + (moments * moments).sum(1)[:, None] * scales**2)


def saturation(moments: Array, scales: Array) -> Array:
    """(atoms, 1): times a moment, it gives a vector that is longest at the usual size, 1 / scale.

    Exchange between the moments themselves would pull on their sizes, so that it could be learned
    only in step with the wells. In oxides it would even pull the wrong way.
    """
    return 1 - _excess(moments, scales)


def saturated(moments: Array, scales: Array) -> Array:
    return saturation(moments, scales) * moments


def saturated_vjp(moments: Array, scales: Array, saturated_g: Array) -> Array:
    factor, along = saturation(moments, scales), (saturated_g * moments).sum(1)[:, None]
    return factor * saturated_g - (factor * scales) ** 2 * along * moments


def wells(moments: Array, scales: Array) -> Array:
    """(atoms, 3), zero for no moment. `scales` are (atoms, 1): one over an element's usual size.

    At that size they set the energy's value, slope and curvature, which so are learned apart.
    """
    excess = _excess(moments, scales)
    shift = excess / scales  # near the usual size, the distance from it
    value, slope, curvature = (_like(moments, row) for row in np.eye(3).tolist())
    return (1 + excess) * (value + shift * (slope + shift * curvature))


def wells_vjp(moments: Array, scales: Array, wells_g: Array) -> Array:
    excess = _excess(moments, scales)
    shift, (value, slope, curvature) = excess / scales, wells_g.T[:, :, None]
    excess_g = value + shift * (slope + shift * curvature)
    excess_g += (1 + excess) * (slope + 2 * shift * curvature) / scales
    return excess_g * ((1 - excess) * scales) ** 2 * moments


def sources(channels: Array, moments: Array) -> Array:
    """What each atom adds to its neighbours' fields: (atoms, CHANNELS * components)."""
    return (channels[:, :, None] * moments[:, None, :]).reshape(len(moments), -1)


def predicted_moments(seeds: Array, fields: Array, response: Array, gain: Array) -> Array:
    """`fields` are (atoms, FIELDS, components), those of the seeds."""
    return (1 + gain) * seeds + (response[:, :, None] * fields).sum(1)


def is_seed(guesses: NDArray[np.float64], numbers: NDArray[np.integer]) -> NDArray[np.bool_]:
    """(atoms,): whether a guess marks its site as magnetic. `numbers` are the atomic ones."""
    return np.asarray(np.linalg.norm(guesses, axis=1) >= _LEAST_SEED[numbers])


def seed_moments(
    guesses: NDArray[np.float64], typical: NDArray[np.float64], numbers: NDArray[np.integer]
) -> NDArray[np.float64]:
    """Only a guess's direction counts. `typical` is the size for each atom's element."""
    factors = typical / np.maximum(np.linalg.norm(guesses, axis=1), MAGNETIC)
    return guesses * np.where(is_seed(guesses, numbers), factors, 0)[:, None]
