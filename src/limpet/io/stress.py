"""Recognising stress that has the wrong sign or unit. ASE's is in eV/Å³, positive under tension."""

import math

import numpy as np
from ase import units
from numpy.typing import ArrayLike

# How many of each unit make 1 eV/Å³.
UNITS = {"eV/Å³": 1.0, "GPa": 1 / units.GPa, "kbar": 10 / units.GPa, "bar": 1e4 / units.GPa}

_NOISE = 2e-3  # eV/Å³: a good model's error, below which its sign says nothing
_CORRELATION = 0.7  # the least at which the ratio of two stresses has a meaning


def explain_ratio(ratio: float, tolerance: float) -> str | None:
    """Why a stress could be `ratio` times the right one, give or take a factor of `tolerance`."""
    for unit, size in UNITS.items():
        if size / tolerance <= abs(ratio) <= size * tolerance:
            faults = [f"be in {unit}"] if size != 1 else []
            faults += ["have the opposite sign"] if ratio < 0 else []
            return " and ".join(faults) or None
    return None


def stress_disagreement(labels: ArrayLike, predicted: ArrayLike) -> str | None:
    """A message if the labels' sign or unit contradicts a pretrained model's stresses.

    Both are (frames, 3, 3). Frames with NaN in either are left out.
    """
    ours, theirs = (np.asarray(x, dtype=np.float64).reshape(-1, 9) for x in (labels, predicted))
    label_size, model_size = (np.sqrt((x**2).mean(axis=1)) for x in (ours, theirs))
    usable = (label_size > 0) & (model_size > 0) & np.isfinite(label_size + model_size)
    telling = usable & (model_size > _NOISE)
    # Medians, so that a few extreme frames cannot decide.
    if telling.any():
        sizes = label_size[telling], model_size[telling]
        cosine = np.median((ours * theirs)[telling].mean(axis=1) / (sizes[0] * sizes[1]))
        ratio = float(np.median(sizes[0] / sizes[1]))
        if abs(cosine) >= _CORRELATION:
            # The units are factors of ten apart, so a factor of √10 picks the nearest.
            if cause := explain_ratio(math.copysign(ratio, cosine), math.sqrt(10)):
                return (
                    f"the stress labels seem to {cause}: they are typically "
                    f"{math.copysign(ratio, cosine):.3g} times the model's. Stress must be in "
                    "eV/Å³, and positive under tension"
                )
            if 0.05 < ratio < 20:
                return None
    if usable.any():
        ratio = float(np.median(label_size[usable] / np.maximum(model_size[usable], _NOISE)))
        if ratio > 50:
            return (
                f"the stress labels seem to be in another unit, such as GPa or kbar: they are "
                f"typically over {ratio:.0f} times the model's. Stress must be in eV/Å³"
            )
    return None
